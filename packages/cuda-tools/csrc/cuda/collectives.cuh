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
constexpr int kWarps = kThreads / kWarpSize;
constexpr unsigned kWholeWarp = 0xFFFFFFFFu;

CT_DEVICE int thread_index() { return static_cast<int>(threadIdx.x % kThreads); }
CT_DEVICE int lane_index() { return static_cast<int>(threadIdx.x % kWarpSize); }
CT_DEVICE int warp_index() { return thread_index() / kWarpSize; }
CT_DEVICE uint32_t lower_lanes() { return (1u << lane_index()) - 1; }

// Sums several numbers in little more than the shuffles of one: at first, each exchange halves what
// a lane holds. A lane gets the sum of number lane * kCount / 32.
template <int kCount>
CT_DEVICE double warp_sums(double (&x)[kCount]) {
#pragma unroll
  for (int step = 1; step <= 5; ++step) {
    const int distance = kWarpSize >> step, half = kCount >> step;
    const bool upper = lane_index() & distance;
    if (half == 0) x[0] += __shfl_xor_sync(kWholeWarp, x[0], distance);
#pragma unroll
    for (int i = 0; i < half; ++i) {
      const double kept = upper ? x[i + half] : x[i], given = upper ? x[i] : x[i + half];
      x[i] = kept + __shfl_xor_sync(kWholeWarp, given, distance);
    }
  }
  return x[0];
}

// Adds in a fixed order. All lanes get the result.
CT_DEVICE double warp_sum(double x) {
  double one[] = {x};
  return warp_sums(one);
}

// Likewise for a block, with room for a number from each warp.
CT_DEVICE double block_sum(double x, double* by_warp) {
  x = warp_sum(x);
  if (lane_index() == 0) by_warp[warp_index()] = x;
  __syncthreads();
  return (by_warp[0] + by_warp[1]) + (by_warp[2] + by_warp[3]);
}

// Bit i of lane j becomes bit j of lane i.
CT_DEVICE uint32_t transposed(uint32_t word) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance; distance /= 2) {
    const uint32_t low = 0xFFFFFFFFu / ((1u << distance) + 1);
    const uint32_t other = __shfl_xor_sync(kWholeWarp, word, distance);
    const bool upper = lane_index() & distance;
    const uint32_t kept = upper ? ~low : low;
    word = (word & kept) | ((upper ? other >> distance : other << distance) & ~kept);
  }
  return word;
}

CT_DEVICE int sum_of_lower_lanes(int x) {
  int sum = x;
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int lower = __shfl_sync(kWholeWarp, sum, (lane_index() - distance) & (kWarpSize - 1));
    if (lane_index() >= distance) sum += lower;
  }
  return sum - x;
}

// The warp that does a block's serial work. It varies, to spread that over the four schedulers.
CT_DEVICE bool in_lead_warp() { return threadIdx.x / kWarpSize == blockIdx.x * 0x9E3779B1u >> 30; }

// Calls body(i) for i = first, first + kStride, ... below `end`, kUnroll at a time. Unlike the
// plain loop, this one leaves no control flow when `end` is a constant that one turn covers.
template <int kStride, int kUnroll, class Body>
CT_DEVICE void for_strided(int first, int end, Body&& body) {
#pragma unroll 1
  for (int start = 0; start < end; start += kStride * kUnroll) {
#pragma unroll
    for (int turn = 0; turn < kUnroll; ++turn) {
      const int i = start + turn * kStride + first;
      if (i < end) body(i);
    }
  }
}

template <int kUnroll = 1, class Body>
CT_DEVICE void for_threads(int count, Body&& body) {
  for_strided<kThreads, kUnroll>(thread_index(), count, body);
}

// Adds term(i) for i = first, first + kStride, ... below `end`, with many loads in flight.
template <int kStride, class Term>
CT_DEVICE double strided_sum(int first, int end, Term&& term) {
  constexpr int kInFlight = 16;
  double sum = 0;
#pragma unroll 1
  for (; first < end; first += kInFlight * kStride) {
    double terms[kInFlight];
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) terms[j] = term(lesser(first + j * kStride, end - 1));
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) sum += first + j * kStride < end ? terms[j] : 0;
  }
  return sum;
}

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
