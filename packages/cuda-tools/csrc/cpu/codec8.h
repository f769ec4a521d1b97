// Reading and writing one block of 256 elements in the 8-bit root code.
#pragma once

#include "cpu/blocks.h"
#include "cpu/simd_codes.h"

namespace cuda_tools::CT_BACKEND {

template <bool kSigned>
class CodedBlock8 {
 public:
  CT_INLINE CodedBlock8(const StateView& view, int64_t begin)
      : codes_(static_cast<Code8<kSigned>*>(view.data) + begin),
        scale_(view.scales + begin / kCode8Block) {}

  CT_INLINE Decoder8<kSigned> decoder() const { return Decoder8<kSigned>(*scale_); }

  template <class Count>
  CT_INLINE Floats read(const Decoder8<kSigned>& decoder, int i, Count count) const {
    Code8<kSigned> padded[kLanes] = {};
    if constexpr (!std::is_same_v<Count, Whole>) memcpy(padded, codes_ + i, count);
    const Ints codes = widen_bytes(count == kLanes ? codes_ + i : padded);
    return decoder.decode(__builtin_convertvector(codes, Floats));
  }

  // Stores the scale, and returns the factor for `code_of`.
  // `most` holds the maxima of the magnitudes, by lane.
  CT_INLINE float start_encoding(Ints most) const {
    const Scale8<kSigned> encoder(reduce(most, kGreater));
    *scale_ = encoder.scale;
    return encoder.factor;
  }

  template <class Count>
  CT_INLINE void write(int i, Count count, Words codes) const {
    if constexpr (std::is_same_v<Count, Whole>) return store_low_bytes(codes_ + i, codes);
    Code8<kSigned> padded[kLanes];
    store_low_bytes(padded, codes);
    memcpy(codes_ + i, padded, count);
  }

  CT_INLINE void write(int i, const Words (&codes)[4]) const { store_low_bytes(codes_ + i, codes); }

 private:
  Code8<kSigned>* codes_;
  float* scale_;
};

}  // namespace cuda_tools::CT_BACKEND
