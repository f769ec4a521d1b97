// A segment's codes as bit planes. If each lane strings its codes together, the highest bit first,
// then the payload's word n has every lane's bit n. So one transposition moves 32 words.
#pragma once

#include "cuda/message_tiles.cuh"

namespace cuda_tools::CT_BACKEND {

// Bit i of lane j becomes bit j of lane i.
CT_DEVICE uint32_t transposed(uint32_t word) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance; distance /= 2) {
    const uint32_t low = 0xFFFFFFFFu / ((1u << distance) + 1);
    const uint32_t other = __shfl_xor_sync(kWholeWarp, word, distance);
    const bool upper = lane_index() & distance;
    const uint32_t kept = upper ? ~low : low;
    word = (word & kept) | ((upper ? other >> distance : other << distance) & ~kept);
  }
  return word;
}

template <class Word>
class PlaneCursor {
 protected:
  CT_DEVICE PlaneCursor(Word* payload, const Segment& segment, int planes)
      : words_(payload + 1 + segment.begin / kWarpSize * planes),
        planes_(planes),
        count_(divide_up(segment.length, kWarpSize) * planes) {}

  Word* const words_;
  const int planes_, count_;
  int next_ = kWarpSize - 1 - lane_index(), held_ = 0;
  uint64_t bits_ = 0;
};

// The whole warp must call these alike.
class PlaneWriter : PlaneCursor<uint32_t> {
 public:
  CT_DEVICE PlaneWriter(uint32_t* payload, const Segment& segment, int planes)
      : PlaneCursor(payload, segment, planes) {}

  CT_DEVICE void put(uint32_t code) {
    bits_ = bits_ << planes_ | code, held_ += planes_;
    if (held_ >= 32) write(bits_ >> (held_ -= 32));
  }

  CT_DEVICE void finish() {
    if (held_) write(bits_ << (32 - held_));
  }

 private:
  CT_DEVICE void write(uint32_t own) {
    const uint32_t word = transposed(own);
    if (next_ < count_) words_[next_] = word;
    next_ += kWarpSize;
  }
};

class PlaneReader : PlaneCursor<const uint32_t> {
 public:
  CT_DEVICE PlaneReader(const uint32_t* payload, const Segment& segment, int planes)
      : PlaneCursor(payload, segment, planes), ahead_(read()) {}

  // Bits above the code's own are left over from earlier codes.
  CT_DEVICE uint32_t get() {
    if (held_ < planes_) {
      bits_ = bits_ << 32 | transposed(ahead_), held_ += 32;
      ahead_ = read();
    }
    return bits_ >> (held_ -= planes_);
  }

 private:
  CT_DEVICE uint32_t read() {
    const int index = next_;
    next_ += kWarpSize;
    return index < count_ ? words_[index] : 0;
  }

  uint32_t ahead_;
};

}  // namespace cuda_tools::CT_BACKEND
