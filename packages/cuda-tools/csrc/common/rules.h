// Element-wise update rules. One kernel serves them all, with float32 or 8-bit state.
//
// A rule is a struct of float coefficients, which cuda_tools/rules.py computes for each step in the
// same order. `advance` moves the states on. From its result and their roots, `direction` gives the
// d of w <- w - lr d. Bit i of kNonNegative marks a state that cannot be negative.
#pragma once

#include "codec8.h"

namespace cuda_tools {

// A state is `value` times `unit` until it is set, and from then on `value` alone.
template <class F>
struct StateValue {
  F value;
  F encoded;  // see `encoder_input`
  float unit = 1;

  template <bool kSigned>
  static CT_INLINE StateValue of_code(F q, Decoder8<kSigned> decoder) {
    return {decoder.in_units(q), F{}, decoder.unit};
  }

  // The old state times a coefficient, in one multiplication for each element.
  CT_INLINE F times(float coefficient) const { return value * (unit * coefficient); }

  CT_INLINE F set(F x) { return encoded = value = x; }

  CT_INLINE void set_non_negative(F x) { encoded = encoder_input<false>(value = x); }

  // Of a non-negative state. It is at least 2^-50, and so can be divided by.
  CT_INLINE F root() const { return Lanes<F>::at_least(encoded, kNegligibleRoot); }
};

template <class F>
CT_INLINE F ratio(F numerator, F denominator) {
  return numerator * Lanes<F>::invert_normal(denominator);
}

// What a rule's `advance` returns.
enum class Advanced { direction, first_state, gradient };

struct DirectRule {
  static constexpr Advanced kAdvanced = Advanced::direction;

  template <class F>
  CT_INLINE F direction(F advanced, const StateValue<F>*) const {
    return advanced;
  }
};

struct Descent : DirectRule {
  static constexpr int kStates = 0, kNonNegative = 0;

  template <class F>
  CT_INLINE F advance(F g, StateValue<F>*) const {
    return g;
  }
};

template <bool kAmsGrad>
struct Adam {
  static constexpr int kStates = 2 + kAmsGrad, kNonNegative = 0b010 | kAmsGrad << 2;
  static constexpr Advanced kAdvanced = Advanced::first_state;
  float beta1, gain1, beta2, gain2, correction, eps;

  template <class F>
  CT_INLINE F advance(F g, StateValue<F>* s) const {
    s[0].set(s[0].times(beta1) + g * gain1);
    s[1].set_non_negative(s[1].times(beta2) + g * g * gain2);
    if constexpr (kAmsGrad) s[2].set_non_negative(greater(s[2].times(1), s[1].value));
    return s[0].value;
  }

  template <class F>
  CT_INLINE F direction(F first, const StateValue<F>* s) const {
    return ratio(first * correction, s[kStates - 1].root() + eps);
  }
};

struct Momentum : DirectRule {
  static constexpr int kStates = 1, kNonNegative = 0;
  float momentum, gain, gradient_share, buffer_share;

  template <class F>
  CT_INLINE F advance(F g, StateValue<F>* s) const {
    return s[0].set(s[0].times(momentum) + g * gain) * buffer_share + g * gradient_share;
  }
};

// Centred, it keeps the variance itself: the difference of two quantized moments could vanish.
template <bool kCentered, bool kMomentum>
struct RmsProp {
  static constexpr int kStates = 1 + kCentered + kMomentum, kNonNegative = 0b001;
  static constexpr Advanced kAdvanced = kMomentum ? Advanced::direction : Advanced::gradient;
  float alpha, gain, eps, momentum;

  template <class F>
  CT_INLINE F advance(F g, StateValue<F>* s) const {
    F square = g * g;
    if constexpr (kCentered) {
      const F mean = s[1].times(1), deviation = g - mean;
      s[1].set(mean + deviation * gain);
      square = deviation * deviation * alpha;
    }
    s[0].set_non_negative(s[0].times(alpha) + square * gain);
    if constexpr (!kMomentum) return g;
    return s[kStates - 1].set(s[kStates - 1].times(momentum) + ratio(g, s[0].root() + eps));
  }

  template <class F>
  CT_INLINE F direction(F advanced, const StateValue<F>* s) const {
    return kMomentum ? advanced : ratio(advanced, s[0].root() + eps);
  }
};

struct Adagrad {
  static constexpr int kStates = 1, kNonNegative = 0b1;
  static constexpr Advanced kAdvanced = Advanced::gradient;
  float initial, slowdown, eps;

  template <class F>
  CT_INLINE F advance(F g, StateValue<F>* s) const {
    s[0].set_non_negative(lesser(s[0].times(1) + initial + g * g, splat<F>(0x1p126f)));
    return g;
  }

  template <class F>
  CT_INLINE F direction(F g, const StateValue<F>* s) const {
    return ratio(g * slowdown, s[0].root() + eps);
  }
};

struct Lion : DirectRule {
  static constexpr int kStates = 1, kNonNegative = 0;
  float beta1, gain1, beta2, gain2;

  template <class F>
  CT_INLINE F advance(F g, StateValue<F>* s) const {
    const F blend = s[0].times(beta1) + g * gain1;
    s[0].set(s[0].times(beta2) + g * gain2);
    return blend > 0.0f ? splat<F>(1.0f) : blend < 0.0f ? splat<F>(-1.0f) : F{};
  }
};

#define CT_RULES(X)                                   \
  X("descent", Descent)                               \
  X("adam", Adam<false>)                              \
  X("amsgrad", Adam<true>)                            \
  X("momentum", Momentum)                             \
  X("rmsprop", RmsProp<false, false>)                 \
  X("rmsprop_centered", RmsProp<true, false>)         \
  X("rmsprop_momentum", RmsProp<false, true>)         \
  X("rmsprop_centered_momentum", RmsProp<true, true>) \
  X("adagrad", Adagrad)                               \
  X("lion", Lion)

// Calls body(name, rule) for the rule with that place in the list.
template <class Body>
static inline void with_rule(int index, Body&& body) {
#define CT_CASE(name, ...) \
  if (index-- == 0) return body(name, __VA_ARGS__{});
  CT_RULES(CT_CASE)
#undef CT_CASE
}

}  // namespace cuda_tools
