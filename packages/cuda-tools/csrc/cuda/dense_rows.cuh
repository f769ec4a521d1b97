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

// Calls use(first, count, value) for groups of the first `filled` rows, where value(r, j) is the
// float64 in column `dense_column(j)` of row first + r, or zero past the block's end.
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
      use(row, Width<kInFlight>{},
          [&](int r, int j) -> double { return packs[r * kPacks + j / kWidth][j % kWidth]; });
    }
  }
  // The last block is one of these, and all others would wait for it if it took a row at a time.
  const auto use_singly = [&](auto count) {
    constexpr int kRows = decltype(count)::value;
#pragma unroll 1
    for (; row + kRows <= filled; row += kRows) {
      T held[kRows][kColumns];
#pragma unroll
      for (int i = 0; i < kRows * kColumns; ++i) {
        const int r = i / kColumns, column = dense_column<T>(i % kColumns);
        held[r][i % kColumns] =
            column < block.length ? values[(row + r) * block.length + column] : T{};
      }
      use(row, count, [&](int r, int j) -> double { return widen(held[r][j]); });
    }
  };
  use_singly(Width<4>{});
  use_singly(Width<1>{});
}

}  // namespace cuda_tools::CT_BACKEND
