// Element-wise work without shared memory: each thread holds eight consecutive elements, so that a
// warp holds one block of the 8-bit code.
#pragma once

#include "common/rules.h"
#include "cuda/tiles.cuh"

namespace cuda_tools::CT_BACKEND {

constexpr int kOctet = 8;
static_assert(kOctet * kWarpSize == kCode8Block);

// What a block of threads takes on. Finding its tensor costs about as much as one octet.
constexpr int kOctetBlockLength = 4 * kThreads * kOctet;

// A thread's place in a tensor. With kWide, all eight elements exist, in aligned, contiguous
// memory.
template <bool kWide>
struct Octet {
  int64_t position;
  int count;

  CT_DEVICE bool has(int j) const { return kWide || j < count; }
};

// Calls body(octet) in every thread of each warp that has any elements.
template <bool kWide, class Body>
CT_DEVICE void for_octets(const Block& block, Body&& body) {
  const int warp_first = thread_index() / kWarpSize * kCode8Block;
#pragma unroll 1
  for (int first = warp_first; first < block.length; first += kThreads * kOctet) {
    const int i = first + lane_index() * kOctet;
    body(Octet<kWide>{block.begin + i, block.length - i});
  }
}

CT_INLINE bool is_aligned(const DenseView& view) {
  return view.contiguous() && is_aligned(view.data);
}

// Out of line, as the eight inlined copies in each kernel would be most of its code.
[[maybe_unused]] static __device__ __attribute__((noinline)) float load_element(
    const DenseView& view, int64_t position) {
  float x;
  with_dtype(view.dtype, [&](auto tag) { x = widen(view.at<decltype(tag)>(position)); });
  return x;
}

[[maybe_unused]] static __device__ __attribute__((noinline)) void store_element(
    const DenseView& view, int64_t position, float x) {
  with_dtype(view.dtype,
             [&](auto tag) { view.at<decltype(tag)>(position) = narrow<decltype(tag)>(x); });
}

// Eight elements of any dtype, not yet converted, so that other loads can start before they arrive.
class DenseOctet {
 public:
  DenseOctet() = default;

  template <bool kWide>
  CT_DEVICE DenseOctet(const DenseView& view, Octet<kWide> octet)
      : dtype_(kWide ? view.dtype : DType::float32) {
    if constexpr (kWide) {
      const auto* source = reinterpret_cast<const uint4*>(static_cast<const char*>(view.data) +
                                                          octet.position * bytes_of(dtype_));
      const uint4 low = source[0], high = dtype_ == DType::float32 ? source[1] : uint4{};
      stored_ = {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
    } else {
#pragma unroll
      for (int j = 0; j < kOctet; ++j) {
        if (octet.has(j)) stored_.words[j] = bits_of(load_element(view, octet.position + j));
      }
    }
  }

  CT_DEVICE Pack<kOctet> values() const {
    Pack<kOctet> pack;
    with_dtype(dtype_, [&](auto tag) {
      Stored<decltype(tag), kOctet> elements;
#pragma unroll
      for (int j = 0; j < elements.kWords; ++j) elements.words[j] = stored_.words[j];
#pragma unroll
      for (int j = 0; j < kOctet; ++j) pack.lane[j] = elements[j];
    });
    return pack;
  }

 private:
  Stored<float, kOctet> stored_{};
  DType dtype_ = DType::float32;
};

// Rounds to nearest.
template <bool kWide>
CT_DEVICE void store_octet(const DenseView& view, Octet<kWide> octet, Pack<kOctet> pack) {
  if constexpr (kWide) {
    with_dtype(view.dtype,
               [&](auto tag) { Stored<decltype(tag), kOctet>::store(view, octet.position, pack); });
  } else {
#pragma unroll
    for (int j = 0; j < kOctet; ++j) {
      if (octet.has(j)) store_element(view, octet.position + j, pack.lane[j]);
    }
  }
}

// Eight elements of a state in float32, or of one in the 8-bit code with their block's scale.
template <bool kCoded>
struct StateOctet {
  Pack<kOctet> pack{};

