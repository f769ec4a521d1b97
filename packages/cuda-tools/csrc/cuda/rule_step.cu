// The step of every element-wise rule, in one pass over memory and all in registers.
#include <vector>

#include "cuda/batch.cuh"
#include "cuda/octets.cuh"

namespace cuda_tools::CT_BACKEND {
namespace {

// Whole, aligned blocks go to one kernel and the rest to another. In one kernel, the rare path
// would raise the registers of the common one from 64 to 96.
struct Part {
  RuleTensor tensor;
  int64_t begin, length;
  bool wide;

  bool shares_kernel_with(const Part& other) const {
    return tensor.rule == other.tensor.rule && tensor.coded() == other.tensor.coded() &&
           wide == other.wide;
  }
};

struct Batch : TensorBatch<Part> {
  int64_t* non_finite;
};

template <class Rule, bool kCoded, bool kWide>
CT_DEVICE void step_octet(const RuleTensor& tensor, Octet<kWide> octet, int64_t* counter) {
  const WeightRule& step = tensor.step;
  const DenseOctet stored_gradient(tensor.gradient, octet);
  const DenseOctet stored_weight = step.overwrite ? DenseOctet() : DenseOctet(tensor.target, octet);
  StateOctet<kCoded> old[kMaxStates];
  for_states<Rule>([&](auto which, auto) { old[which].load(tensor.states[which], octet); });

  const Pack<kOctet> raw = stored_gradient.values();
  Pack<kOctet> weight = stored_weight.values(), gradient = raw;
  if (step.penalty != 0.0f) {
#pragma unroll
    for (int j = 0; j < kOctet; ++j)
      gradient.lane[j] = penalized(raw.lane[j], weight.lane[j], step);
  }
  bool ordinary = true;
#pragma unroll
  for (float g : gradient.lane) ordinary &= fabsf(g) <= kLargestGradient;
  if (!ordinary) {
    uint32_t non_finite = 0;
#pragma unroll
    for (int j = 0; j < kOctet; ++j)
      gradient.lane[j] = repaired(raw.lane[j], weight.lane[j], step, non_finite);
    add_to_counter(counter, non_finite);
  }

  const Rule rule = tensor.read_rule<Rule>();
  Pack<kOctet> values[kMaxStates], inputs[kMaxStates];
#pragma unroll
  for (int j = 0; j < kOctet; ++j) {
    StateValue<float> states[kMaxStates];
    for_states<Rule>([&](auto which, auto is_signed) {
      states[which] = old[which].template value<decltype(is_signed)::value>(j);
    });
    const float advanced = rule.advance(gradient.lane[j], states);
    weight.lane[j] = moved(weight.lane[j], rule.direction(advanced, states), step);
    for_states<Rule>([&](auto which, auto) {
      values[which].lane[j] = states[which].value;
      inputs[which].lane[j] = states[which].encoded;
    });
  }
  if (step.stochastic) {
#pragma unroll
    for (int j = 0; j < kOctet; ++j) {
      const uint32_t noise = random_bits16(step.key, static_cast<uint32_t>(octet.position) + j);
      weight.lane[j] = round_bfloat16_stochastically(weight.lane[j], noise);
    }
  }
  store_octet(tensor.target, octet, weight);
  for_states<Rule>([&](auto which, auto is_signed) {
    StateOctet<kCoded>::template store<decltype(is_signed)::value>(
        tensor.states[which], octet, values[which], inputs[which], step.key);
  });
}

template <class Rule, bool kCoded, bool kWide>
__global__ void __launch_bounds__(kThreads, !kWide              ? 3
                                            : Rule::kStates < 3 ? kResidentBlocks
                                                                : 6)
    rule_step_kernel(const __grid_constant__ Batch batch, Scratch) {
  batch.for_blocks([&](int which, int64_t index) {
    const Part& part = batch.tensors[which];
    Block block = Tiling::of(part.length, kOctetBlockLength).block(index);
    block.begin += part.begin;
    for_octets<kWide>(
        block, [&](auto octet) { step_octet<Rule, kCoded>(part.tensor, octet, batch.non_finite); });
  });
}

std::vector<Part> split(const RuleArguments& args) {
  std::vector<Part> parts;
  for (int64_t i = 0; i < args.count; ++i) {
    const RuleTensor& tensor = args.tensors[i];
    bool aligned = is_aligned(tensor.target) && is_aligned(tensor.gradient);
    for (const StateView& state : tensor.states) aligned &= is_aligned(state.data);
    const int64_t cut = aligned ? tensor.length / kCode8Block * kCode8Block : 0;
    if (cut > 0) parts.push_back({tensor, 0, cut, true});
    if (cut < tensor.length) parts.push_back({tensor, cut, tensor.length - cut, false});
  }
  return parts;
}

}  // namespace

void rule_step(const Context& context, const RuleArguments& args) {
  const Launcher launcher(context, "rule_step");
  std::vector<Part> parts = split(args);
  Batch batch;
  batch.non_finite = args.non_finite;
  for (const Part& first : parts) {
    if (first.length == 0) continue;  // launched already
    batch.count = 0;
    for (Part& part : parts) {
      if (batch.full() || part.length == 0 || !part.shares_kernel_with(first)) continue;
      batch.add(part, divide_up<int64_t>(part.length, kOctetBlockLength));
      part.length = 0;
    }
    with_rule_and_storage(first.tensor, [&](auto rule, auto coded) {
      using Rule = decltype(rule);
      constexpr bool kCoded = decltype(coded)::value;
      launcher.run(
          first.wide ? rule_step_kernel<Rule, kCoded, true> : rule_step_kernel<Rule, kCoded, false>,
          batch, batch.blocks(), 0);
    });
  }
}

}  // namespace cuda_tools::CT_BACKEND
