// Exact top-k of one tile. common/selection.h describes the method.
//
// All threads find the group maxima and list the candidates. The two bisections are short, so the
// lead warp does them alone, with no barrier between their steps.
#pragma once

#include "common/backend.h"
#include "common/selection.h"
#include "cuda/tiles.cuh"

namespace cuda_tools::CT_BACKEND {

class Selector {
 public:
  // Room for the group maxima, and later the candidates. If these overflow it, the whole tile is
  // searched instead.
  static CT_INLINE int capacity(int k) { return round_up(3 * k + 256, kThreads); }

  static CT_INLINE int64_t scratch_bytes(int k) { return sizeof(Shared) + capacity(k) * 6; }

  CT_DEVICE Selector(Tile tile, int length, int k, int unused_bits, char* scratch)
      : tile_(tile),
        length_(length),
        k_(k),
        unused_bits_(unused_bits),
        shared_(*reinterpret_cast<Shared*>(scratch)),
        keys_(reinterpret_cast<float*>(scratch + sizeof(Shared))),
        positions_(reinterpret_cast<uint16_t*>(keys_ + capacity(k))) {}

  // Selection reads whole runs of 32. Call this before the barrier that completes the tile.
  CT_DEVICE void pad() const {
    const int i = length_ + thread_index();
    if (i < round_up(length_, 32)) tile_[i] = 0.0f;
  }

  // Bounds the threshold from below. Returns the greatest magnitude, after a barrier.
  CT_DEVICE int32_t survey() const {
    const int rounds = divide_up(3 * k_, kThreads), groups = rounds * kThreads;
    const int padded = round_up(length_, 4);
    for_threads(groups, [&](int group) {
      int32_t most = 0;
#pragma unroll 8
      for (int start = 0; start < padded; start += 4 * groups) {
        if (start + 4 * group >= padded) break;
        const Pack<4> quad = tile_.load<4>(start + 4 * group);
#pragma unroll
        for (float x : quad.lane) most = greater(most, magnitude(x));
      }
      keys_[group] = bit_cast<float>(most);
    });
    __syncthreads();
    if (in_lead_warp()) {
      int32_t least = INT32_MAX, most = 0;
      const WarpKeys<ListedKeys> maxima({keys_}, groups);
      maxima.for_each([&](int32_t key) {
        least = lesser(least, key);
        most = greater(most, key);
      });
      most = __reduce_max_sync(kWholeWarp, most);
      least = __reduce_min_sync(kWholeWarp, least);
      const int32_t bound = threshold(maxima, least, most, k_ / 4);
      if (lane_index() == 0) shared_.bound = bound, shared_.most = most;
    }
    __syncthreads();
    return shared_.most;
  }

  // After `survey`: threads of the lead warp call emit(rank, position) for the k chosen positions,
  // ranked in ascending order. Ties go to the lower position. No barrier follows.
  template <class Emit>
  CT_DEVICE void select(Emit&& emit) const {
    const int count = collect();
    __syncthreads();
    if (!in_lead_warp()) return;
    if (count + 3 > capacity(k_)) return choose(tile_, length_, emit);
    for_strided<kWarpSize, 1>(lane_index(), round_up(count, 4),
                              [&](int j) { keys_[j] = j < count ? tile_[positions_[j]] : 0.0f; });
    __syncwarp();
    choose(ListedKeys{keys_}, count, [&](int rank, int j) { emit(rank, positions_[j]); });
  }

 private:
  struct alignas(16) Shared {
    Collectives collectives;
    int32_t bound, most;
  };

  struct ListedKeys {
    const float* data;
    CT_DEVICE const float& operator[](int i) const { return data[i]; }
  };

  // One warp's view of `count` keys and the zeros that pad them to a multiple of four. The first
  // 128, which usually are all, stay in registers.
  template <class Keys>
  struct WarpKeys {
    Keys keys;
    int count;
    int32_t held[4];