  template <bool kWide>
  CT_DEVICE void load(const StateView& view, Octet<kWide> octet) {
    const float* const source = static_cast<const float*>(view.data) + octet.position;
    if constexpr (kWide) {
      pack = load_floats<kOctet>(source);
    } else {
#pragma unroll
      for (int j = 0; j < kOctet; ++j) pack.lane[j] = octet.has(j) ? source[j] : 0.0f;
    }
  }

  template <bool kSigned>
  CT_DEVICE StateValue<float> value(int j) const {
    return {pack.lane[j], 0};
  }

  template <bool kSigned, bool kWide>
  static CT_DEVICE void store(const StateView& view, Octet<kWide> octet, const Pack<kOctet>& values,
                              const Pack<kOctet>&, uint32_t) {
    float* const target = static_cast<float*>(view.data) + octet.position;
    if constexpr (kWide) {
      Stored<float, kOctet>::store({target, DType::float32, 0, {}, {}}, 0, values);
    } else {
#pragma unroll
      for (int j = 0; j < kOctet; ++j) {
        if (octet.has(j)) target[j] = values.lane[j];
      }
    }
  }
};

template <>
struct StateOctet<true> {
  uint32_t words[2] = {};
  float scale;

  template <bool kWide>
  CT_DEVICE void load(const StateView& view, Octet<kWide> octet) {
    const uint8_t* const source = static_cast<const uint8_t*>(view.data) + octet.position;
    scale = view.scales[octet.position >> 8];
    if constexpr (kWide) {
      const uint2 pair = *reinterpret_cast<const uint2*>(source);
      words[0] = pair.x, words[1] = pair.y;
    } else {
#pragma unroll
      for (int j = 0; j < kOctet; ++j) words[j / 4] |= (octet.has(j) ? source[j] : 0u) << j % 4 * 8;
    }
  }

  template <bool kSigned>
  CT_DEVICE StateValue<float> value(int j) const {
    // One byte permutation makes a code the low bits of a float. Signed codes are offset by 128.
    const uint32_t word = kSigned ? words[j / 4] ^ 0x80808080u : words[j / 4];
    const float biased =
        bit_cast<float>(__byte_perm(word, Lanes<float>::kFloorBias, 0x7440 + j % 4));
    return StateValue<float>::of_code(biased - (kSigned ? 0x1p23f + 128 : 0x1p23f),
                                      Decoder8<kSigned>(scale));
  }

  // The whole warp must call this. `inputs` are the values' `encoder_input`.
  template <bool kSigned, bool kWide>
  static CT_DEVICE void store(const StateView& view, Octet<kWide> octet, const Pack<kOctet>& values,
                              const Pack<kOctet>& inputs, uint32_t key) {
    int32_t most = 0;
#pragma unroll
    for (int j = 0; j < kOctet; ++j)
      most = greater(most, octet.has(j) ? magnitude(values.lane[j]) : 0);
    const auto encoder =
        Scale8<float>::of<kSigned>(bit_cast<float>(__reduce_max_sync(kWholeWarp, most)));
    __syncwarp();  // all lanes have read the old scale
    if (lane_index() == 0) view.scales[octet.position >> 8] = encoder.scale;
    const auto code = [&](int j) {
      return code_of<kSigned>(
          inputs.lane[j], encoder,
          random_fraction<float>(key, static_cast<uint32_t>(octet.position) + j));
    };
    uint8_t* const target = static_cast<uint8_t*>(view.data) + octet.position;
    if constexpr (kWide) {
      const auto word = [&](int j) {
        return __byte_perm(__byte_perm(code(j), code(j + 1), 0x40),
                           __byte_perm(code(j + 2), code(j + 3), 0x40), 0x5410);
      };
      *reinterpret_cast<uint2*>(target) = make_uint2(word(0), word(4));
    } else {
#pragma unroll
      for (int j = 0; j < kOctet; ++j) {
        if (octet.has(j)) target[j] = static_cast<uint8_t>(code(j));
      }
    }
  }
};

}  // namespace cuda_tools::CT_BACKEND
