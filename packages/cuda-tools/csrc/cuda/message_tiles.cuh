// A block of threads takes a tile of a message, and each warp a segment of that.
#pragma once

#include "cuda/batch.cuh"

namespace cuda_tools::CT_BACKEND {

constexpr int kSegment = kMessageTile / kWarps;

struct Segment {
  int64_t index, begin, end;  // the index counts through all items

  // A sparse message's entries are spread over all its segments.
  template <class Body>
  CT_DEVICE void for_entries(const Coding& coding, Body&& body) const {
    const int64_t each = divide_up<int64_t>(coding.size, coding.tiles() * kWarps);
    const int64_t first = begin / kSegment * each,
                  last = lesser<int64_t>(first + each, coding.size);
    for (int64_t j = first + lane_index(); j < last; j += kWarpSize) body(j);
  }

  // Calls use(i, fetch(i)) for the lane's elements. Past the end, where whole warps still call it,
  // it gets zeros.
  template <class Fetch, class Use>
  CT_DEVICE void for_elements(Fetch&& fetch, Use&& use) const {
    constexpr int kInFlight = 8;
#pragma unroll 1
    for (int64_t first = begin; first < end; first += kInFlight * kWarpSize) {
      decltype(fetch(0)) fetched[kInFlight] = {};
#pragma unroll
      for (int turn = 0; turn < kInFlight; ++turn) {
        const int64_t i = first + turn * kWarpSize + lane_index();
        if (i < end) fetched[turn] = fetch(i);
      }
#pragma unroll
      for (int turn = 0; turn < kInFlight; ++turn) {
        if (first + turn * kWarpSize < end)
          use(first + turn * kWarpSize + lane_index(), fetched[turn]);
      }
    }
  }
};

// The grid has a block for each tile. Returns its item's number.
template <class Item>
CT_DEVICE int64_t find_segment(const Items<Item>& items, Segment& segment) {
  const int64_t which = first_above(items, items.count, blockIdx.x);
  const Item& item = items.items[which];
  segment.index = int64_t{blockIdx.x} * kWarps + warp_index();
  segment.begin = (segment.index - (item.end - item.tiles()) * kWarps) * kSegment;
  segment.end = lesser(segment.begin + kSegment, item.length);
  return which;
}

}  // namespace cuda_tools::CT_BACKEND
