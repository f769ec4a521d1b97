// How kernels see tensors. The bindings check every pointer and size in these.
#pragma once

#include "floats.h"

namespace cuda_tools {

constexpr int kMaxDims = 6;
constexpr int kMaxBlockSize = 1 << 16;  // offsets within a block are 16 bits wide

// A floating-point tensor, read in logical row-major order.
struct DenseView {
  void* data;
  DType dtype;
  int32_t dims;  // after merging, innermost first; 0 if contiguous
  int64_t sizes[kMaxDims];
  int64_t strides[kMaxDims];

  CT_INLINE bool contiguous() const { return dims == 0; }

  CT_INLINE int64_t offset(int64_t position) const {
    if (contiguous()) return position;
    uint64_t rest = position;
    int64_t offset = 0;
    for (int dim = 0; dim < dims - 1; ++dim) {
      const uint64_t outer = rest / sizes[dim];
      offset += (rest - outer * sizes[dim]) * strides[dim];
      rest = outer;
    }
    return offset + rest * strides[dims - 1];
  }

  template <class T>
  CT_INLINE T& at(int64_t position) const {
    return static_cast<T*>(data)[offset(position)];
  }
};

// The unit of work: what one CPU thread holds in L1, or one CUDA block in shared memory.
struct Block {
  int64_t index;
  int64_t begin;
  int32_t length;
};

// A vector cut into blocks. The last may be short.
struct Tiling {
  int64_t length;
  int64_t count;
  int32_t size;

  static CT_INLINE Tiling of(int64_t length, int32_t size) {
    return {length, divide_up<int64_t>(length, size), size};
  }

  CT_INLINE Block block(int64_t index) const {
    const int64_t begin = index * size;
    return {index, begin, static_cast<int32_t>(lesser<int64_t>(size, length - begin))};
  }

  CT_INLINE int32_t longest() const { return block(0).length; }
};

// The first of some ascending numbers that exceeds `value`. The last one must.
template <class Numbers, class Index>
CT_INLINE Index first_above(const Numbers& numbers, Index count, int64_t value) {
  Index low = 0;
  for (Index high = count - 1; low < high;) {
    const Index middle = (low + high) >> 1;
    numbers[middle] > value ? high = middle : low = middle + 1;
  }
  return low;
}

// Sparse rows over one vector, stored block by block: [block][row][entry].
struct SparseRows {
  uint16_t* offsets;
  void* values;
  DType dtype;
  int32_t rows;
  int32_t kept;  // entries of one row in the first block, and in every other but the last
  int32_t kept_last;
  Tiling tiling;

  CT_INLINE int32_t kept_in(const Block& block) const {
    return block.index == tiling.count - 1 ? kept_last : kept;
  }

  CT_INLINE int64_t start(const Block& block, int32_t row = 0) const {
    return block.index * rows * kept + int64_t{row} * kept_in(block);
  }
};

// Kernels clamp the offsets that they read, so that damaged rows cannot reach other memory.
CT_INLINE int32_t clamp_offset(uint16_t offset, const Block& block) {
  return lesser<int32_t>(offset, block.length - 1);
}

}  // namespace cuda_tools
