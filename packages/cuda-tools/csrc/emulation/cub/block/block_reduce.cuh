#pragma once

#include <cub/block/block_scan.cuh>

namespace cub {

template <class T, int kThreads>
struct BlockReduce : BlockScan<T, kThreads> {
  using BlockScan<T, kThreads>::BlockScan;

  // CUB defines the result for thread 0 alone.
  T Sum(T input) {
    T before, total;
    this->ExclusiveSum(input, before, total);
    return threadIdx.x == 0 ? total : input;
  }
};

}  // namespace cub
