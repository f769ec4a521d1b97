#include "bindings/call.h"

namespace cuda_tools {
namespace {

bool all_finite(nb::tuple options, nb::tuple tensors) {
  const Call call(options, {nb::device::cpu::value, 0});
  std::vector<WholeTensor> wholes;
  for (nb::handle object : tensors) {
    const Tensor tensor = call.tensor(object, "a tensor");
    if (tensor.length() > 0) wholes.push_back({tensor.view(Access::read), tensor.length()});
  }
  int64_t found = 0;
  const FiniteArguments args{wholes.data(), static_cast<int64_t>(wholes.size()), &found};
  if (!wholes.empty()) call.run_on_cpu(&Backend::find_non_finite, args);
  return found == 0;
}

}  // namespace

void bind_finite(nb::module_& module) { module.def("all_finite", all_finite); }

}  // namespace cuda_tools
