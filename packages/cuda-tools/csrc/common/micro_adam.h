// MicroAdam's arguments and element arithmetic (Modoranu et al., 2024).
#pragma once

#include "coded_vector.h"
#include "random.h"

namespace cuda_tools {

// Sums that a block reports on request.
enum Statistic {
  kGradientSquares,
  kUpdateSquares,
  kErrorSquares,
  kResidueSquares,
  kUpdateZeros,
  kResidueZeros,
  kStatistics
};

// The weights of one row of the window in the two moments.
struct MomentWeights {
  float first, second;

  CT_INLINE void age(MomentWeights betas) {
    first *= betas.first;
    second *= betas.second;
  }
};

struct MicroAdamRule {
  MomentWeights newest;  // the bias corrections
  MomentWeights betas;
  float lr;
  float decay;  // 1 - lr * weight_decay
  float eps;
  float alpha;
  Shrink shrink;  // what stays in the error buffer; `coarse` if gradients are bfloat16
  uint32_t key;
  bool stochastic;
};

struct MicroAdamTensor {
  MicroAdamRule rule;
  SparseRows window;
  CodedVector error;
  int32_t newest_row;
  int32_t filled_rows;
  float* statistics;  // [block][Statistic], or null
  DenseView weight;
  DenseView gradient;

  // Whether the weights' pass reads the error, before and after coding, as well as the update.
  CT_INLINE bool needs_error_tiles() const { return rule.alpha != 0.0f || statistics; }

  CT_INLINE int32_t row_before(int32_t row) const { return (row ? row : window.rows) - 1; }
};

// The error is decoded and added in bfloat16 for bfloat16 gradients, and else in float32.
template <class Gradient>
using ErrorPrecision = std::conditional_t<is_bfloat16<Gradient>, BFloat16, float>;

// Non-finite and huge results send a block to the careful version.
template <class Gradient, class F>
CT_INLINE F add_error(F gradient, F decoded) {
  return round_to<ErrorPrecision<Gradient>>(gradient + decoded);
}

template <class Gradient, class F>
CT_INLINE F add_error_carefully(F gradient, F decoded, F& squares, Bits<F>& non_finite) {
  non_finite += is_finite(gradient) ? Bits<F>{} : 1u;
  gradient = is_finite(gradient) ? gradient : F{};
  squares += gradient * gradient;
  return clamp_for_coding(add_error<Gradient>(gradient, decoded));
}

template <class F>
CT_INLINE F update_from_moments(F first, F second, const MicroAdamRule& rule) {
  const F denominator = Lanes<F>::sqrt(second) + rule.eps;
  const F update = denominator > 0.0f ? first / denominator : F{};
  return rule.shrink.coarse ? round_bfloat16(update) : update;
}

// One element's error: what was to be encoded, and the level that it was encoded as.
template <class F>
struct CodedError {
  F exact, level;

  CT_INLINE F decoded(const MicroAdamRule& rule) const {
    return scaled_level(level, 1.0f, rule.shrink.coarse);
  }

  CT_INLINE F added_to(F update, const MicroAdamRule& rule) const {
    if (rule.alpha <= 0.0f) return update;
    const F sum = update + scaled_level(level, rule.alpha, rule.shrink.coarse);
    return rule.shrink.coarse ? round_bfloat16(sum) : sum;
  }

  // `counted` is 1 in lanes that hold an element and 0 in the others.
  CT_INLINE void tally(F update, F counted, const MicroAdamRule& rule, F* sums) const {
    const auto square = [&](F x) { return counted > 0.0f ? x * x : F{}; };
    const F residue = exact - decoded(rule);
    sums[kUpdateSquares] += square(update);
    sums[kErrorSquares] += square(decoded(rule));
    sums[kResidueSquares] += square(residue);
    sums[kUpdateZeros] += update == 0.0f ? counted : F{};
    sums[kResidueZeros] += residue == 0.0f ? counted : F{};
  }
};

// The new weight, ready to be stored as W. Nearest rounding follows every operation, as in the
// authors' implementation; stochastic rounding happens once. `error` may be null if alpha is 0.
template <class W, bool kStochastic, class F>
CT_INLINE F next_weight(F weight, F update, const CodedError<F>* error, Bits<F> position,
                        const MicroAdamRule& rule) {
  using Intermediate = std::conditional_t<kStochastic, float, W>;
  weight = round_to<Intermediate>(weight * rule.decay);
  if (error && rule.alpha < 0.0f) {
    weight = round_to<Intermediate>(weight - error->exact);
    weight = round_to<Intermediate>(weight + error->decoded(rule));
  }
  weight = weight - update * rule.lr;
  if constexpr (kStochastic) {
    return round_bfloat16_stochastically(weight, random_bits16(rule.key, position));
  } else {
    return is_float16<W> ? weight : round_to<W>(weight);
  }
}

}  // namespace cuda_tools
