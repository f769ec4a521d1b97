// The step of every element-wise rule, in one pass over memory.
// Dtypes are branches, so that each rule is compiled once per storage.
#include "cpu/prefetch.h"
#include "cpu/rule_operands.h"

namespace cuda_tools::CT_BACKEND {
namespace {

CT_INLINE void move_weights(const Operands& operands, DType dtype, int64_t i,
                            const Floats (&directions)[4], const WeightRule& step,
                            const QuadNoise& noise) {
  with_dtype(dtype, [&](auto tag) {
    using T = decltype(tag);
    Floats weights[4];
#pragma GCC unroll 4
    for (int j = 0; j < 4; ++j) {
      const T* const old = static_cast<const T*>(operands.old_weights) + i + j * kLanes;
      weights[j] = moved(load(old), directions[j], step);
    }
    if (is_bfloat16<T> && step.stochastic) {
      for (int j = 0; j < 4; ++j) {
        weights[j] = round_bfloat16_stochastically(weights[j], noise.sixteen[j]);
      }
    } else if (is_bfloat16<T>) {
      for (Floats& x : weights) x = round_bfloat16(keep_nan(x));
    }
#pragma GCC unroll 2
    for (int j = 0; j < 4; j += 2) {
      store_pair(static_cast<T*>(operands.weights) + i + j * kLanes, weights[j], weights[j + 1]);
    }
  });
}

template <class Rule>
class BlockStep {
 public:
  CT_INLINE BlockStep(const RuleTensor& tensor, const Block& block, const Operands& operands)
      : rule_(tensor.read_rule<Rule>()),
        step_(tensor.step),
        dtype_(tensor.target.dtype),
        block_(block),
        operands_(operands),
        random_(step_.key, block.begin),
        prefetch_{Stream(tensor.target, next(), kTicks), Stream(tensor.gradient, next(), kTicks)} {}

  CT_INLINE void with_float32_state() {
    for (int64_t i = 0; i < block_.length; i += kQuad) {
      Floats directions[4];
#pragma GCC unroll 4
      for (int j = 0; j < 4; ++j) {
        const auto place = [&](int which) {
          return static_cast<float*>(operands_.states[which]) + i + j * kLanes;
        };
        StateValue<Floats> s[kMaxStates];
        for_states<Rule>([&](auto which, auto) { s[which].value = load(place(which)); });
        const Floats advanced = rule_.advance(load(operands_.gradient + i + j * kLanes), s);
        directions[j] = rule_.direction(advanced, s);
        for_states<Rule>([&](auto which, auto) { store(place(which), s[which].value); });
      }
      finish_quad(i, directions, QuadNoise(random_));
    }
  }

  // Two loops, as a code needs its piece's maximum. The first is bound by multiplications and the
  // second by the divider, so the weights move in the second.
  CT_INLINE void with_coded_state(const StateView* views, Tiles& tiles) {
    Floats most[kMaxStates][kScaleLanes];
    float* scales[kMaxStates];
    for_states<Rule>([&](auto which, auto) {
      scales[which] = views[which].scales + block_.begin / kCode8Block;
    });
    const int pieces = divide_up(block_.length, kCode8Block);
    for (int piece = 0; piece < pieces; ++piece) advance(piece, scales, tiles, most);

    Scale8<Floats> encoders[kMaxStates][kScaleLanes / kLanes];
    for_states<Rule>([&](auto which, auto is_signed) {
      for (int piece = pieces; piece < kScaleLanes; ++piece) most[which][piece] = Floats{};
      for_vectors(0, pieces, [&](int piece, auto count) {
        const Floats largest = reduce_each(most[which] + piece, kGreaterMagnitude);
        encoders[which][piece / kLanes] = Scale8<Floats>::of<is_signed>(largest);
        store(scales[which] + piece, encoders[which][piece / kLanes].scale, count);
      });
    });

    for (int piece = 0; piece < pieces; ++piece) {
      Scale8<float> own[kMaxStates];
      for_states<Rule>([&](auto which, auto) {
        const Scale8<Floats>& all = encoders[which][piece / kLanes];
        own[which] = {0, all.factor[piece % kLanes], all.least[piece % kLanes]};
      });
      encode_and_move(piece, own, tiles);
    }
  }

 private:
  static constexpr int kPerTick = 16, kTicks = kBlockLength / kPerTick;
  static constexpr int kScaleLanes = round_up(kPieces, kLanes);
  static constexpr auto kGreaterMagnitude = [](Floats a, Floats b) {
    return Floats(greater(Ints(a), Ints(b)));
  };

