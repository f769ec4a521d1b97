// The 8-bit root code. Each block of 256 elements has a float32 scale a, its greatest magnitude.
//
//   signed:        q = sign(x) round(127 (|x| / a)^(1/2))          x' = a q |q| / 127^2
//   non-negative:  q = floor(255 (x / a)^(1/4) + u), >= 1 if x > 0  x' = a (q / 255)^4
//
// u is uniform in [0, 1). A second moment moves by far less than a code's spacing in one step, so
// rounding it to nearest would discard most changes.
#pragma once

#include "random.h"
#include "views.h"

namespace cuda_tools {

constexpr int kCode8Block = 256;

// A block with a smaller scale is stored as zeros, and no root is taken of anything smaller. So
// roots and inverses need no special cases, which on a GPU would be branches.
constexpr float kNegligible = 0x1p-100f;

template <class F>
CT_INLINE F floored_sqrt(F x) {
  return Lanes<F>::sqrt_of_normal(greater(x, splat<F>(kNegligible)));
}

// Signed codes from 1/2 up to this round stochastically. Rounded to nearest, a small code would
// survive its decay unchanged, and a momentum that never dies moves its weight without end.
constexpr float kDitheredBelow = 32;

template <bool kSigned>
using Code8 = std::conditional_t<kSigned, int8_t, uint8_t>;

// What the encoder takes in place of x. Rules that divide by a root have computed it already.
template <bool kSigned, class F>
CT_INLINE F encoder_input(F x) {
  const F root = floored_sqrt(x);
  return kSigned ? x : x > 0.0f ? root : F{};
}

template <bool kSigned>
struct Decoder8 {
  float unit;

  CT_INLINE explicit Decoder8(float scale)
      : unit(scale * (kSigned ? float(1.0 / 16129) : float(1.0 / 4228250625))) {}

  template <class F>
  CT_INLINE F decode(F q) const {
    return (kSigned ? q * absolute(q) : (q * q) * (q * q)) * unit;
  }
};

template <bool kSigned>
struct Scale8 {
  float scale, factor;

  // `most` is the greatest `magnitude` in the block.
  CT_INLINE explicit Scale8(int32_t most) {
    const float largest = bit_cast<float>(most);
    scale = largest < kNegligible ? 0.0f : largest;
    const float divisor = kSigned ? scale : floored_sqrt(scale);
    factor = scale > 0.0f ? (kSigned ? 16129.0f : 65025.0f) / divisor : 0.0f;
  }
};

// The code is the result's low byte. `factor` is from `Scale8`.
template <bool kSigned, class F>
CT_INLINE Bits<F> code_of(F input, float factor, F uniform) {
  if constexpr (kSigned) {
    const F scaled = absolute(input) * factor;
    // One signed comparison for both ends, which need not wait for the root.
    const uint32_t shift = 0x80000000u - bits_of(0.25f);
    const int32_t end = bit_cast<int32_t>(bits_of(kDitheredBelow * kDitheredBelow) + shift);
    const auto shifted = bit_cast<typename Lanes<F>::Signed>(bits_of(scaled) + shift);
    const F offset = shifted < end ? uniform : splat<F>(0.5f);
    return Lanes<F>::signed_like(input, Lanes<F>::floor_small(floored_sqrt(scaled) + offset));
  } else {
    const F scaled = input * factor;  // zero, or above kNegligible
    const F root = Lanes<F>::sqrt_of_normal(scaled);
    const F rounded = lesser(greater(root + uniform, splat<F>(1.0f)), splat<F>(255.0f));
    return Lanes<F>::floor_small(scaled > 0.0f ? rounded : F{});
  }
}

// A tensor's codes and scales, or with null scales, its float32 values.
struct StateView {
  void* data;
  float* scales;
};

struct Codec8Arguments {
  DenseView dense;
  StateView coded;
  int64_t length;
  bool is_signed;
  uint32_t key;
};

// For the stand-alone encoder. A NaN scale makes the block decode to NaN, so faults stay visible.
template <bool kSigned, class F>
CT_INLINE F checked_for_coding(F x) {
  const F nan = splat<F>(NAN), valid = is_finite(x) ? x : nan;
  return kSigned ? valid : valid >= 0.0f ? valid : nan;
}

}  // namespace cuda_tools
