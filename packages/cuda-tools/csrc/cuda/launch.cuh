// Launching a kernel with scratch memory for each block of threads.
#pragma once

#include <stdexcept>
#include <string>

#include "common/backend.h"
#include "cuda/collectives.cuh"

namespace cuda_tools::CT_BACKEND {

// Shared memory admits about this many blocks with a 4096-element tile, so each thread may have 64
// registers.
constexpr int kResidentBlocks = 8;

inline void check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw std::runtime_error(std::string("CUDA error in ") + what + ": " +
                           cudaGetErrorString(status));
}

// Scratch is shared memory where that is large enough, and else a slice of global memory.
struct Scratch {
  char* global;
  int64_t bytes;

  // Knowing that it is shared memory lets the compiler use cheaper addressing.
  template <bool kKnownShared = false>
  CT_DEVICE char* get() const {
    extern __shared__ uint4 shared_memory[];
    if (kKnownShared || !global) return reinterpret_cast<char*>(shared_memory);
    return global + blockIdx.x * bytes;
  }
};

class Launcher {
 public:
  Launcher(const Context& context, const char* name) : context_(context), name_(name) {
    check(cudaSetDevice(context.device), name);
  }

  bool fits_shared_memory(int64_t bytes) const {
    return bytes <= attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  }

  // The kernel must loop over `blocks` work blocks with the grid's stride.
  template <class Arguments>
  void run(void (*kernel)(Arguments, Scratch), const Arguments& args, int64_t blocks,
           int64_t scratch_bytes) const {
    Scratch scratch{nullptr, scratch_bytes};
    cudaLaunchConfig_t config{};
    if (fits_shared_memory(scratch_bytes)) {
      config.dynamicSmemBytes = scratch_bytes;
      if (scratch_bytes > kDefaultSharedLimit) {
        const int limit = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
        check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, limit),
              name_);
      }
    } else {
      blocks = lesser<int64_t>(blocks, attribute(cudaDevAttrMultiProcessorCount));
      scratch.global = context_.allocate(blocks * scratch_bytes);
    }
    config.gridDim = dim3(static_cast<unsigned>(lesser<int64_t>(blocks, INT32_MAX)));
    config.blockDim = dim3(kThreads);
    config.stream = stream();
    check(cudaLaunchKernelEx(&config, kernel, args, scratch), name_);
  }

  void fill(void* memory, int byte, int64_t bytes) const {
    check(cudaMemsetAsync(memory, byte, bytes, stream()), name_);
  }

  template <class T>
  T wait_for(const T* result) const {
    T value;
    check(cudaMemcpyAsync(&value, result, sizeof value, cudaMemcpyDeviceToHost, stream()), name_);
    check(cudaStreamSynchronize(stream()), name_);
    return value;
  }

 private:
  static constexpr int kDefaultSharedLimit = 48 << 10;

  cudaStream_t stream() const { return static_cast<cudaStream_t>(context_.stream); }

  int attribute(cudaDeviceAttr which) const {
    int value;
    check(cudaDeviceGetAttribute(&value, which, context_.device), name_);
    return value;
  }

  const Context& context_;
  const char* name_;
};

template <class Body>
CT_DEVICE void for_blocks(const Tiling& tiling, Body&& body) {
  for (int64_t index = blockIdx.x; index < tiling.count; index += gridDim.x) {
    body(tiling.block(index));
    __syncthreads();  // the next block reuses the scratch memory
  }
}

}  // namespace cuda_tools::CT_BACKEND
