// Top-k by bisection on the bit patterns of magnitudes.
//
// Both back ends first take the maxima of a few times k groups of elements. The k-th largest of
// those bounds the threshold from below and leaves little more than k candidates to choose from.
#pragma once

#include "floats.h"

namespace cuda_tools {

// How many low bits are zero in every value widened from `dtype`. Bisection can skip them.
CT_INLINE int unused_bits(DType dtype) { return dtype == DType::bfloat16 ? 16 : 0; }

// Returns a threshold that at least k keys reach. Either at most k + slack do, or it is the k-th
// largest key. `low` must be such that k keys reach it, and `high` at least the k-th largest.
template <class CountAtLeast>
CT_INLINE int32_t find_threshold(CountAtLeast&& count_at_least, int32_t low, int32_t high, int k,
                                 int slack, int unused) {
  low >>= unused;
  high >>= unused;
  while (low < high) {
    const int32_t middle = high - ((high - low) >> 1);
    const int count = count_at_least(middle << unused);
    const int32_t too_few = (count - k) >> 31;  // a mask, as a branch here cannot be predicted
    low = middle + ((low - middle) & too_few);
    high += (middle - 1 - high) & too_few;
    if (static_cast<unsigned>(count - k) <= static_cast<unsigned>(slack)) break;
  }
  return low << unused;
}

// Which of the 64 positions from `first` on lie below `end`.
CT_INLINE uint64_t positions_below(int end, int first) {
  const int count = end - first;
  return count >= 64 ? ~uint64_t{0} : (uint64_t{1} << greater(count, 0)) - 1;
}

}  // namespace cuda_tools
