// A block of threads takes a tile of a message, and each warp a segment of that.
#pragma once

#include "cuda/batch.cuh"
#include "cuda/tiles.cuh"

namespace cuda_tools::CT_BACKEND {

constexpr int kSegment = kMessageTile / kWarps;
constexpr int kTurns = kSegment / kWarpSize;

template <Codec kCodec>
using CodecTag = std::integral_constant<Codec, kCodec>;

// Makes the codec a constant.
template <class Body>
CT_DEVICE void with_codec(Codec codec, Body&& body) {
  switch (codec) {
    case Codec::whole:
      return body(CodecTag<Codec::whole>{});
    case Codec::sign:
      return body(CodecTag<Codec::sign>{});
    case Codec::levels:
      return body(CodecTag<Codec::levels>{});
    case Codec::top_k:
      return body(CodecTag<Codec::top_k>{});
    case Codec::random_k:
      return body(CodecTag<Codec::random_k>{});
    case Codec::bfloat16:
      return body(CodecTag<Codec::bfloat16>{});
    case Codec::float16:
      return body(CodecTag<Codec::float16>{});
  }
}

// Tensors start at any multiple of four bytes, so accesses are coalesced but single.
struct Segment {
  int64_t item, tile;  // the tile counts through all items
  int begin, length;   // past the item's end, the length is not positive

  template <class Item>
  CT_DEVICE Segment(const Items<Item>& items, int64_t tile)
      : item(first_above(items, items.count, tile)), tile(tile) {
    const Coding& coding = items.items[item];
    begin = (tile - (coding.end - coding.tiles())) * kMessageTile + warp_index() * kSegment;
    length = lesser<int>(coding.length - begin, kSegment);
  }

  CT_DEVICE int64_t index() const { return tile * kWarps + warp_index(); }

  // A sparse message's entries are spread over all its segments.
  template <class Body>
  CT_DEVICE void for_entries(const Coding& coding, Body&& body) const {
    const int each = divide_up<int64_t>(coding.size, coding.tiles() * kWarps);
    const int first = begin / kSegment * each, last = lesser(first + each, coding.size);
    for (int j = first + lane_index(); j < last; j += kWarpSize) body(j);
  }

  // Calls body(turn, i) for the lane's elements, which count from the segment's start.
  template <class Body>
  CT_DEVICE void for_turns(Body&& body) const {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      if (turn * kWarpSize < length - lane_index()) body(turn, turn * kWarpSize + lane_index());
    }
  }

  // Calls use(i, fetch(i)) for the same. Past the end, where whole warps still call it, it gets
  // zeros.
  template <int kInFlight = 16, class Fetch, class Use>
  CT_DEVICE void for_elements(Fetch&& fetch, Use&& use) const {
#pragma unroll 1
    for (int first = 0; first < length; first += kInFlight * kWarpSize) {
      const int own = first + lane_index();
      decltype(fetch(0)) fetched[kInFlight] = {};
#pragma unroll
      for (int turn = 0; turn < kInFlight; ++turn) {
        const int i = own + turn * kWarpSize;
        if (i < length) fetched[turn] = fetch(i);
      }
#pragma unroll
      for (int turn = 0; turn < kInFlight; ++turn) use(own + turn * kWarpSize, fetched[turn]);
    }
  }
};

// Tiles that a pass has just written are still in L2, so the next pass starts with the last.
CT_DEVICE int64_t tile_from_the_end() { return gridDim.x - 1 - blockIdx.x; }

}  // namespace cuda_tools::CT_BACKEND
