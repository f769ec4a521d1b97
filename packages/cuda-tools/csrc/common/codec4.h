// The 4-bit codec's arithmetic: sixteen evenly spaced levels between bfloat16 bounds.
#pragma once

#include "floats.h"

namespace cuda_tools {

// Larger magnitudes are clamped, so that hi - lo stays finite.
constexpr float kLargestCoded = 0x1p126f;
constexpr int32_t kLargestCodedBits = 0x7E800000;

template <class F>
CT_INLINE F clamp_for_coding(F x) {
  return greater(lesser(x, splat<F>(kLargestCoded)), splat<F>(-kLargestCoded));
}

// An infinite upper bound makes the whole block decode to NaN, so the fault stays visible.
template <class F>
CT_INLINE F clamp_or_poison(F x) {
  return is_finite(x) ? clamp_for_coding(x) : splat<F>(INFINITY);
}

// Rounded outwards, float16's greatest numbers get a level near 2^16, which it cannot hold.
template <class F>
CT_INLINE F within_float16(F x) {
  const F largest = splat<F>(65504.0f);
  return absolute(x) < 65537.0f ? greater(lesser(x, largest), -largest) : x;
}

// The correctly rounded quotient, from the correctly rounded inverse and one correction by the
// exact remainder (Markstein, 1990). The remainder must neither underflow nor overflow.
template <class F>
CT_INLINE F divide_by_inverse(F dividend, F divisor, F inverse) {
  const F estimate = dividend * inverse;
  return Lanes<F>::fma(Lanes<F>::fma(-estimate, divisor, dividend), inverse, estimate);
}

template <class F>
CT_INLINE F step_between(F lo, F hi) {
  if constexpr (Lanes<F>::has_fma) {
    return divide_by_inverse(hi - lo, splat<F>(15.0f), splat<F>(1.0f / 15.0f));
  } else {
    return (hi - lo) / 15.0f;
  }
}

template <class F>
struct Range {
  F lo, hi, step, inverse;

  static CT_INLINE Range enclosing(F least, F most) {
    // Adding zero turns -0 into +0, so that the order of a reduction cannot show in the bounds.
    const F lo = floor_bfloat16(least) + 0.0f;
    const F hi = 0.0f - floor_bfloat16(-most);
    const F step = step_between(lo, hi);
    return {lo, hi, step, step > 0.0f ? 1.0f / step : F{}};
  }
};

// The definition of a code, for x within the range.
template <class F>
CT_INLINE Bits<F> code_by_division(F x, const Range<F>& range) {
  const F scaled = range.step > 0.0f ? (x - range.lo) / range.step + 0.5f : F{};
  return Lanes<F>::floor_small(scaled >= 0.0f ? lesser(scaled, splat<F>(15.0f)) : F{});
}

// Whether `code_by_inverse` applies.
template <class F>
CT_INLINE auto has_usable_inverse(const Range<F>& range) {
  return (range.step == 0.0f) | ((range.step >= 0x1p-96f) & (range.step < kLargestCoded));
}

// The same code without a division.
template <class F>
CT_INLINE Bits<F> code_by_inverse(F x, const Range<F>& range) {
  if constexpr (Lanes<F>::has_fma) {
    return Lanes<F>::floor_small(divide_by_inverse(x - range.lo, range.step, range.inverse) + 0.5f);
  } else {
    return code_by_division(x, range);
  }
}

// code * step + lo, rounded once.
template <class F>
CT_INLINE F level_of(F code, F step, F lo) {
  if constexpr (Lanes<F>::has_fma) {
    return Lanes<F>::fma(code, step, lo);
  } else {
    // Float64 holds the sum exactly, unless lo is so small that it can only break a tie. It is
    // then raised to a size that float64 notices and float32 does not.
    const F least = step * 0x1p-30f;
    const F raised = lo > 0.0f ? greater(lo, least) : lo < 0.0f ? lesser(lo, -least) : lo;
    return Lanes<F>::multiply_add_in_float64(code, step, code == 0.0f ? lo : raised);
  }
}

// The level that x decodes to.
template <class F>
CT_INLINE F nearest_level(F x, const Range<F>& range) {
  return level_of(Lanes<F>::from_nibble(code_by_division(x, range)), range.step, range.lo);
}

// A decoded value: `scale` times a level, in bfloat16 precision if `coarse`.
template <class F>
CT_INLINE F scaled_level(F level, float scale, bool coarse) {
  return coarse ? round_bfloat16(level * scale) : level * scale;
}

// Asks an encoder to store the code of a fraction of what it would decode to.
struct Shrink {
  float kept;
  bool coarse;

  CT_INLINE bool active() const { return kept != 1.0f; }

  // The map is monotonic, so the new bounds follow from the old extremes without a reduction.
  template <class F>
  CT_INLINE Range<F> range(F least, F most, const Range<F>& first) const {
    return Range<F>::enclosing(scaled_level(nearest_level(least, first), kept, coarse),
                               scaled_level(nearest_level(most, first), kept, coarse));
  }
};

}  // namespace cuda_tools
