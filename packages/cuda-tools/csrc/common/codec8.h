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

// A block with a smaller scale is stored as zeros, and no root counts as smaller than this one's.
// So roots and inverses need no special cases, which on a GPU would be branches.
constexpr float kNegligible = 0x1p-100f, kNegligibleRoot = 0x1p-50f;

// Below kNegligible, the result is anything up to that number's root.
template <class F>
CT_INLINE F coarse_sqrt(F x) {
  if constexpr (std::is_same_v<F, float>) x = greater(x, kNegligible);
  return Lanes<F>::sqrt_of_normal(x);
}

// Signed codes from 1/2 up to this round stochastically. Rounded to nearest, a small code would
// survive its decay unchanged, and a momentum that never dies moves its weight without end.
constexpr float kDitheredBelow = 32;

template <bool kSigned>
using Code8 = std::conditional_t<kSigned, int8_t, uint8_t>;

// What the encoder takes in place of x. Rules that divide by a root have computed it already.
template <bool kSigned, class F>
CT_INLINE F encoder_input(F x) {
  if constexpr (kSigned) return x;
  const F root = coarse_sqrt(x);
  if constexpr (std::is_same_v<F, float>) return x > 0.0f ? root : 0.0f;
  return root;
}

template <bool kSigned>
struct Decoder8 {
  float unit;

  CT_INLINE explicit Decoder8(float scale)
      : unit(scale * (kSigned ? float(1.0 / 16129) : float(1.0 / 4228250625))) {}

  template <class F>
  static CT_INLINE F in_units(F q) {
    return kSigned ? q * absolute(q) : (q * q) * (q * q);
  }

  template <class F>
  CT_INLINE F decode(F q) const {
    return in_units(q) * unit;
  }
};

// What `code_of` needs to know of a block. With vectors for F, each lane is a block.
template <class F>
struct Scale8 {
  F scale, factor;
  F least;  // of a non-negative input times `factor`, so that its code is at least 1

  // From the greatest magnitude in the block.
  template <bool kSigned>
  static CT_INLINE Scale8 of(F largest) {
    const F scale = largest < kNegligible ? F{} : largest;
    const F divisor = kSigned ? scale : coarse_sqrt(scale);
    const F factor = scale > 0.0f ? (kSigned ? 16129.0f : 65025.0f) / divisor : F{};
    const F least = greater(factor * kNegligibleRoot, splat<F>(1.0f));
    return {scale, factor, scale > 0.0f ? least : splat<F>(kNegligible)};
  }
};

template <bool kSigned, class F>
CT_INLINE F unrounded_code(F input, const Scale8<float>& scale) {
  if constexpr (kSigned) return coarse_sqrt(absolute(input) * scale.factor);
  return Lanes<F>::sqrt_of_normal(Lanes<F>::at_least(input * scale.factor, scale.least));
}

// The code of a float is the result's low byte. Those of a vector are yet to be saturated.
template <bool kSigned, class F>
CT_INLINE Bits<F> rounded_code(F input, F unrounded, F uniform) {
  if constexpr (kSigned) {
    // One signed comparison for both ends.
    const uint32_t shift = 0x80000000u - bits_of(0.5f);
    const int32_t end = bit_cast<int32_t>(bits_of(kDitheredBelow) + shift);
    const auto shifted = bit_cast<typename Lanes<F>::Signed>(bits_of(unrounded) + shift);
    const F offset = shifted < end ? uniform : splat<F>(0.5f);
    return Lanes<F>::signed_like(input, Lanes<F>::floor_small(unrounded + offset));
  } else {
    F code = unrounded + uniform;
    if constexpr (std::is_same_v<F, float>) code = lesser(code, 255.0f);
    return Lanes<F>::if_positive(input, Lanes<F>::floor_small(code));
  }
}

template <bool kSigned, class F>
CT_INLINE Bits<F> code_of(F input, const Scale8<float>& scale, F uniform) {
  return rounded_code<kSigned>(input, unrounded_code<kSigned>(input, scale), uniform);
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
