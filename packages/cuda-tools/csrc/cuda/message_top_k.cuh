// A message's top-k. Its threshold is found as three digits, by histograms, so that the host never
// has to ask whether a sample sufficed. Once the first digit is known, each segment lists the
// elements that reach it, and the later passes read only those.
#pragma once

#include "common/selection.h"
#include "cuda/message_tiles.cuh"

namespace cuda_tools::CT_BACKEND {
namespace {

constexpr int kFirstShift = 20, kFirstBins = 2048, kDigitBits = 10, kLaterBins = 1 << kDigitBits;

struct Threshold {
  int32_t cut, wanted;  // the digits so far, and how many that share them are chosen
  uint32_t histogram[kFirstBins];
};

struct Counts {
  int32_t above, tied;
};

struct Candidates {
  static constexpr int kCapacity = 252;  // a segment with more is read again
  int32_t count;
  Counts earlier;  // in the tile's earlier segments
  int32_t entries[kCapacity + 1];
};

struct TopKPass : Items<EncodeItem> {
  Threshold* thresholds;   // for each item
  Counts* tile_counts;     // for each tile
  Candidates* candidates;  // for each segment
  int32_t shift;           // of the digit being found
};

template <int kBins>
class Histogram {
 public:
  CT_DEVICE explicit Histogram(char* shared) : bins_(reinterpret_cast<uint32_t*>(shared)) {
    for_threads<kBins / kThreads>(kBins, [&](int bin) { bins_[bin] = 0; });
    __syncthreads();
  }
  CT_DEVICE void count(int bin) const { atomicAdd(bins_ + bin, 1u); }
  CT_DEVICE void add_to(Threshold& threshold) const {
    __syncthreads();
    for_threads<kBins / kThreads>(kBins, [&](int bin) {
      if (bins_[bin]) atomicAdd(threshold.histogram + bin, bins_[bin]);
    });
  }

 private:
  uint32_t* bins_;
};

// An entry is a position in the segment, below an excess: how far the magnitude lies above the
// first digit's least, up to the next digit's. Others than candidates have negative entries.
class CandidateList {
 public:
  CT_DEVICE CandidateList(const TopKPass& pass, const Segment& segment)
      : segment_(segment),
        own_(pass.candidates[segment.index()]),
        values_(pass.items[segment.item].values() + segment.begin),
        cut_(pass.thresholds[segment.item].cut) {}

  static CT_DEVICE int excess_of(int32_t entry) { return entry >> kDigitBits; }
  static CT_DEVICE int position_of(int32_t entry) { return entry & (kSegment - 1); }
  CT_DEVICE int cut_excess() const { return cut_ & ((1 << kFirstShift) - 1); }
  CT_DEVICE Counts& earlier() const { return own_.earlier; }

  // Lists the candidates, and calls use(entry) for at least those. Each lane takes the 32
  // consecutive elements that the warp read in one turn.
  template <class Use>
  CT_DEVICE void make(Use&& use) const {
    float fetched[kTurns] = {};
    segment_.for_turns([&](int turn, int i) { fetched[turn] = values_[i]; });
    uint32_t mask = 0;
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      if (magnitude(fetched[turn]) >= cut_) mask |= 1u << turn;
    }
    const int first = lane_index() * kWarpSize;
    mask = transposed(mask) & positions_below(segment_.length, first);
    const int count = __reduce_add_sync(kWholeWarp, __popc(mask));
    if (lane_index() == 0) own_.count = count;
    if (count > own_.kCapacity) return for_all(use);
    for (int place = sum_of_lower_lanes(__popc(mask)); mask; mask &= mask - 1) {
      const int i = first + __ffs(mask) - 1;
      use(own_.entries[place++] = entry_of(i, values_[i]));
    }
  }

  // The whole warp calls use(entry), for ascending positions.
  template <class Use>
  CT_DEVICE void for_each(Use&& use) const {
    const int count = own_.count;
    if (count > own_.kCapacity) return for_all(use);
    for (int first = 0; first < count; first += kWarpSize) {
      use(first + lane_index() < count ? own_.entries[first + lane_index()] : -1);
    }
  }

