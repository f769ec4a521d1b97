// Like CUB's, this has one barrier inside and none at the end, so reusing the storage needs one.
#pragma once

#include <cuda_runtime.h>

namespace cub {

enum BlockScanAlgorithm { BLOCK_SCAN_WARP_SCANS };

template <class T, int kThreads, BlockScanAlgorithm = BLOCK_SCAN_WARP_SCANS>
struct BlockScan {
  struct TempStorage {
    T inputs[kThreads];
  };
  TempStorage& storage;

  explicit BlockScan(TempStorage& storage) : storage(storage) {}

  void ExclusiveSum(T input, T& output, T& total) {
    storage.inputs[threadIdx.x] = input;
    __syncthreads();
    total = 0;
    for (unsigned thread = 0; thread < kThreads; ++thread) {
      if (thread == threadIdx.x) output = total;
      total += storage.inputs[thread];
    }
  }
};

}  // namespace cub
