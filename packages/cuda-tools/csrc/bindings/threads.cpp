#include "bindings/tensor.h"

namespace cuda_tools {

void bind_threads(nb::module_& module) {
  // `task` must not raise.
  module.def("run_on_threads", [](nb::callable task, int threads) {
    const nb::gil_scoped_release unlocked;
#pragma omp parallel num_threads(threads)
    {
      const nb::gil_scoped_acquire locked;
      try {
        task();
      } catch (nb::python_error& error) {
        error.discard_as_unraisable(task);
      }
    }
  });
}

}  // namespace cuda_tools
