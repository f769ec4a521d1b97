// Reading and writing one block of 256 elements in the 8-bit root code.
#pragma once

#include "cpu/blocks.h"

namespace cuda_tools::CT_BACKEND {

template <bool kSigned>
class CodedBlock8 {
 public:
  CT_INLINE CodedBlock8(const StateView& view, int64_t begin)
      : codes_(static_cast<Code8<kSigned>*>(view.data) + begin),
        scale_(view.scales + begin / kCode8Block),
        begin_(static_cast<uint32_t>(begin)) {}

  CT_INLINE Decoder8<kSigned> decoder() const { return Decoder8<kSigned>(*scale_); }

  template <class Count>
  CT_INLINE Floats read(const Decoder8<kSigned>& decoder, int i, Count count) const {
    Code8<kSigned> padded[kLanes] = {};
    if constexpr (!std::is_same_v<Count, Whole>) memcpy(padded, codes_ + i, count);
    const Ints codes = widen_bytes(count == kLanes ? codes_ + i : padded);
    return decoder.decode(__builtin_convertvector(codes, Floats));
  }

  // `inputs` are from `encoder_input`, and `most` holds the magnitudes' maxima by lane.
  CT_INLINE void write(const float* inputs, int length, Ints most, uint32_t key) const {
    const Encoder8<kSigned> encoder(reduce(most, kGreater));
    *scale_ = encoder.scale;
    Code8<kSigned>* const codes = codes_;
    const Words start = lane_numbers() + begin_;
    for_vectors(0, length, [&](int i, auto count) {
      Code8<kSigned> padded[kLanes];
      const Words code = encoder.encode(load(inputs + i), random_bits16(key, start + i));
      store_low_bytes(count == kLanes ? codes + i : padded, code);
      if constexpr (!std::is_same_v<decltype(count), Whole>) memcpy(codes + i, padded, count);
    });
  }

 private:
  Code8<kSigned>* codes_;
  float* scale_;
  uint32_t begin_;
};

}  // namespace cuda_tools::CT_BACKEND
