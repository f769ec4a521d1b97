// The step of every element-wise rule, in one pass over memory and all in registers.
#include <vector>

#include "cuda/batch.cuh"
#include "cuda/octets.cuh"

namespace cuda_tools::CT_BACKEND {
#ifndef OCC
#define OCC 5
#endif
namespace {

struct Batch : TensorBatch<RuleTensor> {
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
  Pack<kOctet> weight = stored_weight.values(), gradient;
  bool ordinary = true;
#pragma unroll
  for (int j = 0; j < kOctet; ++j) {
    gradient.lane[j] = penalized(raw.lane[j], weight.lane[j], step);
    ordinary &= fabsf(gradient.lane[j]) <= kLargestGradient;
  }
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
      states[which].value = old[which].template value<decltype(is_signed)::value>(j);
    });
    weight.lane[j] = moved(weight.lane[j], rule.apply(gradient.lane[j], states), step);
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

template <class Rule, bool kCoded>
__global__ void __launch_bounds__(kThreads, Rule::kStates < 3 ? OCC : 4)
    rule_step_kernel(const __grid_constant__ Batch batch, Scratch) {
  batch.for_blocks([&](int which, int64_t index) {
    const RuleTensor& tensor = batch.tensors[which];
    bool aligned = is_aligned(tensor.target) && is_aligned(tensor.gradient);
    for_states<Rule>([&](auto state, auto) { aligned &= is_aligned(tensor.states[state].data); });
    for_octets(Tiling::of(tensor.length, kOctetBlockLength).block(index), aligned,
               [&](auto octet) { step_octet<Rule, kCoded>(tensor, octet, batch.non_finite); });
  });
}

// Takes the tensors from `first` on that have its rule and storage.
void launch_alike(const Launcher& launcher, const RuleArguments& args, int64_t first,
                  std::vector<bool>& done) {
  const RuleTensor& model = args.tensors[first];
  Batch batch;
  batch.non_finite = args.non_finite;
  for (int64_t i = first; i < args.count && !batch.full(); ++i) {
    const RuleTensor& tensor = args.tensors[i];
    if (tensor.rule != model.rule || tensor.coded() != model.coded()) continue;
    batch.add(tensor, divide_up<int64_t>(tensor.length, kOctetBlockLength));
    done[i] = true;
  }
  with_rule_and_storage(model, [&](auto rule, auto coded) {
    launcher.run(rule_step_kernel<decltype(rule), decltype(coded)::value>, batch, batch.blocks(),
                 0);
  });
}

}  // namespace

void rule_step(const Context& context, const RuleArguments& args) {
  const Launcher launcher(context, "rule_step");
  std::vector<bool> done(args.count);
  for (int64_t i = 0; i < args.count; ++i) {
    if (!done[i]) launch_alike(launcher, args, i, done);
  }
}

}  // namespace cuda_tools::CT_BACKEND
