// The two loops of a rule with 8-bit state. A code needs its piece's maximum, hence two.
//
// The roots and the quotient keep the divider busy for most of the time, so each loop gets half of
// them. Within a loop, each takes its operand from a quad before, which cuts the chains of
// dependent operations short enough for the processor to overlap them.
#pragma once

#include "cpu/rule_operands.h"

namespace cuda_tools::CT_BACKEND {

constexpr int kPieces = kCodedLength / kCode8Block;
static_assert(kPieces % kLanes == 0);

// What the first loop leaves for the second.
struct Advance {
  // A stage that lags or leads runs into the margins, where its results are not used.
  struct alignas(64) Values {
    float before[2 * kQuad], at[kCodedLength + kQuad + 16];
  };

  Values directions, inputs[kMaxStates];
  float unrounded[kMaxStates][kQuad];
  float factors[kMaxStates][kPieces + 1], least[kMaxStates][kPieces + 1];
};

// Non-negative floats order like their bits, which AMD's processors compare in any slot.
constexpr auto kGreaterMagnitude = [](Floats a, Floats b) {
  return Floats(greater(Ints(a), Ints(b)));
};

// Stores the new scales, given the pieces' maxima in each lane.
template <bool kSigned>
CT_INLINE void choose_scales(Floats* most, int pieces, float* scales, float* factors,
                             float* least) {
  for_vectors(0, pieces, [&](int piece, auto count) {
    for (int lane = count; lane < kLanes; ++lane) most[piece + lane] = Floats{};
    const auto encoder = Scale8<Floats>::of<kSigned>(reduce_each(most + piece, kGreaterMagnitude));
    store(scales + piece, encoder.scale, count);
    store(factors + piece, encoder.factor);
    store(least + piece, encoder.least);
  });
}

// The first loop. Unless the gradient has been repaired, one that needs it makes this return false,
// with the tensors as they were.
template <class Rule>
[[gnu::noinline]] CT_FLATTEN bool advance_coded(const RuleTensor& tensor, const Block block,
                                                const Operands operands, Advance& out,
                                                bool repaired) {
  constexpr bool kDivides = Rule::kAdvanced != Advanced::direction;
  constexpr bool kInState = Rule::kAdvanced == Advanced::first_state;
  const Rule rule = tensor.read_rule<Rule>();
  const auto scales = [&](int which) {
    return tensor.states[which].scales + block.begin / kCode8Block;
  };
  const auto take_roots = [&](int64_t i) {
    for_states<Rule>([&](auto which, auto is_signed) {
      float* const place = out.inputs[which].at + i;
      if (kDivides && !is_signed) store(place, encoder_input<false>(load(place)));
    });
  };
  const auto divide = [&](int64_t i) {
    if (!kDivides) return;
    StateValue<Floats> s[kMaxStates];
    for_states<Rule>([&](auto which, auto) { s[which].encoded = load(out.inputs[which].at + i); });
    const Floats advanced = kInState ? s[0].encoded : load(out.directions.at + i);
    store(out.directions.at + i, rule.direction(advanced, s));
  };

  QuadStream next_weights(tensor.target, block.begin + kCodedLength);
  GradientCheck<Rule::kNonNegative != 0> check;
  Floats most[kMaxStates][kPieces];
  const int pieces = divide_up(block.length, kCode8Block);
  const int64_t length = round_up(block.length, kQuad);
  for (int64_t piece = 0, first = 0; piece < pieces; ++piece) {
    float old_scales[kMaxStates];
    Floats largest[kMaxStates] = {};
    for_states<Rule>([&](auto which, auto) { old_scales[which] = scales(which)[piece]; });
    for (const int64_t end = lesser(first + kCode8Block, length); first < end; first += kQuad) {
#pragma GCC unroll 4
      for (int j = 0; j < 4; ++j) {
        const int64_t i = first + j * kLanes;
        take_roots(i - kQuad);
        StateValue<Floats> s[kMaxStates];
        for_states<Rule>([&](auto which, auto is_signed) {
          const char* const codes = static_cast<char*>(operands.states[which]) + i;
          s[which] = StateValue<Floats>::of_code(bytes_as_floats<Code8<is_signed>>(codes),
                                                 Decoder8<is_signed>(old_scales[which]));
        });
        const Floats g = load(operands.gradient + i), advanced = rule.advance(g, s);
        check.observe(g);
        if (!kInState) store(out.directions.at + i, advanced);
        for_states<Rule>([&](auto which, auto is_signed) {
          const Floats x = s[which].value;
          store(out.inputs[which].at + i, kDivides ? x : s[which].encoded);
          largest[which] = pinned(kGreaterMagnitude(largest[which], is_signed ? absolute(x) : x));
        });
        divide(i - 2 * kQuad);
        next_weights.tick(j);
      }
    }
    for_states<Rule>([&](auto which, auto) { most[which][piece] = largest[which]; });
  }
  if (!repaired && !check.passed()) return false;
  for (int64_t i = length - kQuad; i < length; i += kLanes) take_roots(i);
  for (int64_t i = length - 2 * kQuad; i < length; i += kLanes) divide(i);
  for_states<Rule>([&](auto which, auto is_signed) {
    choose_scales<is_signed>(most[which], pieces, scales(which), out.factors[which],
                             out.least[which]);
  });
  return true;
}

// All that the second loop knows of a rule, so that rules can share it.
template <int kCount, int kMask>
struct StateKinds {
  static constexpr int kStates = kCount, kNonNegative = kMask;
};

template <class Kinds, class T, bool kStochastic>
[[gnu::noinline]] CT_FLATTEN void encode_and_move(const RuleTensor& tensor, const Block block,
                                                  const Operands operands, Advance& advance) {
  const WeightRule step = tensor.step;
  QuadStream next_gradient(tensor.gradient, block.begin + kCodedLength);
  RandomVectors random(step.key, block.begin);
  Scale8<float> encoders[kMaxStates];
  const auto lead_into = [&](int64_t piece) {
    for_states<Kinds>([&](auto which, auto) {
      encoders[which] = {0, advance.factors[which][piece], advance.least[which][piece]};
    });
  };
  const auto take_roots = [&](int64_t first, int j) {
    for_states<Kinds>([&](auto which, auto is_signed) {
      const Floats input = load(advance.inputs[which].at + first + j * kLanes);
      store(advance.unrounded[which] + j * kLanes,
            unrounded_code<is_signed>(input, encoders[which]));
    });
  };

  lead_into(0);
  for (int j = 0; j < 4; ++j) take_roots(0, j);
  for (int64_t piece = 0, first = 0; first < block.length; ++piece) {
    lead_into(piece);
    const int64_t end = lesser<int64_t>((piece + 1) * kCode8Block - kQuad, block.length);
    for (; first < end; first += kQuad) {
      Words codes[kMaxStates][4], noise[4];
#pragma GCC unroll 4
      for (int j = 0; j < 4; ++j) {
        const int64_t i = first + j * kLanes;
        noise[j] = random.next().sixteen();
        for_states<Kinds>([&](auto which, auto is_signed) {
          codes[which][j] = rounded_code<is_signed>(load(advance.inputs[which].at + i),
                                                    load(advance.unrounded[which] + j * kLanes),
                                                    fraction_of<Floats>(noise[j]));
          auto* const stored = static_cast<Code8<is_signed>*>(operands.states[which]) + first;
          if (j == 1) prefetch_line(reinterpret_cast<uintptr_t>(stored) + kCodedLength);
          if (j == 3) store_saturated(stored, codes[which]);
        });
        take_roots(first + kQuad, j);
        if (j % 2) {
          const float* const pair = advance.directions.at + i - kLanes;
          const Floats directions[] = {load(pair), load(pair + kLanes)};
          move_pair<T, kStochastic>(operands, i - kLanes, directions, step, noise + j - 1);
        }
        next_gradient.tick(j);
      }
    }
  }
}

}  // namespace cuda_tools::CT_BACKEND
