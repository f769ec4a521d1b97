// Copying a block of a tensor that is not contiguous to its logical order, and back.
//
// A line is a run along the innermost dimension. Where neighbouring lines interleave in memory, as
// in channels-last weights, squares of them are transposed in registers. As everywhere on the CPU,
// dense elements may be misaligned and are accessed through memcpy.
#pragma once

#include "common/views.h"
#include "cpu/vectors.h"

namespace cuda_tools::CT_BACKEND {

template <bool kToTensor, int kBytes>
class LineCopy {
 public:
  static constexpr int kSide = 16 / kBytes;

  CT_INLINE explicit LineCopy(const DenseView& view)
      : length_(view.sizes[0]), stride_(view.strides[0] * kBytes) {}

  CT_INLINE void part(char* tensor, char* ordered, int count) const {
    for (int j = 0; j < count; ++j) element(tensor + j * stride_, ordered + j * kBytes);
  }

  // kSide whole lines that start at neighbouring elements.
  CT_INLINE void interleaved(char* tensor, char* ordered) const {
    const int64_t line_bytes = length_ * kBytes;
    int left = static_cast<int>(length_);
    for (; left >= kSide; left -= kSide, tensor += kSide * stride_, ordered += 16) {
      kToTensor ? square(ordered, line_bytes, tensor, stride_)
                : square(tensor, stride_, ordered, line_bytes);
    }
    for (; left > 0; --left, tensor += stride_, ordered += kBytes) {
#pragma GCC unroll 8
      for (int line = 0; line < kSide; ++line) {
        element(tensor + line * kBytes, ordered + line * line_bytes);
      }
    }
  }

 private:
  using Element = std::conditional_t<kBytes == 2, uint16_t, uint32_t>;
  typedef Element Row __attribute__((vector_size(16)));

  static CT_INLINE void element(char* tensor, char* ordered) {
    kToTensor ? memcpy(tensor, ordered, kBytes) : memcpy(ordered, tensor, kBytes);
  }

  static CT_INLINE void square(const char* from, int64_t from_step, char* to, int64_t to_step) {
    Row rows[kSide];
#pragma GCC unroll 8
    for (int i = 0; i < kSide; ++i) rows[i] = load_raw<Row>(from + i * from_step);
    transpose(rows);
#pragma GCC unroll 8
    for (int i = 0; i < kSide; ++i) store_raw(to + i * to_step, rows[i]);
  }

  const int64_t length_, stride_;
};

template <bool kToTensor, int kBytes>
[[gnu::noinline]] CT_FLATTEN void copy_strided(const DenseView view, const Block block,
                                               void* elements) {
  int64_t index[kMaxDims] = {}, rest = block.begin;
  for (int dim = 0; dim < view.dims; ++dim) {
    index[dim] = rest % view.sizes[dim];
    rest /= view.sizes[dim];
  }
  const LineCopy<kToTensor, kBytes> copy(view);
  const bool interleaves = view.dims > 1 && view.strides[1] == 1;
  const int64_t panel = copy.kSide * view.sizes[0];
  int64_t line = view.offset(block.begin - index[0]);
  for (int done = 0; done < block.length; index[0] = 0) {
    char* const tensor =
        static_cast<char*>(view.data) + (line + index[0] * view.strides[0]) * kBytes;
    char* const ordered = static_cast<char*>(elements) + done * kBytes;
    int lines = 0;
    for (; interleaves && index[0] == 0 && done + panel <= block.length &&
           index[1] + lines + copy.kSide <= view.sizes[1];
         lines += copy.kSide, done += panel) {
      copy.interleaved(tensor + lines * kBytes, ordered + lines * view.sizes[0] * kBytes);
    }
    if (lines == 0) {
      const int count = lesser<int64_t>(view.sizes[0] - index[0], block.length - done);
      copy.part(tensor, ordered, count);
      done += count, lines = 1;
    }
    for (int dim = 1; dim < view.dims; ++dim, lines = 1) {
      line += lines * view.strides[dim];
      if ((index[dim] += lines) < view.sizes[dim]) break;
      line -= view.sizes[dim] * view.strides[dim];
      index[dim] = 0;
    }
  }
}

}  // namespace cuda_tools::CT_BACKEND
