// Exact top-k of one tile. common/selection.h describes the method.
#pragma once

#include "common/selection.h"
#include "cpu/blocks.h"

namespace cuda_tools::CT_BACKEND {

class Selector {
 public:
  static CT_INLINE int64_t scratch_bytes(int length) { return 2 * tile_bytes(length); }

  CT_INLINE Selector(float* tile, int length, int k, int unused_bits, void* scratch)
      : tile_(tile),
        length_(length),
        padded_(round_up(length, kTilePadding)),
        k_(k),
        unused_bits_(unused_bits),
        // An odd multiple of 16 spreads a matrix's columns over the groups.
        groups_(lesser(16 * (divide_up(k, 4) | 1), padded_)),
        keys_(static_cast<int32_t*>(scratch)),
        positions_(keys_ + padded_ + 16) {}

  // Finds the group maxima. Returns the greatest magnitude.
  template <class Prefetch>
  CT_INLINE int32_t survey(Prefetch& prefetch) {
    for (int i = length_; i < padded_; ++i) tile_[i] = 0.0f;
    Ints least = Ints{} + INT32_MAX, most{};
    for (int group = 0; group < groups_; group += kLanes) {
      const auto at = [&](int i) { return magnitude(load(tile_ + i)); };
      Ints maxima{};
      int i = group;
      for (; i + 3 * groups_ < padded_; i += 4 * groups_) {
        maxima = greater(maxima, greater(greater(at(i), at(i + groups_)),
                                         greater(at(i + 2 * groups_), at(i + 3 * groups_))));
        if (group % 16 == 0) prefetch.tick();
      }
      for (; i < padded_; i += groups_) maxima = greater(maxima, at(i));
      store_raw(keys_ + group, maxima);
      least = lesser(least, maxima);
      most = greater(most, maxima);
    }
    least_ = reduce(least, kLesser);
    return most_ = reduce(most, kGreater);
  }

  // After `survey`: returns the k chosen positions, ascending. Ties go to the lower position.
  template <class Prefetch>
  CT_INLINE const int32_t* select(Prefetch& prefetch) {
    const int32_t bound = threshold(groups_, least_, k_ / 8);
    const int count = collect(bound, prefetch);
    for (int j = 0; j < count; ++j) keys_[j] = magnitude(tile_[positions_[j]]);
    store_raw(keys_ + count, Ints{} - 1);
    const int32_t cut = threshold(count, bound, 0);
    int ties = k_ - count_above(count, cut);
    for (int j = 0, chosen = 0; j < count; ++j) {
      const bool tied = keys_[j] == cut;
      positions_[chosen] = positions_[j];
      chosen += (keys_[j] > cut) | (tied & (ties > 0));
      ties -= tied;
    }
    return positions_;
  }

 private:
  CT_INLINE int count_above(int count, int32_t key) const {
    const Ints limit = Ints{} + key;
    if constexpr (kLanes == 4) {  // the baseline has no population count
      Ints above{};
      for (int j = 0; j < count; j += kLanes) above -= load_raw<Ints>(keys_ + j) > limit;
      return reduce(above, kAdd);
    } else {
      int above = 0;
      for (int j = 0; j < count; j += kLanes) {
        above += __builtin_popcount(greater_mask(load_raw<Ints>(keys_ + j), limit));
      }
      return above;
    }
  }

  CT_INLINE int32_t threshold(int count, int32_t low, int slack) const {
    return find_threshold([&](int32_t key) { return count_above(count, key - 1); }, low, most_, k_,
                          slack, unused_bits_);
  }

  // Lists the positions that reach `bound`. Of zeros, only the first k positions can be chosen.
  template <class Prefetch>
  CT_INLINE int collect(int32_t bound, Prefetch& prefetch) {
    const Ints below = Ints{} + greater(bound - 1, 0);
    const int forced = bound == 0 ? k_ : 0;
    int32_t* next = positions_;
    for (int first = 0; first < padded_; first += 64) {
      uint64_t mask = first < forced ? positions_below(forced, first) : 0;
      for (int i = 0; i < 64; i += kLanes) {
        mask |= uint64_t{greater_mask(magnitude(load(tile_ + first + i)), below)} << i;
      }
      prefetch.tick();
      // Most words hold two candidates at most. Writing two regardless saves a mispredicted branch.
      for (int turn = 0; turn < 2; ++turn) {
        *next = first + __builtin_ctzll(mask | uint64_t{1} << 63);
        next += mask != 0;
        mask &= mask - 1;
      }
      for (; mask; mask &= mask - 1) *next++ = first + __builtin_ctzll(mask);
    }
    return static_cast<int>(next - positions_);
  }

  float* const tile_;
  const int length_, padded_, k_, unused_bits_, groups_;
  int32_t* const keys_;  // the group maxima, and later the candidates' magnitudes
  int32_t* const positions_;
  int32_t least_ = 0, most_ = 0;
};

// Writes the chosen elements of a tile as one row of a block.
template <class T>
CT_INLINE void write_row(const SparseRows& rows, const Block& block, int row, const float* tile,
                         const int32_t* chosen) {
  uint16_t* const offsets = rows.offsets + rows.start(block, row);
  T* const values = static_cast<T*>(rows.values) + rows.start(block, row);
  for (int j = 0, k = rows.kept_in(block); j < k; ++j) {
    offsets[j] = static_cast<uint16_t>(chosen[j]);
    values[j] = narrow<T>(tile[chosen[j]]);
  }
}

}  // namespace cuda_tools::CT_BACKEND
