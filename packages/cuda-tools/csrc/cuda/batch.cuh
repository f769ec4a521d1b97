// Many tensors in one launch.
#pragma once

#include "cuda/launch.cuh"

namespace cuda_tools::CT_BACKEND {

// Tensors travel as kernel parameters, which hold 32 KB, so a step copies nothing to the device.
template <class Tensor>
struct TensorBatch {
  static constexpr int kCapacity = 32000 / (sizeof(Tensor) + 12);
  int64_t ends[kCapacity];  // the number of blocks up to and including each tensor
  int32_t count = 0;
  Tensor tensors[kCapacity];

  bool full() const { return count == kCapacity; }
  CT_INLINE int64_t blocks() const { return count ? ends[count - 1] : 0; }

  void add(const Tensor& tensor, int64_t its_blocks) {
    ends[count] = blocks() + its_blocks;
    tensors[count++] = tensor;
  }

  // Calls body(the tensor's number, the block's index in it) for this thread block's share.
  template <class Body>
  CT_DEVICE void for_blocks(Body&& body) const {
    for (int64_t index = blockIdx.x; index < ends[count - 1]; index += gridDim.x) {
      const int which = first_above(ends, count, index);
      body(which, index - (which ? ends[which - 1] : 0));
    }
  }
};

CT_DEVICE void add_to_counter(int64_t* counter, uint32_t count) {
  if (count)
    atomicAdd(reinterpret_cast<unsigned long long*>(counter),
              static_cast<unsigned long long>(count));
}

}  // namespace cuda_tools::CT_BACKEND
