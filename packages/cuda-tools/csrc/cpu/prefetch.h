// Keeps memory busy while a block is worked on in L1.
//
// A block's stages take about as long as its memory traffic, and the hardware prefetcher rests
// while they run. So those stages call `tick` every ten cycles or so, and each call asks for a
// little of what comes next. Asking for it all at once would stall until it had arrived.
#pragma once

#include "common/views.h"

namespace cuda_tools::CT_BACKEND {

// A prefetch cannot fault, so an address past a tensor's end is harmless.
CT_INLINE void prefetch_line(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address));
  asm volatile("");  // GCC deletes calls to functions that only prefetch
}

CT_INLINE void prefetch_range(const void* begin, int64_t bytes) {
  for (int64_t i = 0; i < bytes; i += 64) prefetch_line(reinterpret_cast<uintptr_t>(begin) + i);
}

// A walk through one block of a tensor, in `ticks` steps of at most a cache line.
class Stream {
 public:
  CT_INLINE Stream(const DenseView& view, const Block& block, int ticks) {
    address_ = reinterpret_cast<uintptr_t>(view.data);
    const int64_t lead = view.contiguous() ? 0 : slab_length(view);
    if (block.length <= 0 || lead > kLongestSlab) return;
    address_ += (block.begin + lead) * bytes_of(view.dtype);
    step_ = lesser(divide_up(block.length * bytes_of(view.dtype), ticks), 64);
  }

  CT_INLINE void tick() {
    prefetch_line(address_);
    address_ += step_;
  }

 private:
  static constexpr int64_t kLongestSlab = 1 << 15;

  // Channels-last weights are slabs that lie end to end, each in an order of its own. So memory
  // that is read a slab ahead is in the cache in time.
  static CT_INLINE int64_t slab_length(const DenseView& view) {
    int64_t length = 1;
    for (int dim = 0; dim < view.dims - 1; ++dim) length *= view.sizes[dim];
    return view.strides[view.dims - 1] == length ? length : INT64_MAX;
  }

  uintptr_t address_, step_ = 0;
};

struct Prefetcher {
  Stream first, second;

  CT_INLINE void tick() {
    first.tick();
    second.tick();
  }
};

struct NoPrefetch {
  CT_INLINE void tick() {}
};

}  // namespace cuda_tools::CT_BACKEND
