#include "bindings/call.h"

#include <nanobind/stl/string_view.h>

namespace cuda_tools {

// clang-format off
namespace avx512 { extern const Backend backend; }
namespace avx2 { extern const Backend backend; }
namespace baseline { extern const Backend backend; }
namespace emulated { extern const Backend backend; }
namespace gpu { extern const Backend backend; }
// clang-format on

namespace {

using NamedBackends = std::vector<std::pair<std::string, const Backend*>>;

NamedBackends detect_cpu_backends() {
  NamedBackends found;
#ifdef CT_WITH_X86_LEVELS
  // Every processor with AVX2 and FMA also has F16C.
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                        __builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2");
  if (has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    found.emplace_back("avx512", &avx512::backend);
  }
  if (has_avx2) found.emplace_back("avx2", &avx2::backend);
#endif
  found.emplace_back("baseline", &baseline::backend);
#ifdef CT_WITH_EMULATION
  found.emplace_back("emulated", &emulated::backend);
#endif
  return found;
}

const NamedBackends& named_cpu_backends() {
  static const NamedBackends backends = detect_cpu_backends();
  return backends;
}

const Backend* backend_for(Device device, std::string_view cpu_backend) {
#ifdef CT_CUDA_VERSION
  if (device.is_cuda()) return &gpu::backend;
#endif
  require(device.is_cpu(), "this build of cuda-tools has no kernels for ", device);
  for (const auto& [name, backend] : named_cpu_backends()) {
    if (name == cpu_backend) return backend;
  }
  throw nb::value_error(concatenate("no CPU back end is named ", cpu_backend).c_str());
}

}  // namespace

std::vector<std::string> cpu_backends() {
  std::vector<std::string> names;
  for (const auto& named : named_cpu_backends()) names.push_back(named.first);
  return names;
}

Call::Call(nb::tuple options, Device device)
    : device_(device),
      backend_(backend_for(device, nb::cast<std::string_view>(options[0]))),
      context_{greater(nb::cast<int>(options[1]), 1), device.index,
               device.is_cuda() ? current_stream(device) : nullptr, this, allocate},
      allocator_(options[2]) {}

Tensor Call::tensor(nb::handle object, const char* name) const {
  const Tensor tensor(object, name);
  require(tensor.device() == device_, name, " is on ", tensor.device(),
          ", but the other tensors are on ", device_);
  return tensor;
}

void* Call::allocate(void* owner, int64_t bytes) {
  const nb::gil_scoped_acquire locked;
  Call& call = *static_cast<Call*>(owner);
  if (call.device_.is_cpu() && bytes <= kSmallScratch) {
    return call.small_scratch_.emplace_back(new Line[divide_up<int64_t>(bytes, sizeof(Line))])
        .get();
  }
  const nb::object memory = call.allocator_(bytes);
  call.scratch_.append(memory);
  return call.tensor(memory, "scratch").array<uint8_t>(bytes);
}

}  // namespace cuda_tools
