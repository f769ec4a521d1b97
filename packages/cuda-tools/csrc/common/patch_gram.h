// The Gram matrix of a convolution's patches.
#pragma once

#include "floats.h"

namespace cuda_tools {

constexpr int kMostTaps = 64;  // along one axis

struct PatchAxis {
  int32_t length, taps, stride, dilation, before, after;  // the last two are zero padding

  CT_INLINE int32_t padded() const { return before + length + after; }
  CT_INLINE int32_t outputs() const { return (padded() - (taps - 1) * dilation - 1) / stride + 1; }
};

// Adds weight * sum of a a^T to a packed triangle, where a is a patch of scale * images in the
// order (channel, row, column). The images are contiguous, with channels before or after the
// pixels.
struct PatchGramArguments {
  const void* images;
  DType dtype;
  bool channels_last;
  int64_t count;
  int32_t channels;
  PatchAxis rows, columns;
  float scale, weight;
  float* out;
};

}  // namespace cuda_tools
