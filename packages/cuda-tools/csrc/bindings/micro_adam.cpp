#include "bindings/formats.h"
#include "bindings/item.h"

namespace cuda_tools {
namespace {

// A MicroAdamSettings.
struct Settings {
  RowFormat window;
  int64_t quant_block_size;
  double lr, beta1, beta2, eps, weight_decay, alpha;
  uint64_t seed;
  bool stochastic;

  explicit Settings(nb::handle settings)
      : window{field<int64_t>(settings, "m"), field<double>(settings, "k_init"),
               field<int64_t>(settings, "topk_block_size")},
        quant_block_size(field<int64_t>(settings, "quant_block_size")),
        lr(field<double>(settings, "lr")),
        beta1(read<double>(settings.attr("betas")[0], "betas[0]")),
        beta2(read<double>(settings.attr("betas")[1], "betas[1]")),
        eps(field<double>(settings, "eps")),
        weight_decay(field<double>(settings, "weight_decay")),
        alpha(field<double>(settings, "alpha")),
        seed(field<uint64_t>(settings, "seed")),
        stochastic(field<bool>(settings, "stochastic_rounding")) {}

  MicroAdamRule rule(int64_t step, uint64_t stream, DType gradient) const {
    const auto correction = [&](double beta) {
      return float((1 - beta) / (1 - std::pow(beta, step)));
    };
    return {{correction(beta1), correction(beta2)},
            {float(beta1), float(beta2)},
            float(lr),
            float(1 - lr * weight_decay),
            float(eps),
            float(alpha),
            {alpha > 0 ? float(1 - alpha) : 1.0f, gradient == DType::bfloat16},
            random_key(seed, stream, step),
            stochastic};
  }
};

struct Keys {
  nb::str step{"step"};
  Key offsets{"window_offsets"}, values{"window_values"};
  Key codes{"error_codes"}, lo{"error_lo"}, hi{"error_hi"};
};

MicroAdamTensor describe(const Call& call, const Settings& settings, const Keys& keys,
                         const Item& item) {
  MicroAdamTensor tensor{};
  tensor.weight = item.target.view(Access::write);
  tensor.gradient = item.gradient.view(Access::read);
  tensor.rule = settings.rule(item.step, item.stream, tensor.gradient.dtype);
  const Tensor values = keys.values.in(call, item);
  tensor.window = settings.window.view(item.target.length(), keys.offsets.in(call, item), values);
  values.array<BFloat16>(values.length());
  tensor.error =
      coded_view(keys.codes.in(call, item), keys.lo.in(call, item), keys.hi.in(call, item),
                 settings.quant_block_size, tensor.window.tiling);
  tensor.newest_row = static_cast<int32_t>((item.step - 1) % tensor.window.rows);
  tensor.filled_rows = static_cast<int32_t>(lesser<int64_t>(item.step, tensor.window.rows));
  return tensor;
}

// `groups` holds (settings, items). Nothing is written until every argument has been checked.
void micro_adam(nb::tuple options, nb::list groups, nb::handle non_finite, nb::handle statistics) {
  const Tensor counter(non_finite, "non_finite");
  const Call call(options, counter.device());
  const Keys keys;
  std::vector<MicroAdamTensor> tensors;
  int64_t blocks = 0;
  for (nb::handle group : groups) {
    const Settings settings(group[0]);
    const nb::object items = group[1];
    for (nb::handle item : items) {
      const MicroAdamTensor tensor = describe(call, settings, keys, Item(call, item, keys.step));
      if (tensor.window.tiling.count > 0) tensors.push_back(tensor);
      blocks += tensor.window.tiling.count;
    }
  }
  float* sums = statistics.is_none()
                    ? nullptr
                    : call.tensor(statistics, "statistics").array<float>(blocks * kStatistics);
  const MicroAdamArguments args{tensors.data(), static_cast<int64_t>(tensors.size()),
                                counter.array<int64_t>(1)};
  if (tensors.empty()) return;
  EncodingPlan plan;
  for (MicroAdamTensor& tensor : tensors) {
    plan.add(tensor.error, tensor.window.tiling);
    tensor.statistics = sums;
    if (sums) sums += tensor.window.tiling.count * kStatistics;
  }
  call.run([&](const Backend& backend, const Context& context) {
    plan.run(context, [&](Pass pass) { backend.micro_adam(context, args, pass); });
  });
}

}  // namespace

void bind_micro_adam(nb::module_& module) {
  module.def("micro_adam", micro_adam, nb::arg("options"), nb::arg("groups"), nb::arg("non_finite"),
             nb::arg("statistics").none());
}

}  // namespace cuda_tools