  CT_INLINE Block next() const { return {0, block_.begin + kBlockLength, kBlockLength}; }
  CT_INLINE int end_of(int piece) const { return lesser((piece + 1) * kCode8Block, block_.length); }
  CT_INLINE char* codes(int which) const { return static_cast<char*>(operands_.states[which]); }

  CT_INLINE void advance(int piece, float* const* scales, Tiles& tiles,
                         Floats (&most)[kMaxStates][kScaleLanes]) const {
    float old_scales[kMaxStates];
    Floats largest[kMaxStates] = {};
    for_states<Rule>([&](auto which, auto) { old_scales[which] = scales[which][piece]; });
    const int64_t end = round_up(end_of(piece), kQuad);
    for (int64_t first = piece * kCode8Block; first < end; first += 2 * kLanes) {
#pragma GCC unroll 2
      for (int64_t i = first; i < first + 2 * kLanes; i += kLanes) {
        StateValue<Floats> s[kMaxStates];
        for_states<Rule>([&](auto which, auto is_signed) {
          s[which].value = decoded(codes(which) + i, Decoder8<is_signed>(old_scales[which]));
        });
        store(tiles.advanced.at + i, rule_.advance(load(operands_.gradient + i), s));
        for_states<Rule>([&](auto which, auto is_signed) {
          store(tiles.inputs[which].at + i, s[which].encoded);
          const Floats x = s[which].value;
          largest[which] = kGreaterMagnitude(largest[which], is_signed ? absolute(x) : x);
        });
      }
    }
    for_states<Rule>([&](auto which, auto) { most[which][piece] = largest[which]; });
  }

  CT_INLINE void encode_and_move(int piece, const Scale8<float>* encoders, const Tiles& tiles) {
    for (int64_t i = piece * kCode8Block, end = end_of(piece); i < end; i += kQuad) {
      const QuadNoise noise(random_);
      Floats directions[4];
#pragma GCC unroll 4
      for (int j = 0; j < 4; ++j) {
        StateValue<Floats> s[kMaxStates];
        for_states<Rule>([&](auto which, auto) {
          s[which].encoded = load(tiles.inputs[which].at + i + j * kLanes);
        });
        directions[j] = rule_.direction(load(tiles.advanced.at + i + j * kLanes), s);
      }
      finish_quad(i, directions, noise);
      for_states<Rule>([&](auto which, auto is_signed) {
        encode_quad<is_signed>(tiles.inputs[which].at + i, encoders[which], noise,
                               codes(which) + i);
        prefetch_line(reinterpret_cast<uintptr_t>(codes(which)) + kBlockLength + i);
      });
    }
  }

  CT_INLINE void finish_quad(int64_t i, const Floats (&directions)[4], const QuadNoise& noise) {
    move_weights(operands_, dtype_, i, directions, step_, noise);
    for (int tick = 0; tick < kQuad / kPerTick; ++tick) prefetch_.tick();
  }

  const Rule rule_;
  const WeightRule step_;
  const DType dtype_;
  const Block block_;
  const Operands operands_;
  RandomVectors random_;
  Prefetcher prefetch_;
};

template <class Rule, bool kCoded>
[[gnu::noinline]] CT_FLATTEN void apply_rule(const RuleTensor& tensor, const Block block,
                                             const Operands& operands, Tiles& tiles) {
  BlockStep<Rule> step(tensor, block, operands);
  if constexpr (kCoded) {
    step.with_coded_state(tensor.states, tiles);
  } else {
    step.with_float32_state();
  }
}

int64_t step_block(const RuleTensor& tensor, int64_t index, char* scratch) {
  Tiles& tiles = *reinterpret_cast<Tiles*>(scratch);
  const Block block = Tiling::of(tensor.length, kBlockLength).block(index);
  Operands operands;
  const int64_t non_finite = open_operands(tensor, block, tiles, operands);
  with_rule_and_storage(tensor, [&](auto rule, auto coded) {
    apply_rule<decltype(rule), coded>(tensor, block, operands, tiles);
  });
  close_operands(tensor, block, operands);
  return non_finite;
}

}  // namespace

void rule_step(const Context& context, const RuleArguments& args) {
  const auto blocks_of = [](const RuleTensor& tensor) {
    return divide_up<int64_t>(tensor.length, kBlockLength);
  };
  for_tensor_blocks(context, args.tensors, args.count, blocks_of, sizeof(Tiles), args.non_finite,
                    step_block);
}

}  // namespace cuda_tools::CT_BACKEND
