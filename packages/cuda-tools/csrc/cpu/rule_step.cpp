// The step of every element-wise rule, in one pass over memory.
//
// The arithmetic sees float32 alone. Other dtypes and strides go through tiles in L1, so that each
// rule is compiled once per storage and not once per pair of dtypes.
#include "cpu/codec8.h"
#include "cpu/prefetch.h"

namespace cuda_tools::CT_BACKEND {
namespace {

constexpr int kBlockLength = 8 * kCode8Block;

struct Tiles {
  alignas(64) float gradient[kBlockLength], weight[kBlockLength], staging[kBlockLength];
  alignas(64) float states[kMaxStates][kBlockLength];
};

// A block's gradient and weights as float32, and where the new weights go.
struct Operands {
  const float *gradient, *weight;
  float* result;
};

alignas(64) constexpr float kZeros[kBlockLength] = {};

struct Outcome {
  Floats weight;
  StateValue<Floats> states[kMaxStates];
};

// One block's stages. Each is a loop of its own: in a single loop, the chain from a code to the
// next is too long for the processor to overlap, and the step takes a quarter longer.
template <class Rule, bool kCoded>
class BlockStep {
 public:
  CT_INLINE BlockStep(const RuleTensor& tensor, const Block& block, Tiles& tiles)
      : rule_(tensor.read_rule<Rule>()),
        step_(tensor.step),
        block_(block),
        tiles_(tiles),
        prefetch_{Stream(tensor.target, next(), kTicks), Stream(tensor.gradient, next(), kTicks)} {
    for_states<Rule>([&](auto which, auto) { views_[which] = tensor.states[which]; });
  }

  CT_INLINE void run(const Operands& operands) {
    for_pieces([&](int first, int length) {
      if constexpr (kCoded) decode(first, length);
      advance(first, length, operands);
    });
    // After all maxima, so that encoding does not wait for their reductions.
    if constexpr (kCoded) {
      for_pieces([&](int first, int) { start_encoding(first); });
      for_pieces([&](int first, int length) { encode(first, length); });
    }
  }

 private:
  static constexpr int kPerTick = 16, kTicks = (kCoded ? 2 : 1) * kBlockLength / kPerTick;
  static constexpr int kPieces = kBlockLength / kCode8Block;

  CT_INLINE Block next() const { return {0, block_.begin + kBlockLength, kBlockLength}; }

  // A piece is one block of the 8-bit code.
  template <class Body>
  CT_INLINE void for_pieces(Body&& body) const {
    for (int first = 0; first < block_.length; first += kCode8Block) {
      body(first, lesser(block_.length - first, kCode8Block));
    }
  }

  template <bool kSigned>
  CT_INLINE CodedBlock8<kSigned> coded(int which, int first) const {
    return {views_[which], block_.begin + first};
  }

  CT_INLINE float* values(int which) const {
    return kCoded ? tiles_.states[which] : static_cast<float*>(views_[which].data) + block_.begin;
  }

  CT_INLINE void decode(int first, int length) const {
    for_states<Rule>([&](auto which, auto is_signed) {
      const auto codes = coded<is_signed>(which, first);
      const auto decoder = codes.decoder();
      float* const tile = values(which) + first;
      prefetch_range(static_cast<char*>(views_[which].data) + next().begin + first, kCode8Block);
      for_interleaved(
          length, [&](int i, auto count) { return codes.read(decoder, i, count); },
          [&](int i, auto, Floats x) { store(tile + i, x); });
    });
  }

  // Coded states are left in their tiles as the encoder's inputs.
  CT_INLINE void advance(int first, int length, const Operands& operands) {
    Ints most[kMaxStates] = {};
    const auto compute = [&](int i, auto count) {
      Outcome outcome;
      for_states<Rule>([&](auto which, auto) {
        outcome.states[which].value = load(values(which) + first + i, count);
      });
      const Floats direction =
          rule_.apply(load(operands.gradient + first + i, count), outcome.states);
      outcome.weight = moved(load(operands.weight + first + i, count), direction, step_);
      return outcome;
    };
    for_interleaved(length, compute, [&](int i, auto count, const Outcome& outcome) {
      store(operands.result + first + i, outcome.weight, count);
      for_states<Rule>([&](auto which, auto is_signed) {
        const StateValue<Floats>& state = outcome.states[which];
        store(values(which) + first + i, kCoded ? state.encoded : state.value, count);
        const Floats x = first_lanes(state.value, count, Floats{});
        most[which] = greater(most[which], is_signed ? magnitude(x) : Ints(x));
      });
      if (i % kPerTick == 0) prefetch_.tick();
    });
    for_states<Rule>([&](auto which, auto) { most_[first / kCode8Block][which] = most[which]; });
  }

