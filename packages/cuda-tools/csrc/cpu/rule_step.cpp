// The step of every element-wise rule, in one pass over memory.
#include "cpu/coded_rule.h"

namespace cuda_tools::CT_BACKEND {
namespace {

struct Scratch {
  Advance* advance;  // only if a tensor of the call is coded
  OperandTiles tiles;
};

// With float32 state. Goes on from `first`, and stops before a quad that needs repair.
template <class Rule, class T, bool kStochastic>
[[gnu::noinline]] CT_FLATTEN int step_plain(const RuleTensor& tensor, const Block block,
                                            const Operands operands, int64_t first, bool repaired) {
  const Rule rule = tensor.read_rule<Rule>();
  const WeightRule step = tensor.step;
  QuadStream next_weights(tensor.target, block.begin + kPlainLength);
  QuadStream next_gradient(tensor.gradient, block.begin + kPlainLength);
  RandomVectors random(step.key, block.begin + first);
  for (; first < block.length; first += kQuad) {
    GradientCheck check;
#pragma GCC unroll 4
    for (int j = 0; j < 4; ++j) check.observe(load(operands.gradient + first + j * kLanes));
    if (__builtin_expect(!check.passed() && !repaired, 0)) return first;
    Floats directions[4];
    Words noise[4];
#pragma GCC unroll 4
    for (int j = 0; j < 4; ++j) {
      const int64_t i = first + j * kLanes;
      const auto place = [&](int which) { return static_cast<float*>(operands.states[which]) + i; };
      StateValue<Floats> s[kMaxStates];
      for_states<Rule>([&](auto which, auto) { s[which].value = load(place(which)); });
      const Floats advanced = rule.advance(load(operands.gradient + i), s);
      directions[j] = rule.direction(advanced, s);
      for_states<Rule>([&](auto which, auto) { store(place(which), s[which].value); });
      noise[j] = random.next().sixteen();
      next_weights.tick(j);
      next_gradient.tick(j);
    }
    move_pair<T, kStochastic>(operands, first, directions, step, noise);
    move_pair<T, kStochastic>(operands, first + 2 * kLanes, directions + 2, step, noise + 2);
  }
  return block.length;
}

// Returns how many of the block's elements are done, when the rest needs repair.
int try_step(const RuleTensor& tensor, const Block& block, const Operands& operands,
             Advance* advance, int done, bool repaired) {
  with_rule_and_storage(tensor, [&](auto rule, auto coded) {
    using Rule = decltype(rule);
    with_weight_format(tensor.target.dtype, tensor.step.stochastic, [&](auto tag, auto stochastic) {
      using T = decltype(tag);
      using Kinds = StateKinds<Rule::kStates, Rule::kNonNegative>;
      if constexpr (!decltype(coded)::value) {
        done = step_plain<Rule, T, stochastic>(tensor, block, operands, done, repaired);
      } else if (advance_coded<Rule>(tensor, block, operands, *advance, repaired)) {
        encode_and_move<Kinds, T, stochastic>(tensor, block, operands, *advance);
        done = block.length;
      }
    });
  });
  return done;
}

// Returns how many gradient elements were not finite.
int64_t step_part(const RuleTensor& tensor, const Block& block, const Scratch& scratch) {
  if (block.length == 0) return 0;
  const auto& [advance, tiles] = scratch;
  Operands operands = open_operands(tensor, block, tiles);
  int64_t non_finite = 0;
  const bool penalized = tensor.step.penalty != 0.0f;
  const int done = penalized ? 0 : try_step(tensor, block, operands, advance, 0, false);
  if (done < block.length) {
    non_finite = repair_gradient(tensor, done, block.length, operands, tiles[tiles.kGradient]);
    try_step(tensor, block, operands, advance, done, true);
  }
  close_operands(tensor, block, operands);
  return non_finite;
}

// A ragged end goes through tiles, so it is kept as short as the code allows.
int64_t step_block(const RuleTensor& tensor, int64_t index, const Scratch& scratch) {
  const Block block = Tiling::of(tensor.length, block_length(tensor)).block(index);
  const int rest = block.length % kQuad,
            end = rest && tensor.coded() ? block.length % kCode8Block : rest;
  const int body = block.length - end;
  return step_part(tensor, {index, block.begin, body}, scratch) +
         step_part(tensor, {index, block.begin + body, end}, scratch);
}

}  // namespace

void rule_step(const Context& context, const RuleArguments& args) {
  const auto blocks_of = [](const RuleTensor& tensor) {
    return divide_up<int64_t>(tensor.length, block_length(tensor));
  };
  int64_t advance_bytes = 0, bytes_each = 0;
  for (const RuleTensor* tensor = args.tensors; tensor < args.tensors + args.count; ++tensor) {
    if (tensor->coded()) advance_bytes = sizeof(Advance);
    bytes_each =
        greater(bytes_each, tile_bytes(lesser<int64_t>(tensor->length, block_length(*tensor))));
  }
  for_tensor_blocks(context, args.tensors, args.count, blocks_of,
                    advance_bytes + OperandTiles::kCount * bytes_each, args.non_finite,
                    [&](const RuleTensor& tensor, int64_t index, char* memory) {
                      const OperandTiles tiles{memory + advance_bytes, bytes_each};
                      return step_block(tensor, index, {reinterpret_cast<Advance*>(memory), tiles});
                    });
}

}  // namespace cuda_tools::CT_BACKEND
