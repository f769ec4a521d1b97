#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/formats.h"
#include "bindings/item.h"

namespace cuda_tools {
namespace {

// Reads a RuleSettings, and describes the tensors that it applies to.
class Group {
 public:
  explicit Group(nb::handle settings)
      : rule_(settings.attr("rule")), seed_(field<uint64_t>(settings, "seed")) {
    const auto number = [&](const char* name) { return field<float>(settings, name); };
    const auto flag = [&](const char* name) { return field<bool>(settings, name); };
    template_.step = {
        number("lr"),      number("decay"), number("penalty"), 0, flag("stochastic_rounding"),
        flag("overwrite"), !flag("clamp")};
    for (nb::handle name : rule_.attr("states")) {
      values_.emplace_back(nb::str(name));
      scales_.emplace_back(nb::str("{}_scales").format(name));
    }
    find_rule(nb::cast<std::string>(rule_.attr("kernel")));
  }

  RuleTensor describe(const Call& call, const Item& item) {
    if (item.step != coefficients_step_) read_coefficients(item.step);
    RuleTensor tensor = template_;
    tensor.length = item.target.length();
    tensor.target = item.target.view(Access::write);
    tensor.gradient = item.gradient.view(Access::read);
    tensor.step.key = random_key(seed_, item.stream, item.step);
    tensor.step.stochastic &= tensor.target.dtype == DType::bfloat16;
    bool coded = false;
    for (size_t i = 0; i < values_.size(); ++i) {
      const Tensor values = values_[i].in(call, item);
      if (i == 0) coded = values.holds<int8_t>() || values.holds<uint8_t>();
      tensor.states[i] = coded ? coded8_view(values, scales_[i].in(call, item),
                                             !(non_negative_ >> i & 1), tensor.length)
                               : StateView{values.array<float>(tensor.length), nullptr};
    }
    return tensor;
  }

 private:
  void find_rule(const std::string& kernel) {
    for (int index = 0;; ++index) {
      const char* found = nullptr;
      size_t states = 0;
      with_rule(index, [&](const char* name, auto rule) {
        found = name, states = rule.kStates, non_negative_ = rule.kNonNegative;
        coefficient_count_ = sizeof rule / sizeof(float);
      });
      require(found, "no kernel has a rule named ", kernel);
      if (kernel != found) continue;
      require(states == values_.size(), "the rule ", kernel, " must have ", states, " states");
      template_.rule = index;
      return;
    }
  }

  void read_coefficients(int64_t step) {
    const auto values = nb::cast<std::vector<double>>(rule_.attr("coefficients")(step));
    require(values.size() == coefficient_count_, "the rule must have ", coefficient_count_,
            " coefficients");
    std::copy(values.begin(), values.end(), template_.coefficients);
    coefficients_step_ = step;
  }

  nb::object rule_;
  uint64_t seed_;
  std::vector<Key> values_, scales_;
  RuleTensor template_{};
  int non_negative_ = 0;
  size_t coefficient_count_ = 0;
  int64_t coefficients_step_ = 0;
};

// `groups` holds (settings, items). Nothing is written until every argument has been checked.
void rule_step(nb::tuple options, nb::list groups, nb::handle non_finite) {
  const Tensor counter(non_finite, "non_finite");
  const Call call(options, counter.device());
  const nb::str step_key("step");
  std::vector<RuleTensor> tensors;
  for (nb::handle pair : groups) {
    Group group(pair[0]);
    const nb::object items = pair[1];
    if (tensors.empty()) tensors.reserve(nb::len(items));
    for (nb::handle item : items) {
      const RuleTensor tensor = group.describe(call, Item(call, item, step_key));
      if (tensor.length > 0) tensors.push_back(tensor);
    }
  }
  const RuleArguments args{tensors.data(), static_cast<int64_t>(tensors.size()),
                           counter.array<int64_t>(1)};
  if (tensors.empty()) return;
  call.run(
      [&](const Backend& backend, const Context& context) { backend.rule_step(context, args); });
}

}  // namespace

void bind_rule_step(nb::module_& module) { module.def("rule_step", rule_step); }

}  // namespace cuda_tools
