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

template <class T>
struct Parcel {
  static constexpr int kCapacity = 16000 / sizeof(T);
  T* target;
  int32_t count;
  T elements[kCapacity];
};

template <class T>
__global__ void unpack_kernel(const __grid_constant__ Parcel<T> parcel, Scratch) {
  const int i = blockIdx.x * kThreads + thread_index();
  if (i < parcel.count) parcel.target[i] = parcel.elements[i];
}

// Puts a table of any length into scratch memory, for kernels that need all of it at once. Unlike a
// copy from pageable memory, this never waits for the stream.
template <class T>
const T* upload(const Context& context, const T* table, int64_t count) {
  T* const copy = reinterpret_cast<T*>(context.allocate(count * sizeof(T)));
  Parcel<T> parcel{};
  for (int64_t first = 0; first < count; first += parcel.count) {
    parcel.target = copy + first;
    parcel.count = static_cast<int32_t>(lesser<int64_t>(count - first, parcel.kCapacity));
    memcpy(parcel.elements, table + first, parcel.count * sizeof(T));
    Launcher(context, "upload").run(unpack_kernel<T>, parcel, divide_up(parcel.count, kThreads), 0);
  }
  return copy;
}

CT_DEVICE void add_to_counter(int64_t* counter, uint32_t count) {
  if (count)
    atomicAdd(reinterpret_cast<unsigned long long*>(counter),
              static_cast<unsigned long long>(count));
}

}  // namespace cuda_tools::CT_BACKEND
