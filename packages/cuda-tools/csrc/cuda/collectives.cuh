// Scans and reductions across a warp or a block of threads. CUB is included nowhere else.
#pragma once

#include <cuda_runtime.h>

#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>

#include "common/lanes.h"

#define CT_DEVICE __device__ __forceinline__

namespace cuda_tools::CT_BACKEND {

constexpr int kThreads = 128;
constexpr int kWarpSize = 32;
constexpr unsigned kWholeWarp = 0xFFFFFFFFu;

CT_DEVICE int thread_index() { return static_cast<int>(threadIdx.x); }

// A barrier must separate two uses of the same storage.
class Collectives {
 public:
  // Returns the sum over lower threads, and gives all threads the total.
  CT_DEVICE int exclusive_sum(int x, int& total) {
    Scan(scan_).ExclusiveSum(x, x, total);
    return x;
  }

  // Adds in a fixed order. Only thread 0 gets the result.
  CT_DEVICE float sum(float x) { return Reduce(reduce_).Sum(x); }

 private:
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  using Reduce = cub::BlockReduce<float, kThreads>;
  Scan::TempStorage scan_;
  Reduce::TempStorage reduce_;
};

}  // namespace cuda_tools::CT_BACKEND
