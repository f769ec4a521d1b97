// Loops and sums in float64 that give the same bits on every CPU level.
#pragma once

#include "cpu/vectors.h"

namespace cuda_tools::CT_BACKEND {

// D is double or Doubles, so that loop bodies are written once for both.
template <class D, class T>
CT_INLINE D load_as(const T* source) {
  if constexpr (std::is_same_v<T, double>) {
    return load_raw<D>(source);
  } else if constexpr (std::is_same_v<D, double>) {
    return widen(*source);
  } else {
    return load_doubles(source);
  }
}

// Calls body(i, a value of D) for each vector of [begin, end), then for each element left.
template <class Body>
CT_INLINE void for_doubles(int begin, int end, Body&& body) {
  int i = begin;
  for (; i + kDoubleLanes <= end; i += kDoubleLanes) body(i, Doubles{});
  for (; i < end; ++i) body(i, double{});
}

// Adds to totals[r] the sum of term(r, i, a value of D) over [begin, end), for r below kSums. Each
// has eight running sums, however many vectors that takes. `tick(i)` precedes each eight terms.
template <int kSums, class Term, class Tick>
CT_INLINE void add_sums(int begin, int end, double* totals, Term&& term, Tick&& tick) {
  constexpr int kVectors = 8 / kDoubleLanes;
  Doubles sums[kSums][kVectors] = {};
  int i = begin;
  for (; i + 8 <= end; i += 8) {
    tick(i);
#pragma GCC unroll 8
    for (int r = 0; r < kSums; ++r) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) sums[r][v] += term(r, i + v * kDoubleLanes, Doubles{});
    }
  }
#pragma GCC unroll 8
  for (int r = 0; r < kSums; ++r) {
    const auto lane = [&](int j) { return sums[r][j / kDoubleLanes][j % kDoubleLanes]; };
    double total =
        ((lane(0) + lane(4)) + (lane(2) + lane(6))) + ((lane(1) + lane(5)) + (lane(3) + lane(7)));
    for (int j = i; j < end; ++j) total += term(r, j, double{});
    totals[r] += total;
  }
}

template <class T>
CT_INLINE double dot(const T* a, const T* b, int begin, int end) {
  double sum = 0;
  const auto term = [&](int, int i, auto tag) {
    return load_as<decltype(tag)>(a + i) * load_as<decltype(tag)>(b + i);
  };
  add_sums<1>(begin, end, &sum, term, [](int) {});
  return sum;
}

// Calls body(first, a constant count) for groups of kGroup rows, then for each row left.
template <int kGroup, class Body>
CT_INLINE void for_row_groups(int rows, Body&& body) {
  int row = 0;
  for (; row + kGroup <= rows; row += kGroup) body(row, std::integral_constant<int, kGroup>{});
  for (; row < rows; ++row) body(row, std::integral_constant<int, 1>{});
}

// Whole vectors: both arrays must be padded.
CT_INLINE void widen_tile(const float* source, int length, double* target) {
  for (int i = 0; i < length; i += kDoubleLanes) store_raw(target + i, load_doubles(source + i));
}

// kLanes values, rounded to nearest.
CT_INLINE Floats load_narrowed(const double* source) {
  const HalfFloats low = __builtin_convertvector(load_raw<Doubles>(source), HalfFloats);
  const HalfFloats high =
      __builtin_convertvector(load_raw<Doubles>(source + kDoubleLanes), HalfFloats);
  return join(low, high);
}

}  // namespace cuda_tools::CT_BACKEND
