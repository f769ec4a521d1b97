// One native call: its device, back end, stream and scratch memory.
#pragma once

#include "bindings/tensor.h"

namespace cuda_tools {

// The back ends for CPU tensors that this build has and this processor runs, best first.
std::vector<std::string> cpu_backends();

class Call {
 public:
  // `options` is (the back end for CPU tensors, a thread count, a function that allocates bytes).
  Call(nb::tuple options, Device device);
  Call(const Call&) = delete;

  // Raises unless the tensor is on the call's device.
  Tensor tensor(nb::handle object, const char* name) const;

  const Context& context() const { return context_; }

  // Runs body(backend, context) without the interpreter lock.
  template <class Body>
  void run(Body&& body) const {
    const nb::gil_scoped_release unlocked;
    body(*backend_, context_);
  }

  // For one of CT_CPU_OPERATIONS.
  template <class Kernel, class Arguments>
  void run_on_cpu(Kernel Backend::* kernel, const Arguments& args) const {
    require(backend_->*kernel, "only the CPU levels have this kernel");
    run([&](const Backend& backend, const Context& context) { (backend.*kernel)(context, args); });
  }

 private:
  // Asking PyTorch for less would take as long as the work that needs it.
  static constexpr int64_t kSmallScratch = 1 << 15;

  struct alignas(64) Line {
    char bytes[64];
  };

  static void* allocate(void* call, int64_t bytes);

  Device device_;
  const Backend* backend_;
  Context context_;
  nb::object allocator_;
  nb::list scratch_;
  std::vector<std::unique_ptr<Line[]>> small_scratch_;
};

}  // namespace cuda_tools