    CT_DEVICE WarpKeys(Keys keys, int count) : keys(keys), count(count), held{} {
      if (4 * lane_index() < count) read(4 * lane_index(), held);
    }

    CT_DEVICE void read(int i, int32_t (&magnitudes)[4]) const {
      const float4 quad = *reinterpret_cast<const float4*>(&keys[i]);
      magnitudes[0] = magnitude(quad.x), magnitudes[1] = magnitude(quad.y);
      magnitudes[2] = magnitude(quad.z), magnitudes[3] = magnitude(quad.w);
    }

    template <class Visit>
    CT_DEVICE void for_each(Visit&& visit) const {
#pragma unroll
      for (int32_t key : held) visit(key);
      if (count <= 4 * kWarpSize) return;
#pragma unroll 1
      for (int i = 4 * (kWarpSize + lane_index()); i < count; i += 4 * kWarpSize) {
        int32_t more[4];
        read(i, more);
#pragma unroll
        for (int32_t key : more) visit(key);
      }
    }

    // For a limit that is not negative.
    CT_DEVICE int count_above(int32_t limit) const {
      int above = 0;
      for_each([&](int32_t key) { above += static_cast<uint32_t>(limit - key) >> 31; });
      return __reduce_add_sync(kWholeWarp, above);
    }
  };

  template <class Keys>
  CT_DEVICE int32_t threshold(const WarpKeys<Keys>& keys, int32_t low, int32_t high,
                              int slack) const {
    return find_threshold([&](int32_t key) { return keys.count_above(key - 1); }, low, high, k_,
                          slack, unused_bits_);
  }

  // Lists the positions that reach the bound. Of zeros, only the first k positions can be chosen.
  CT_DEVICE int collect() const {
    const float bound = bit_cast<float>(greater(shared_.bound, 1));
    int count = 0;
    for (int start = 0; start < length_; start += 32 * kThreads) {
      if (start) __syncthreads();
      const int first = start + 32 * thread_index();
      uint32_t mask = 0;
      if (first < length_) {
        const Pack<32> run = tile_.load<32>(first);
#pragma unroll
        for (int j = 0; j < 32; ++j) {
          if (!(fabsf(run.lane[j]) < bound)) mask |= 1u << j;  // NaN counts
        }
        if (shared_.bound == 0) mask |= positions_below(k_, first);
        if (length_ % 32) mask &= positions_below(length_, first);
      }
      int total;
      int next = count + shared_.collectives.exclusive_sum(__popc(mask), total);
      count += total;
      if (count > capacity(k_)) break;
#pragma unroll 1
      for (; mask; mask &= mask - 1) positions_[next++] = first + __ffs(mask) - 1;
    }
    return count;
  }

  template <class Keys, class Emit>
  CT_DEVICE void choose(Keys keys, int count, Emit&& emit) const {
    const WarpKeys<Keys> candidates(keys, count);
    const int32_t cut = threshold(candidates, shared_.bound, shared_.most, 0);
    int ties = k_ - candidates.count_above(cut);
    __syncwarp();  // `emit` may change the tile
#pragma unroll 1
    for (int j = lane_index(), rank = 0; rank < k_; j += kWarpSize) {
      const int32_t key = j < count ? magnitude(keys[j]) : -1;
      const uint32_t tied = __ballot_sync(kWholeWarp, key == cut);
      const bool taken = key > cut || (key == cut && __popc(tied & lower_lanes()) < ties);
      const uint32_t takers = __ballot_sync(kWholeWarp, taken);
      if (taken) emit(rank + __popc(takers & lower_lanes()), j);
      rank += __popc(takers);
      ties -= __popc(tied);
    }
  }

  const Tile tile_;
  const int length_, k_, unused_bits_;
  Shared& shared_;
  float* const keys_;  // only their magnitudes matter
  uint16_t* const positions_;
};

}  // namespace cuda_tools::CT_BACKEND
