// Exact top-k of one tile. common/selection.h describes the method.
#pragma once

#include "common/selection.h"
#include "cpu/blocks.h"

namespace cuda_tools::CT_BACKEND {

// Lists the set bits of some 64-bit words, and returns their number. It may write three more.
template <class Prefetch>
CT_INLINE int list_bits(const void* masks, int words, int32_t* list, Prefetch& prefetch) {
  int32_t* next = list;
  const auto fetch = [masks](int64_t word) {
    return load_raw<uint64_t>(static_cast<const char*>(masks) + 8 * word);
  };
  for_fetched(words, fetch, [&](int word, uint64_t mask) {
    // Few words hold more than three. Writing three regardless saves a mispredicted branch.
    int32_t* slot = next;
    next += __builtin_popcountll(mask);
    for (int turn = 0; turn < 3; ++turn, mask &= mask - 1) *slot++ = 64 * word + lowest_bit(mask);
    for (; mask; mask &= mask - 1) *slot++ = 64 * word + lowest_bit(mask);
    if (word % 2) prefetch.tick();
  });
  return static_cast<int>(next - list);
}

// The greatest magnitudes of disjoint groups of a tile's elements, taken while the tile is filled.
class GroupMaxima {
 public:
  CT_INLINE GroupMaxima(int32_t* maxima, int groups)
      : maxima_(maxima), end_(maxima + groups), next_(maxima) {
    for (int group = 0; group < groups; group += kLanes) store_raw(maxima + group, Ints{});
  }

  // Takes the vector at position i. Lanes past the tile's end must be zero.
  CT_INLINE void observe(int64_t i, Floats x) {
    held_ = greater(held_, magnitude(x));
    if ((i & 3 * kLanes) == 3 * kLanes) flush();
  }

  // Must follow the last vector.
  CT_INLINE void flush() {
    store_raw(next_, greater(load_raw<Ints>(next_), held_));
    held_ = Ints{};
    next_ = next_ + kLanes == end_ ? maxima_ : next_ + kLanes;
  }

 private:
  int32_t *const maxima_, *const end_, *next_;
  Ints held_{};
};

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
        groups_(lesser(16 * (divide_up(k, 4) | 1), greater(padded_ / 4, round_up(k, 16)))),
        keys_(static_cast<int32_t*>(scratch)),
        positions_(keys_ + padded_ + 16) {}

  CT_INLINE GroupMaxima groups() const { return {keys_, groups_}; }

  // `survey`, for a tile that was filled unobserved.
  template <class Prefetch>
  CT_INLINE void survey_tile(Prefetch& prefetch) {
    GroupMaxima maxima = groups();
    const float* const tile = tile_;
    int64_t first = 0;
    for (; first + 64 <= length_; first += 64, prefetch.tick()) {
#pragma GCC unroll 16
      for (int i = 0; i < 64; i += kLanes) maxima.observe(i, load(tile + first + i));
    }
    for_vectors(first, length_, [&](int i, auto n) { maxima.observe(i, load(tile + i, n)); });
    maxima.flush();
    survey();
  }

  // After `groups()` has observed the tile: returns the greatest magnitude.
  CT_INLINE int32_t survey() {
    for (int i = length_; i < padded_; ++i) tile_[i] = 0.0f;
    Ints least = Ints{} + INT32_MAX, most{};
    for (int group = 0; group < groups_; group += kLanes) {
      const Ints maxima = load_raw<Ints>(keys_ + group);
      least = lesser(least, maxima);
      most = greater(most, maxima);
    }
    least_ = reduce(least, kLesser);
    return most_ = reduce(most, kGreater);
  }

  // After `survey`: returns the k chosen positions, ascending. Ties go to the lower position.
  template <class Prefetch>
  CT_INLINE const int32_t* select(Prefetch& prefetch) {
    const int32_t bound = threshold(groups_, least_, k_ / 8, prefetch);
    const int count = collect(bound, prefetch);
    for (int j = 0; j < count; ++j) keys_[j] = magnitude(tile_[positions_[j]]);
    for (int j = 0; j < 16; j += kLanes) store_raw(keys_ + count + j, Ints{} - 1);
    const int32_t cut = threshold(count, bound, 0, prefetch);
    int ties = k_ - count_above(count, cut);
    int32_t* next = positions_;
    for (int first = 0; first < count; first += 64) {
      uint64_t above = 0, tied = 0;
      for (int j = 0; j < lesser(count - first, 64); j += kLanes) {
        const Ints keys = load_raw<Ints>(keys_ + first + j);
        above |= uint64_t{greater_mask(keys, Ints{} + cut)} << j;
        tied |= uint64_t{greater_mask(keys, Ints{} + (cut - 1))} << j;
      }
      for (tied &= ~above; tied && ties > 0; tied &= tied - 1, --ties) above |= tied & -tied;
      for (; above; above &= above - 1) *next++ = positions_[first + __builtin_ctzll(above)];
    }
    return positions_;
  }

 private:
  CT_INLINE int count_above(int count, int32_t key) const {
    const Ints limit = Ints{} + key;
    if constexpr (kLanes < 16) {  // only AVX-512 gets a mask for free
      Ints above{};
      for (int64_t first = 0; first < count; first += 16) {
        for (int j = 0; j < 16; j += kLanes) above -= load_raw<Ints>(keys_ + first + j) > limit;
      }
      return reduce(above, kAdd);
    } else {
      int above = 0;
      for (int j = 0; j < count; j += kLanes) {
        above += __builtin_popcount(greater_mask(load_raw<Ints>(keys_ + j), limit));
      }
      return above;
    }
  }

  template <class Prefetch>
  CT_INLINE int32_t threshold(int count, int32_t low, int slack, Prefetch& prefetch) const {
    const auto count_at_least = [&](int32_t key) {
      prefetch.tick();
      prefetch.tick();
      return count_above(count, key - 1);
    };
    return find_threshold(count_at_least, low, most_, k_, slack, unused_bits_);
  }

  // Lists the positions that reach `bound`. Of zeros, only the first k positions can be chosen.
  template <class Prefetch>
  CT_INLINE int collect(int32_t bound, Prefetch& prefetch) {
    const Ints below = Ints{} + greater(bound - 1, 0);
    const float* const tile = tile_;
    int32_t* const masks = keys_;
    const int words = padded_ / 64;
    for (int word = 0; word < words; ++word) {
      uint64_t mask = 0;
#pragma GCC unroll 4
      for (int i = 0; i < 64; i += 4 * kLanes) {
        const auto at = [&](int j) { return magnitude(load(tile + 64 * word + i + j * kLanes)); };
        mask |= greater_mask({at(0), at(1), at(2), at(3)}, below) << i;
      }
      if (bound == 0) mask |= positions_below(k_, 64 * word);
      memcpy(masks + 2 * word, &mask, sizeof mask);
      prefetch.tick();
    }
    return list_bits(masks, words, positions_, prefetch);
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
  for_vectors(0, rows.kept_in(block), [&](int j, auto count) {
    const Words picked =
        words_from([&](int lane) { return bits_of(tile[chosen[j + (lane < count ? lane : 0)]]); });
    store_raw(offsets + j, narrow_words(load_raw<Words>(chosen + j)), count);
    store(values + j, round_to<T>(Floats(picked)), count);
  });
}

}  // namespace cuda_tools::CT_BACKEND
