// Keeps memory busy while a block is worked on in L1.
//
// A block's stages take about as long as its memory traffic, and the hardware prefetcher rests
// while they run. So every stage calls `tick` once per 64 elements, and each call asks for a little
// of the next block. Asking for it all at once would stall until it had arrived.
#pragma once

#include "common/views.h"

namespace cuda_tools::CT_BACKEND {

struct NoPrefetch {
  CT_INLINE void tick() {}
};

// Walks two tensors' blocks side by side.
class Prefetcher {
 public:
  CT_INLINE Prefetcher(const DenseView& a, const DenseView& b, const Block& block, int ticks) {
    if (block.length <= 0 || !a.contiguous() || !b.contiguous()) return;
    a_ = reinterpret_cast<uintptr_t>(a.data) + block.begin * bytes_of(a.dtype);
    b_ = reinterpret_cast<uintptr_t>(b.data) + block.begin * bytes_of(b.dtype);
    a_step_ = lesser(divide_up(block.length * bytes_of(a.dtype), ticks), 64);
    b_step_ = lesser(divide_up(block.length * bytes_of(b.dtype), ticks), 64);
  }

  CT_INLINE void tick() {
    line(a_);
    line(b_);
    a_ += a_step_;
    b_ += b_step_;
  }

  static CT_INLINE void range(const void* begin, int64_t bytes) {
    for (int64_t i = 0; i < bytes; i += 64) line(reinterpret_cast<uintptr_t>(begin) + i);
  }

 private:
  // Into L2, which leaves L1 to the tiles. A prefetch cannot fault, so overshooting is harmless.
  static CT_INLINE void line(uintptr_t address) {
    __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
  }

  uintptr_t a_ = reinterpret_cast<uintptr_t>(this), b_ = a_;
  uintptr_t a_step_ = 0, b_step_ = 0;
};

}  // namespace cuda_tools::CT_BACKEND
