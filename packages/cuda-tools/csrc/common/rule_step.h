// The arguments and element arithmetic that all update rules share.
#pragma once

#include "rules.h"

namespace cuda_tools {

constexpr int kMaxStates = 3, kMaxCoefficients = 8;

// Larger gradients are clamped, so that their squares stay finite.
constexpr float kLargestGradient = 0x1p60f;

struct WeightRule {
  float lr;
  float decay;    // the weight's factor
  float penalty;  // the weight's share in the gradient
  uint32_t key;
  bool stochastic;  // only for bfloat16
  bool overwrite;   // the target gets the change, and its old value is not read
  bool unclamped;   // for rules that square nothing
};

struct RuleTensor {
  WeightRule step;
  int32_t rule;
  int64_t length;
  float coefficients[kMaxCoefficients];
  StateView states[kMaxStates];
  DenseView target;
  DenseView gradient;

  CT_INLINE bool coded() const { return states[0].scales; }

  template <class Rule>
  CT_INLINE Rule read_rule() const {
    static_assert(sizeof(Rule) <= sizeof coefficients && Rule::kStates <= kMaxStates);
    Rule result;
    memcpy(&result, coefficients, sizeof result);
    return result;
  }
};

struct RuleArguments {
  const RuleTensor* tensors;  // none is empty
  int64_t count;
  int64_t* non_finite;
};

// Calls `body` with the rule's type, and whether its state is coded.
template <class Body>
static inline void with_rule_and_storage(const RuleTensor& tensor, Body&& body) {
  with_rule(tensor.rule, [&](const char*, auto rule) {
    if constexpr (decltype(rule)::kStates > 0) {
      if (tensor.coded()) return body(rule, std::true_type{});
    }
    body(rule, std::false_type{});
  });
}

// Calls body(index, is_signed) for each of a rule's states, both as compile-time constants.
template <class Rule, int kIndex = 0, class Body>
CT_INLINE void for_states(Body&& body) {
  if constexpr (kIndex < Rule::kStates) {
    body(std::integral_constant<int, kIndex>{},
         std::bool_constant<!(Rule::kNonNegative >> kIndex & 1)>{});
    for_states<Rule, kIndex + 1>(body);
  }
}

template <class F>
CT_INLINE F penalized(F gradient, F weight, const WeightRule& step) {
  return step.penalty != 0.0f ? gradient + weight * step.penalty : gradient;
}

// `penalized`, with non-finite gradients counted and taken as zero, and the result clamped.
template <class F>
CT_INLINE F repaired(F gradient, F weight, const WeightRule& step, Bits<F>& non_finite) {
  non_finite += is_finite(gradient) ? Bits<F>{} : 1u;
  const F x = penalized(is_finite(gradient) ? gradient : F{}, weight, step);
  const F largest = splat<F>(step.unclamped ? INFINITY : kLargestGradient);
  return x == x ? greater(lesser(x, largest), -largest) : F{};
}

template <class F>
CT_INLINE F moved(F weight, F direction, const WeightRule& step) {
  return weight * step.decay - direction * step.lr;
}

}  // namespace cuda_tools
