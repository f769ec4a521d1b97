// Exact top-k of a whole tensor. A sample gives a bound a little below the threshold, so that the
// pass that adds the residual can also collect the few candidates.
#pragma once

#include <algorithm>
#include <vector>

#include "cpu/prefetch.h"
#include "cpu/selection.h"

namespace cuda_tools::CT_BACKEND {

class TopK {
 public:
  // A tile's corrected values, with a bit for each that exceeds the bound.
  struct Marked {
    float values[kMessageTile];
    uint32_t words[kMessageTile / 32 + 2];
    int32_t list[kMessageTile + 4];
  };

  explicit TopK(const EncodeItem& item) : item_(item) {
    if (item.codec != Codec::top_k) return;
    // Samples are drawn at random, so the data cannot make five standard deviations likely.
    const double density = double(item.size) / item.length;
    // This many hits balance the sample's cost against that of the surplus candidates.
    const double hits = greater(2.0, pow(item.size * density, 2.0 / 3));
    samples_ = lesser<int64_t>(hits / density, item.length / 8);
    rank_ = samples_ * density + 5 * sqrt(samples_ * density) + 3;
    capacity_ =
        rank_ < samples_ ? lesser(item.length, 3 * rank_ * (item.length / samples_)) : item.length;
  }

  int64_t words() const { return capacity_ ? 2 * capacity_ + 2 * item_.tiles() : 0; }

  // Takes `words()` of memory, and must precede the pass.
  void sample(int32_t* memory) {
    keys_ = reinterpret_cast<float*>(memory), positions_ = memory + capacity_;
    runs_ = positions_ + capacity_;
    if (rank_ >= samples_) return;
    std::vector<float> sample(samples_);
    const float owed = item_.owed();
    for (int64_t j = 0; j < samples_; ++j) {
      const int64_t i = (mix64(j) >> 32) * item_.length >> 32;
      sample[j] = item_.residual ? item_.corrected(item_.source[i], item_.old_residual[i], owed)
                                 : item_.source[i];
    }
    bound_ = kth_largest(sample.data(), samples_, rank_, 0);
  }

  int32_t bound() const { return bound_; }

  CT_INLINE void collect(const Block& tile, Marked& marked) {
    marked.words[divide_up(tile.length, 32)] = 0;
    NoPrefetch none;
    const int count = list_bits(marked.words, divide_up(tile.length, 64), marked.list, none);
    const int64_t start = __atomic_fetch_add(&found_, count, __ATOMIC_RELAXED);
    if (start + count > capacity_) return;
    runs_[2 * tile.index] = start, runs_[2 * tile.index + 1] = count;
    for (int j = 0; j < count; ++j) {
      keys_[start + j] = marked.values[marked.list[j]];
      positions_[start + j] = tile.begin + marked.list[j];
    }
  }

  CT_FLATTEN void send() const {
    const int k = item_.size;
    if (found_ < k || found_ > capacity_) return send_by_scanning();
    const int32_t cut = kth_largest(keys_, found_, k, bound_ + 1);
    int64_t ties = k - count_above(keys_, found_, cut), sent = 0;
    uint32_t* const chosen = item_.payload + k;
    for (int64_t tile = 0; tile < item_.tiles(); ++tile) {
      for (int64_t j = runs_[2 * tile], end = j + runs_[2 * tile + 1]; j < end && sent < k; ++j) {
        const int32_t key = magnitude(keys_[j]);
        chosen[sent] = positions_[j];
        sent += key > cut;
        if (key == cut && ties-- > 0) ++sent;
      }
    }
    for (int64_t j = 0; j < k; ++j) {
      prefetch_line(
          reinterpret_cast<uintptr_t>(item_.values() + chosen[lesser<int64_t>(j + 32, k - 1)]));
      item_.send_entry(j, chosen[j]);
    }
  }

 private:
  static CT_INLINE int count_above(const float* values, int length, int32_t key) {
    Ints above{};
    for_vectors(0, length, [&](int i, auto count) {
      above -= magnitude(load(values + i, count)) > greater(key, 0);
    });
    return key < 0 ? length : reduce(above, kAdd);
  }

  static CT_INLINE int32_t kth_largest(const float* values, int length, int k, int32_t low) {
    const auto count_at_least = [&](int32_t key) { return count_above(values, length, key - 1); };
    return find_threshold(count_at_least, low, INT32_MAX, k, 0, 0);
  }

  // Usually the bound is the threshold, and many values tie with it. Rarely, the sample misled.
  CT_INLINE void send_by_scanning() const {
    const float* const values = item_.values();
    const int length = item_.length, k = item_.size;
    const bool tied = found_ < k && count_above(values, length, bound_ - 1) >= k;
    const int32_t cut = tied ? bound_ : kth_largest(values, length, k, 0);
    int64_t ties = k - (tied ? found_ : count_above(values, length, cut)), sent = 0;
    for_vectors(0, length, [&](int i, auto count) {
      const Ints keys = magnitude(load(values + i, count));
      uint32_t mask = greater_mask(keys, Ints{} + (cut - (ties > 0))) & positions_below(count, 0);
      for (; mask; mask &= mask - 1) {
        const int position = i + lowest_bit(mask);
        if (magnitude(values[position]) > cut || ties-- > 0) item_.send_entry(sent++, position);
      }
    });
  }

  const EncodeItem item_;
  int64_t samples_ = 0, rank_ = 0, capacity_ = 0, found_ = 0;
  int32_t bound_ = -1;  // candidates exceed it
  float* keys_ = nullptr;
  int32_t *positions_ = nullptr, *runs_ = nullptr;
};

}  // namespace cuda_tools::CT_BACKEND
