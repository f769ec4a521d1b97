// The part of CUDA that the kernels use, for a host compiler. For tests only.
//
// Each thread of a block is a fiber. A fiber runs until it reaches a barrier or a warp collective;
// then a randomly chosen one that is not waiting goes on. Shared memory starts out as random bits.
// So a kernel that lacks a barrier reads stale data and computes something else.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>

#define __global__
#define __device__
#define __shared__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)

// The real runtime may be linked into the same module; this keeps the two sets of symbols apart.
inline namespace emulated_cuda {

struct dim3 {
  unsigned x;
  dim3(unsigned x = 1) : x(x) {}
};
struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
struct alignas(8) uint2 {
  uint32_t x, y;
};
struct alignas(8) float2 {
  float x, y;
};
inline uint4 make_uint4(uint32_t x, uint32_t y, uint32_t z, uint32_t w) { return {x, y, z, w}; }
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }
inline uint2 make_uint2(uint32_t x, uint32_t y) { return {x, y}; }
inline float2 make_float2(float x, float y) { return {x, y}; }

extern dim3 threadIdx, blockIdx, gridDim;

enum cudaError_t { cudaSuccess, cudaErrorInvalidValue, cudaErrorIllegalAddress, cudaErrorDeadlock };

namespace emulation {

constexpr int kSharedMemoryLimit = 99 << 10;  // the least of the supported GPUs
constexpr int kMultiprocessors = 3;

cudaError_t launch(const void* kernel, unsigned blocks, unsigned threads, size_t shared_bytes,
                   const std::function<void()>& body);
cudaError_t allow_shared_memory(const void* kernel, int bytes);
void block_barrier();

// Waits for the calling thread's whole warp, and returns the word that each lane brought.
const uint32_t* exchange_in_warp(uint32_t word);

template <class Combine>
int reduce_in_warp(int x, Combine combine) {
  const uint32_t* words = exchange_in_warp(x);
  int result = words[0];
  for (int lane = 1; lane < 32; ++lane) result = combine(result, static_cast<int>(words[lane]));
  return result;
}

}  // namespace emulation

inline void __syncthreads() { emulation::block_barrier(); }
inline void __syncwarp() { emulation::exchange_in_warp(0); }

// Kernels always name the whole warp, so the masks are not read.
template <class T>
T __shfl_sync(unsigned, T x, int lane) {
  uint32_t words[sizeof x / 4];
  memcpy(words, &x, sizeof x);
  for (uint32_t& word : words) word = emulation::exchange_in_warp(word)[lane];
  memcpy(&x, words, sizeof x);
  return x;
}
template <class T>
T __shfl_xor_sync(unsigned mask, T x, int distance) {
  return __shfl_sync(mask, x, threadIdx.x % 32 ^ distance);
}
inline unsigned __ballot_sync(unsigned, bool vote) {
  return emulation::reduce_in_warp(unsigned{vote} << threadIdx.x % 32, std::bit_or<int>());
}
inline int __reduce_add_sync(unsigned, int x) {
  return emulation::reduce_in_warp(x, std::plus<int>());
}
inline int __reduce_min_sync(unsigned, int x) {
  return emulation::reduce_in_warp(x, [](int a, int b) { return a < b ? a : b; });
}
inline int __reduce_max_sync(unsigned, int x) {
  return emulation::reduce_in_warp(x, [](int a, int b) { return a > b ? a : b; });
}

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __ffs(unsigned x) { return __builtin_ffs(x); }
inline uint32_t __funnelshift_r(uint32_t low, uint32_t high, uint32_t shift) {
  return (uint64_t{high} << 32 | low) >> shift % 32;
}
inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t word = 0;
  for (int i = 0; i < 4; ++i) word |= (bytes >> (selector >> 4 * i & 7) * 8 & 0xFF) << 8 * i;
  return word;
}

// Fibers are never pre-empted.
template <class T>
T atomicExch(T* target, T value) {
  const T old = *target;
  *target = value;
  return old;
}
template <class T>
T atomicAdd(T* target, T value) {
  return atomicExch(target, *target + value);
}

using cudaStream_t = void*;
enum cudaDeviceAttr { cudaDevAttrMaxSharedMemoryPerBlockOptin, cudaDevAttrMultiProcessorCount };
enum cudaMemcpyKind { cudaMemcpyDeviceToHost };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

const char* cudaGetErrorString(cudaError_t status);
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline cudaError_t cudaMemsetAsync(void* memory, int byte, size_t bytes, cudaStream_t) {
  memset(memory, byte, bytes);
  return cudaSuccess;
}
inline cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                                   cudaStream_t) {
  memcpy(to, from, bytes);
  return cudaSuccess;
}
inline cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }
inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  *value = which == cudaDevAttrMultiProcessorCount ? emulation::kMultiprocessors
                                                   : emulation::kSharedMemoryLimit;
  return cudaSuccess;
}

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel* kernel, cudaFuncAttribute, int bytes) {
  return emulation::allow_shared_memory(reinterpret_cast<const void*>(kernel), bytes);
}

template <class Kernel, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, Kernel* kernel,
                               const Arguments&... arguments) {
  static_assert((sizeof(Arguments) + ...) <= 32764, "too large for a kernel's parameters");
  return emulation::launch(reinterpret_cast<const void*>(kernel), config->gridDim.x,
                           config->blockDim.x, config->dynamicSmemBytes,
                           [&] { kernel(arguments...); });
}

}  // namespace emulated_cuda