  CT_INLINE void start_encoding(int first) {
    const int piece = first / kCode8Block;
    for_states<Rule>([&](auto which, auto is_signed) {
      factors_[piece][which] = coded<is_signed>(which, first).start_encoding(most_[piece][which]);
    });
  }

  CT_INLINE void encode(int first, int length) {
    RandomVectors random(step_.key, block_.begin + first);
    Words codes[kMaxStates][4];
    const auto compute = [&](int i, int slot) {
      const Floats uniform = random.next().fraction<Floats>();
      for_states<Rule>([&](auto which, auto is_signed) {
        codes[which][slot] = code_of<is_signed>(load(values(which) + first + i),
                                                factors_[first / kCode8Block][which], uniform);
      });
      if (slot * kLanes % kPerTick == 0) prefetch_.tick();
    };
    int i = 0;
    for (; i + 4 * kLanes <= length; i += 4 * kLanes) {
#pragma GCC unroll 4
      for (int slot = 0; slot < 4; ++slot) compute(i + slot * kLanes, slot);
      for_states<Rule>([&](auto which, auto is_signed) {
        coded<is_signed>(which, first).write(i, codes[which]);
      });
    }
    for (; i < length; i += kLanes) {
      compute(i, 0);
      for_states<Rule>([&](auto which, auto is_signed) {
        coded<is_signed>(which, first).write(i, lesser(length - i, kLanes), codes[which][0]);
      });
    }
  }

  const Rule rule_;
  const WeightRule step_;
  const Block block_;
  Tiles& tiles_;
  Prefetcher prefetch_;
  StateView views_[kMaxStates];
  Ints most_[kPieces][kMaxStates];
  float factors_[kPieces][kMaxStates];
};

template <class Rule, bool kCoded>
[[gnu::noinline]] CT_FLATTEN void apply_rule(const RuleTensor& tensor, const Block block,
                                             const Operands operands, Tiles& tiles) {
  BlockStep<Rule, kCoded>(tensor, block, tiles).run(operands);
}

// Leaves an ordinary gradient where it is. Else it goes to `tile`, penalized and repaired. Returns
// how many elements were not finite.
CT_FLATTEN int64_t prepare_gradient(Operands& operands, int length, const WeightRule step,
                                    float* tile) {
  const float *const gradient = operands.gradient, *const weight = operands.weight;
  if (step.penalty == 0.0f) {
    Ints most{};
    for_interleaved(
        length, [&](int i, auto count) { return magnitude(load(gradient + i, count)); },
        [&](int, auto, Ints x) { most = greater(most, x); });
    if (!greater_mask(most, Ints{} + kLargestGradientBits)) return 0;
  }
  Words non_finite{};
  for_vectors(0, length, [&](int i, auto count) {
    store(tile + i, repaired(load(gradient + i, count), load(weight + i, count), step, non_finite));
  });
  operands.gradient = tile;
  return reduce(non_finite, kAdd);
}

const float* as_float32(const DenseView& view, const Block& block, float* tile, Tiles& tiles) {
  if (const float* direct = in_place(view, block)) return direct;
  read_tile(view, block, tile, tiles.staging);
  return tile;
}

int64_t step_block(const RuleTensor& tensor, int64_t index, char* scratch) {
  Tiles& tiles = *reinterpret_cast<Tiles*>(scratch);
  const Block block = Tiling::of(tensor.length, kBlockLength).block(index);
  float* const direct = in_place(tensor.target, block);
  Operands operands{
      as_float32(tensor.gradient, block, tiles.gradient, tiles),
      tensor.step.overwrite ? kZeros : as_float32(tensor.target, block, tiles.weight, tiles),
      direct ? direct : tiles.weight};
  const int64_t non_finite = prepare_gradient(operands, block.length, tensor.step, tiles.gradient);
  with_rule_and_storage(tensor, [&](auto rule, auto coded) {
    apply_rule<decltype(rule), coded>(tensor, block, operands, tiles);
  });
  if (!direct) {
    write_tile(tensor.target, block, tiles.weight, tiles.staging,
               tensor.step.stochastic ? &tensor.step.key : nullptr);
  }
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
