// The step of every element-wise rule, in one pass over memory.
//
// The arithmetic sees float32 alone. Other dtypes and strides go through tiles in L1, so that each
// rule is compiled once per storage and not once per pair of dtypes.
#include "cpu/codec8.h"
#include "cpu/prefetch.h"

namespace cuda_tools::CT_BACKEND {
#ifndef AHEAD
#define AHEAD 1024
#define BLOCKLEN 4
#endif
namespace {

constexpr int kBlockLength = BLOCKLEN * kCode8Block;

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

template <class Rule, bool kCoded>
[[gnu::noinline]] CT_FLATTEN int64_t apply_rule(const RuleTensor& tensor, const Block block,
                                                const Operands operands, Tiles& tiles) {
  const Rule rule = tensor.read_rule<Rule>();
  const WeightRule step = tensor.step;
  StateView views[kMaxStates];
  for_states<Rule>([&](auto which, auto) { views[which] = tensor.states[which]; });
  const Block ahead{0, block.begin + AHEAD, kBlockLength};
  const int ticks = kBlockLength / kLanes;
  Prefetcher prefetch{Stream(tensor.target, ahead, ticks), Stream(tensor.gradient, ahead, ticks)};
  Words non_finite{};
  Ints most[kBlockLength / kCode8Block][kMaxStates];

  for (int first = 0; first < block.length; first += kCode8Block) {
    const int64_t begin = block.begin + first;
    Ints largest[kMaxStates] = {};
    float units[kMaxStates];
    for_states<Rule>([&](auto which, auto) {
      if constexpr (kCoded) {
        units[which] = views[which].scales[begin / kCode8Block];
        prefetch_range(static_cast<char*>(views[which].data) + begin + AHEAD, kCode8Block);
      }
    });
    for_vectors(0, lesser(block.length - first, kCode8Block), [&](int i, auto count) {
      const Floats raw = load(operands.gradient + first + i, count);
      const Floats weight = load(operands.weight + first + i, count);
      Floats gradient = penalized(raw, weight, step);
      if (__builtin_expect(greater_mask(magnitude(gradient), Ints{} + kLargestGradientBits), 0)) {
        gradient = repaired(raw, weight, step, non_finite);
      }
      StateValue<Floats> states[kMaxStates];
      for_states<Rule>([&](auto which, auto is_signed) {
        if constexpr (kCoded) {
          const CodedBlock8<is_signed> coded(views[which], begin);
          states[which].value = coded.read(Decoder8<is_signed>(units[which]), i, count);
        } else {
          states[which].value = load(static_cast<float*>(views[which].data) + begin + i, count);
        }
      });
      store(operands.result + first + i, moved(weight, rule.apply(gradient, states), step), count);
      for_states<Rule>([&](auto which, auto) {
        if constexpr (kCoded) {
          const Floats value = first_lanes(states[which].value, count, Floats{});
          largest[which] = greater(largest[which], magnitude(value));
          store(tiles.states[which] + first + i, states[which].encoded);
        } else {
          store(static_cast<float*>(views[which].data) + begin + i, states[which].value, count);
        }
      });
      prefetch.tick();
    });
    for_states<Rule>([&](auto which, auto) { most[first / kCode8Block][which] = largest[which]; });
  }

  // Encoding comes after all maxima, so that it does not wait for their reductions.
  for (int first = 0; kCoded && first < block.length; first += kCode8Block) {
    for_states<Rule>([&](auto which, auto is_signed) {
      CodedBlock8<is_signed>(views[which], block.begin + first)
          .write(tiles.states[which] + first, lesser(block.length - first, kCode8Block),
                 most[first / kCode8Block][which], step.key);
    });
  }
  return reduce(non_finite, kAdd);
}

// The block in place if it is contiguous float32, and else null.
float* in_place(const DenseView& view, const Block& block) {
  const bool direct = view.dtype == DType::float32 && view.contiguous();
  return direct ? static_cast<float*>(view.data) + block.begin : nullptr;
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
  const Operands operands{
      as_float32(tensor.gradient, block, tiles.gradient, tiles),
      tensor.step.overwrite ? kZeros : as_float32(tensor.target, block, tiles.weight, tiles),
      direct ? direct : tiles.weight};
  int64_t non_finite = 0;
  with_rule_and_storage(tensor, [&](auto rule, auto coded) {
    non_finite = apply_rule<decltype(rule), coded>(tensor, block, operands, tiles);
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
