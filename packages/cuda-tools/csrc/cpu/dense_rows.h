// Reading a block's dense rows as fast as memory allows.
#pragma once

#include "cpu/doubles.h"
#include "cpu/prefetch.h"

namespace cuda_tools::CT_BACKEND {

// AVX-512 processors read fastest four rows at a time, with later ones prefetched. On older ones,
// the hardware prefetcher does better alone, with more streams.
constexpr bool kPrefetchesRows = kLanes == 16;

// kCount rows of a block that are read side by side.
template <class T, int kCount>
struct RowGroup {
  static constexpr int count = kCount;
  const T* values;
  int first, apart;
  int64_t stride, ahead;  // in elements

  CT_INLINE int row(int r) const { return first + r * apart; }

  template <class D>
  CT_INLINE D at(int r, int i) const {
    return load_as<D>(values + r * stride + i);
  }

  // For a loop that has reached column i. `others` is what the first group prefetches in turn.
  CT_INLINE void prefetch(int i, Stream& others) const {
    if (!kPrefetchesRows && first == 0 && i % 16 == 0) others.tick();
    for (int r = 0; r < kCount && kPrefetchesRows && i * sizeof(T) % 64 == 0; ++r) {
      prefetch_line(reinterpret_cast<uintptr_t>(values + r * stride + i) + ahead * sizeof(T));
    }
  }
};

// Calls body(group) until the first `filled` rows are read, in one order on every level. They are
// cut into eight runs, so that each stream goes on where its last row ended.
template <class T, class Body>
CT_INLINE void for_dense_rows(const SparseRows& rows, const Block& block, int filled, Body&& body) {
  constexpr int kRuns = 8, kCount = kPrefetchesRows ? 4 : kRuns;
  const T* const values = static_cast<const T*>(rows.values) + rows.start(block);
  const int64_t length = block.length;
  const int run = filled / kRuns;
  for (int turn = 0; turn < run; ++turn) {
    const int64_t ahead = (turn + 1 < run ? 1 : rows.rows - turn) * length;
    for (int first = turn; first < kRuns * run; first += kCount * run) {
      body(RowGroup<T, kCount>{values + first * length, first, run, run * length, ahead});
    }
  }
  for (int row = kRuns * run; row < filled; ++row) {
    body(RowGroup<T, 1>{values + row * length, row, 0, 0, length});
  }
}

}  // namespace cuda_tools::CT_BACKEND
