// Adam's moments at the entries of one block of MicroAdam's window.
#pragma once

#include "common/backend.h"
#include "cpu/prefetch.h"
#include "cpu/vectors.h"

namespace cuda_tools::CT_BACKEND {

class WindowMoments {
 public:
  static CT_INLINE int64_t scratch_bytes(int64_t entries) {
    return padded(entries) * (sizeof(MomentPair) + sizeof(int32_t));
  }

  CT_INLINE WindowMoments(const MicroAdamTensor& tensor, const Block& block, char* scratch)
      : tensor_(tensor),
        block_(block),
        k_(tensor.window.kept_in(block)),
        moments_(reinterpret_cast<MomentPair*>(scratch) + kLanes),
        positions_(reinterpret_cast<int32_t*>(scratch + padded(entries()) * sizeof(MomentPair))) {}

  CT_INLINE int entries() const { return tensor_.filled_rows * k_; }
  CT_INLINE const int32_t* positions() const { return positions_; }

  // Gives the last entry at each position the whole moments there, so that what is written for the
  // entries in order ends up right. `latest` is a tile of zeros, and is spoilt at the entries.
  CT_INLINE void sum(float* latest, Prefetcher& shared_prefetch) const {
    Prefetcher prefetch = shared_prefetch;
    MomentPair* const moments = moments_;
    list_entries();
    moments[-1] = MomentPair{};
    // The tile holds 1 + the latest entry seen at each position.
    for_entries(prefetch, [&](int64_t entry, int64_t position) {
      moments[entry] += moments[int64_t{bit_cast<int32_t>(latest[position])} - 1];
      latest[position] = bit_cast<float>(static_cast<int32_t>(entry + 1));
    });
    shared_prefetch = prefetch;
  }

  // After `sum`: writes value(the first entry, updates) of each vector of entries to its positions
  // in `target`. Roots are taken only here.
  template <class T, class Value>
  CT_INLINE void write(T* target, Prefetcher& shared_prefetch, Value value) const {
    Prefetcher prefetch = shared_prefetch;
    const MicroAdamRule rule = tensor_.rule;
    const float* const terms = reinterpret_cast<const float*>(moments_);
    T* const values = reinterpret_cast<T*>(moments_);
    for (int64_t entry = 0, end = entries(); entry < end; entry += kLanes) {
      const Floats a = load(terms + 2 * entry), b = load(terms + 2 * entry + kLanes);
      store(values + entry,
            value(entry, update_from_moments(even_lanes(a, b), odd_lanes(a, b), rule)));
      prefetch.tick();
    }
    for_entries(prefetch, [&](int64_t entry, int64_t position) {
      store_raw(target + position, load_raw<T>(values + entry));
    });
    shared_prefetch = prefetch;
  }

 private:
  typedef float MomentPair __attribute__((vector_size(8)));

  static CT_INLINE int64_t padded(int64_t entries) {
    return round_up<int64_t>(entries, kLanes) + 2 * kLanes;
  }

  // Lists each entry's position and its terms of the two moments, newest row first.
  CT_INLINE void list_entries() const {
    const SparseRows& window = tensor_.window;
    const uint16_t* const offsets = window.offsets + window.start(block_);
    const BFloat16* const values = static_cast<BFloat16*>(window.values) + window.start(block_);
    const int k = k_, entries = this->entries();
    const Ints last = Ints{} + (block_.length - 1);
    int32_t* const positions = positions_;
    float* const terms = reinterpret_cast<float*>(moments_);
    const int64_t next_block = 2 * int64_t{window.rows} * k;  // bytes to what is prefetched
    MomentWeights weights = tensor_.rule.newest;
    for (int to = 0, row = tensor_.newest_row; to < entries; to += k) {
      // Whole vectors may run into the next row, whose own turn overwrites the surplus.
      const int from = row * k, length = lesser(round_up(k, kLanes), entries - from);
      for_vectors(0, length, [&](int j, auto count) {
        prefetch_line(reinterpret_cast<uintptr_t>(offsets + from + j) + next_block);
        prefetch_line(reinterpret_cast<uintptr_t>(values + from + j) + next_block);
        const Ints position = Ints(widen_shorts(load_raw<Shorts>(offsets + from + j, count)));
        const Floats value = load(values + from + j, count);
        const Floats first = value * weights.first, second = value * weights.second * value;
        store_raw(positions + to + j, lesser(position, last));
        store(terms + 2 * (to + j), interleave<0>(first, second));
        store(terms + 2 * (to + j) + kLanes, interleave<1>(first, second));
      });
      weights.age(tensor_.rule.betas);
      row = tensor_.row_before(row);
    }
    store_raw(positions + entries, Ints{});
  }

  // Calls use(entry, position) for each entry in order.
  template <class Use>
  CT_INLINE void for_entries(Prefetcher& prefetch, Use use) const {
    const int32_t* const positions = positions_;
    for_fetched(
        entries(), [positions](int64_t entry) { return int64_t{positions[entry]}; }, use,
        [&] { prefetch.tick(); });
  }

  const MicroAdamTensor& tensor_;
  const Block block_;
  const int k_;
  MomentPair* const moments_;
  int32_t* const positions_;
};

}  // namespace cuda_tools::CT_BACKEND
