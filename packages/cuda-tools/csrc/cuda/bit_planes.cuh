// A segment's codes as bit planes. If each lane strings its codes together, the highest bit first,
// then the payload's word n has every lane's bit n. So one transposition moves 32 words.
#pragma once

#include "cuda/message_tiles.cuh"

namespace cuda_tools::CT_BACKEND {

// Where a lane's words lie.
struct PlaneWords {
  static constexpr int kMostPlanes = 17;
  int first, end;

  CT_DEVICE PlaneWords(const Segment& segment, int planes) {
    const int begin = 1 + segment.begin / kWarpSize * planes;
    first = begin + kWarpSize - 1 - lane_index();
    end = begin + divide_up(segment.length, kWarpSize) * planes;
  }
};

// The whole warp must call these alike.
class PlaneWriter {
 public:
  CT_DEVICE PlaneWriter(uint32_t* payload, const Segment& segment, int planes)
      : payload_(payload), planes_(planes), left_(segment, planes) {}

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
    if (left_.first < left_.end) payload_[left_.first] = word;
    left_.first += kWarpSize;
  }

  uint32_t* const payload_;
  const int planes_;
  PlaneWords left_;
  int held_ = 0;
  uint64_t bits_ = 0;
};

// All of a lane's words are fetched at once, and wait in shared memory.
class PlaneReader {
 public:
  static constexpr int kSharedBytes = PlaneWords::kMostPlanes * kThreads * sizeof(uint32_t);

  CT_DEVICE PlaneReader(const uint32_t* payload, const Segment& segment, int planes, char* shared)
      : next_(reinterpret_cast<uint32_t*>(shared) + thread_index()), planes_(planes) {
    constexpr int kInFlight = 5;
    const PlaneWords words(segment, planes);
#pragma unroll 1
    for (int first = 0; first < planes; first += kInFlight) {
      uint32_t fetched[kInFlight];
#pragma unroll
      for (int j = 0; j < kInFlight; ++j) {
        const int index = words.first + (first + j) * kWarpSize;
        fetched[j] = index < words.end ? payload[index] : 0;
      }
#pragma unroll
      for (int j = 0; j < kInFlight; ++j) {
        if (first + j < planes) next_[(first + j) * kThreads] = transposed(fetched[j]);
      }
    }
  }

  // Bits above the code's own are left over from earlier codes.
  CT_DEVICE uint32_t get() {
    if (held_ < planes_) older_ = newer_, newer_ = *next_, next_ += kThreads, held_ += 32;
    return __funnelshift_r(newer_, older_, held_ -= planes_);
  }

 private:
  uint32_t* next_;
  const int planes_;
  int held_ = 0;
  uint32_t older_ = 0, newer_ = 0;
};

}  // namespace cuda_tools::CT_BACKEND