 private:
  static_assert(kSegment == 1 << kDigitBits);

  CT_DEVICE int32_t entry_of(int i, float v) const {
    const int excess = magnitude(v) - (cut_ - cut_excess());
    return excess >= 0 && i < segment_.length ? lesser(excess, 1 << kFirstShift) * kSegment + i
                                              : -1;
  }

  template <class Use>
  CT_DEVICE void for_all(Use&& use) const {
    segment_.for_elements<8>([&](int i) { return values_[i]; },
                             [&](int i, float v) { use(entry_of(i, v)); });
  }

  const Segment& segment_;
  Candidates& own_;
  const float* const values_;
  const int32_t cut_;
};

__global__ void start_threshold_kernel(const __grid_constant__ TopKPass pass, Scratch) {
  Threshold& threshold = pass.thresholds[blockIdx.x];
  for_threads<4>(kFirstBins, [&](int bin) { threshold.histogram[bin] = 0; });
  if (thread_index() == 0) threshold.cut = 0, threshold.wanted = pass.items[blockIdx.x].size;
}

// Takes the next digit from the histogram, and clears that.
__global__ void pick_digit_kernel(const __grid_constant__ TopKPass pass, Scratch scratch) {
  constexpr int kOwn = kFirstBins / kThreads;
  if (pass.items[blockIdx.x].codec != Codec::top_k) return;
  Threshold& threshold = pass.thresholds[blockIdx.x];
  const int top = kFirstBins - 1 - thread_index() * kOwn;
  const int cut = threshold.cut, wanted = threshold.wanted;
  int counts[kOwn], own = 0, total;
#pragma unroll
  for (int j = 0; j < kOwn; ++j) own += counts[j] = threshold.histogram[top - j];
  int above = reinterpret_cast<Collectives*>(scratch.get())->exclusive_sum(own, total);
#pragma unroll
  for (int j = 0; j < kOwn; ++j) {
    if (above < wanted && wanted <= above + counts[j]) {
      threshold.cut = cut | (top - j) << pass.shift, threshold.wanted = wanted - above;
    }
    above += counts[j], threshold.histogram[top - j] = 0;
  }
}

template <bool kLists>
__global__ void __launch_bounds__(kThreads, kLists ? 10 : 12)
    count_digit_kernel(const __grid_constant__ TopKPass pass, Scratch scratch) {
  const Segment segment(pass, tile_from_the_end());
  if (pass.items[segment.item].codec != Codec::top_k) return;
  const CandidateList list(pass, segment);
  const Histogram<kLaterBins> histogram(scratch.get<true>());
  const auto count = [&](int32_t entry) {
    const uint32_t digit = (list.excess_of(entry) - list.cut_excess()) >> pass.shift;
    if (digit < kLaterBins) histogram.count(digit);
  };
  kLists ? list.make(count) : list.for_each(count);
  histogram.add_to(pass.thresholds[segment.item]);
}

__global__ void __launch_bounds__(kThreads, 12)
    count_chosen_kernel(const __grid_constant__ TopKPass pass, Scratch scratch) {
  const Segment segment(pass, blockIdx.x);
  if (pass.items[segment.item].codec != Codec::top_k) return;
  const CandidateList list(pass, segment);
  Counts own{}, *const by_warp = reinterpret_cast<Counts*>(scratch.get<true>());
  list.for_each([&](int32_t entry) {
    own.above += list.excess_of(entry) > list.cut_excess();
    own.tied += list.excess_of(entry) == list.cut_excess();
  });
  own = {__reduce_add_sync(kWholeWarp, own.above), __reduce_add_sync(kWholeWarp, own.tied)};
  if (lane_index() == 0) by_warp[warp_index()] = own;
  __syncthreads();
  if (lane_index() > 0) return;
  Counts earlier{};
  for (int warp = 0; warp < warp_index(); ++warp) {
    earlier.above += by_warp[warp].above, earlier.tied += by_warp[warp].tied;
  }
  list.earlier() = earlier;
  if (warp_index() == kWarps - 1) {
    pass.tile_counts[segment.tile] = {earlier.above + own.above, earlier.tied + own.tied};
  }
}

// Replaces each tile's counts by those of all earlier ones. An item has a block for each kind.
__global__ void scan_counts_kernel(const __grid_constant__ TopKPass pass, Scratch scratch) {
  constexpr int kOwn = 16;
  const EncodeItem& item = pass.items[blockIdx.x / 2];
  if (item.codec != Codec::top_k) return;
  const int tiles = item.tiles();
  const auto kind = blockIdx.x % 2 ? &Counts::tied : &Counts::above;
  Counts* const counts = pass.tile_counts + (item.end - tiles);
  for (int start = 0, carried = 0; start < tiles; start += kOwn * kThreads) {
    const int first = start + thread_index() * kOwn;
    int held[kOwn], own = 0, total;
#pragma unroll
    for (int j = 0; j < kOwn; ++j) own += held[j] = first + j < tiles ? counts[first + j].*kind : 0;
    int earlier =
        carried + reinterpret_cast<Collectives*>(scratch.get())->exclusive_sum(own, total);
#pragma unroll
    for (int j = 0; j < kOwn; ++j) {
      if (first + j < tiles) counts[first + j].*kind = earlier;
      earlier += held[j];
    }
    carried += total;
    __syncthreads();
  }
}

__global__ void __launch_bounds__(kThreads, 10)
    send_chosen_kernel(const __grid_constant__ TopKPass pass, Scratch) {
  const Segment segment(pass, blockIdx.x);
  const EncodeItem item = pass.items[segment.item];
  if (item.codec != Codec::top_k) return;
  const CandidateList list(pass, segment);
  const int wanted = pass.thresholds[segment.item].wanted, cut = list.cut_excess();
  int above = pass.tile_counts[segment.tile].above + list.earlier().above;
  int tied = pass.tile_counts[segment.tile].tied + list.earlier().tied;
  list.for_each([&](int32_t entry) {
    const int excess = list.excess_of(entry);
    const uint32_t aboves = __ballot_sync(kWholeWarp, excess > cut);
    const uint32_t ties = __ballot_sync(kWholeWarp, excess == cut);
    const int earlier_ties = tied + __popc(ties & lower_lanes());
    if (excess > cut || (excess == cut && earlier_ties < wanted)) {
      item.send_entry(above + __popc(aboves & lower_lanes()) + lesser(earlier_ties, wanted),
                      segment.begin + list.position_of(entry));
    }
    above += __popc(aboves), tied += __popc(ties);
  });
}

// The first digit's histogram is to be filled between these two calls.
TopKPass start_top_k(const Context& context, const Items<EncodeItem>& items, int64_t tiles) {
  Partition scratch;
  scratch.take(items.count * sizeof(Threshold));
  const int64_t counts = scratch.take(tiles * sizeof(Counts));
  const int64_t candidates = scratch.take(tiles * kWarps * sizeof(Candidates));
  char* const memory = context.allocate(scratch.size());
  const TopKPass pass{items, reinterpret_cast<Threshold*>(memory),
                      reinterpret_cast<Counts*>(memory + counts),
                      reinterpret_cast<Candidates*>(memory + candidates), kFirstShift};
  Launcher(context, "top_k").run(start_threshold_kernel, pass, items.count, 0);
  return pass;
}

void finish_top_k(const Context& context, TopKPass pass, int64_t tiles) {
  const Launcher launcher(context, "top_k");
  launcher.run(pick_digit_kernel, pass, pass.count, sizeof(Collectives));
  for (const auto kernel : {count_digit_kernel<true>, count_digit_kernel<false>}) {
    pass.shift -= kDigitBits;
    launcher.run(kernel, pass, tiles, kLaterBins * sizeof(uint32_t));
    launcher.run(pick_digit_kernel, pass, pass.count, sizeof(Collectives));
  }
  launcher.run(count_chosen_kernel, pass, tiles, kWarps * sizeof(Counts));
  launcher.run(scan_counts_kernel, pass, 2 * pass.count, sizeof(Collectives));
  launcher.run(send_chosen_kernel, pass, tiles, 0);
}

}  // namespace
}  // namespace cuda_tools::CT_BACKEND
