// The register tile of float32 matrix products.
#pragma once

#include "common/backend.h"
#include "cpu/vectors.h"

namespace cuda_tools::CT_BACKEND {

constexpr int kTileRows = kLanes == 16 ? 8 : 4, kTileVectors = 3;

CT_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(__SSE2__) && !defined(__FMA__)
  return a * b + c;
#else
  return Lanes<Floats>::fma(a, b, c);
#endif
}

inline float* zeros(const Context& context, int64_t length) {
  return static_cast<float*>(memset(context.allocate(4 * length), 0, 4 * length));
}

// A stride for rows of `length` floats. A power of two would use few of L1's sets.
CT_INLINE int64_t spread_stride(int length) {
  const int whole = round_up(length, kLanes);
  return whole % 64 ? whole : whole + 16;
}

template <int kVectors = kTileVectors>
struct ProductTile {
  Floats sums[kTileRows * kVectors] = {};

  // Calls visit(the sum, its row, its vector).
  template <class Visit>
  CT_INLINE void for_each(Visit&& visit) {
#pragma GCC unroll 24
    for (int t = 0; t < kTileRows * kVectors; ++t) visit(sums[t], t / kVectors, t % kVectors);
  }

  // Adds the outer product of the floats left(row) and the vectors right(vector).
  template <class Left, class Right>
  CT_INLINE void add(Left&& left, Right&& right) {
    Floats columns[kVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) columns[v] = right(v);
    for_each([&](Floats& sum, int r, int v) {
      sum = multiply_add(splat<Floats>(left(r)), columns[v], sum);
    });
  }
};

}  // namespace cuda_tools::CT_BACKEND
