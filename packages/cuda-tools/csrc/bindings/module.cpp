#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/call.h"

namespace cuda_tools {
void bind_codec4(nb::module_& module);
void bind_codec8(nb::module_& module);
void bind_rule_step(nb::module_& module);
void bind_micro_adam(nb::module_& module);
void bind_sparse_rows(nb::module_& module);
void bind_window(nb::module_& module);
void bind_packed(nb::module_& module);
void bind_symmetric(nb::module_& module);
void bind_threads(nb::module_& module);
void bind_messages(nb::module_& module);
void bind_finite(nb::module_& module);
}  // namespace cuda_tools

NB_MODULE(_core, module) {
  using namespace cuda_tools;
  module.attr("COMPILER") = CT_COMPILER;
#ifdef CT_CUDA_VERSION
  module.attr("CUDA_VERSION") = CT_CUDA_VERSION;
  module.attr("CUDA_ARCHITECTURES") = CT_CUDA_ARCHITECTURES;
#else
  module.attr("CUDA_VERSION") = "";
  module.attr("CUDA_ARCHITECTURES") = "";
#endif
  module.def("cpu_backends", cpu_backends);
  bind_codec4(module);
  bind_codec8(module);
  bind_rule_step(module);
  bind_micro_adam(module);
  bind_sparse_rows(module);
  bind_window(module);
  bind_messages(module);
  bind_symmetric(module);
  bind_threads(module);
  bind_packed(module);
  bind_finite(module);
}
