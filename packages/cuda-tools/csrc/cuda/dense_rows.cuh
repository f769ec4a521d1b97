// Reading a block of a dense window. Each thread has the same eight columns of every row.
#pragma once

#include "common/window.h"
#include "cuda/tiles.cuh"

namespace cuda_tools::CT_BACKEND {

constexpr int kColumns = kDenseRowBlock / kThreads;

// A warp's packs are consecutive in memory.
template <class T>
CT_DEVICE int dense_column(int j) {
  constexpr int kWidth = 16 / sizeof(T);
  return (j / kWidth * kThreads + thread_index()) * kWidth + j % kWidth;
}

// Calls use(row, value) for the first `filled` rows, where value(j) is the float64 in column
// `dense_column(j)`, or zero past the block's end.
template <class T, class Use>
CT_DEVICE void for_dense_rows(const SparseRows& rows, const Block& block, int filled, Use&& use) {
  constexpr int kWidth = 16 / sizeof(T), kPacks = kColumns / kWidth, kInFlight = 8 / kPacks;
  T* const values = static_cast<T*>(rows.values) + rows.start(block);
  int row = 0;
  if (block.length == kDenseRowBlock && is_aligned(values)) {
    const DenseView view{values, rows.dtype, 0, {}, {}};
#pragma unroll 1
    for (; row + kInFlight <= filled; row += kInFlight) {
      Stored<T, kWidth> packs[kInFlight * kPacks];
#pragma unroll
      for (int p = 0; p < kInFlight * kPacks; ++p) {
        packs[p] =
            Stored<T, kWidth>::load(view, row * kDenseRowBlock + dense_column<T>(p * kWidth));
      }
#pragma unroll
      for (int r = 0; r < kInFlight; ++r) {
        use(row + r, [&](int j) -> double { return packs[r * kPacks + j / kWidth][j % kWidth]; });
      }
    }
  }
#pragma unroll 1
  for (; row < filled; ++row) {
    use(row, [&](int j) -> double {
      const int column = dense_column<T>(j);
      return column < block.length ? widen(values[row * block.length + column]) : 0.0f;
    });
  }
}

}  // namespace cuda_tools::CT_BACKEND
