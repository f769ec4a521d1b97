// Element arithmetic is written once, over a type F that is `float` on a GPU and a vector of floats
// on a CPU. `Lanes<F>` holds the few operations that C++ operators do not cover.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

// Shared code is always inlined: an out-of-line copy built for AVX-512 could otherwise be the one
// that the linker keeps for every CPU level.
#ifdef __CUDACC__
#define CT_INLINE __host__ __device__ __forceinline__
#else
#define CT_INLINE inline __attribute__((always_inline))
#endif

namespace cuda_tools {

template <class To, class From>
CT_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <class T>
CT_INLINE constexpr T lesser(T a, T b) {
  return a < b ? a : b;
}

template <class T>
CT_INLINE constexpr T greater(T a, T b) {
  return a > b ? a : b;
}

#ifdef __CUDA_ARCH__
// One instruction each, where the comparisons above take two.
CT_INLINE float lesser(float a, float b) { return fminf(a, b); }
CT_INLINE float greater(float a, float b) { return fmaxf(a, b); }
#endif

template <class T>
CT_INLINE constexpr T divide_up(T a, T b) {
  return (a + b - 1) / b;
}

template <class T>
CT_INLINE constexpr T round_up(T a, T multiple) {
  return divide_up(a, multiple) * multiple;
}

template <class F>
struct Lanes;

template <>
struct Lanes<float> {
  using Unsigned = uint32_t;
  using Signed = int32_t;
  static constexpr bool has_fma = true;

  static CT_INLINE float fma(float a, float b, float c) { return fmaf(a, b, c); }
  static CT_INLINE float sqrt(float x) { return sqrtf(x); }

  // For a positive `floor`.
  static CT_INLINE float at_least(float x, float floor) { return greater(x, floor); }

  // The correctly rounded root of a finite x >= 2^-100, which needs no special cases.
  static CT_INLINE float sqrt_of_normal(float x) {
#ifdef __CUDA_ARCH__
    float inverse;
    asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(x));
    const float root = x * inverse;
    return fmaf(fmaf(-root, root, x), 0.5f * inverse, root);
#else
    return sqrtf(x);
#endif
  }

  // The correctly rounded inverse of an x from 2^-100 to 2^100.
  static CT_INLINE float invert_normal(float x) {
#ifdef __CUDA_ARCH__
    float estimate;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(estimate) : "f"(x));
    return fmaf(estimate, -fmaf(x, estimate, -1.0f), estimate);
#else
    return 1.0f / x;
#endif
  }

  // The bits of 2^23, from where on a float's low bits count in ones.
  static constexpr uint32_t kFloorBias = 0x4B000000u;

  // floor(x) for 0 <= x < 2^23, plus kFloorBias.
  static CT_INLINE uint32_t floor_small(float x) {
#ifdef __CUDA_ARCH__
    return __float_as_uint(__fadd_rd(x, 0x1p23f));  // eight times the rate of a conversion
#else
    return static_cast<uint32_t>(x) | kFloorBias;
#endif
  }

  // The integer with the sign of x. It must be zero if x is.
  static CT_INLINE uint32_t signed_like(float x, uint32_t integer) {
    return x < 0.0f ? -integer : integer;
  }

  // The integer if x is positive, and else zero or less.
  static CT_INLINE uint32_t if_positive(float x, uint32_t integer) {
    return x > 0.0f ? integer : 0;
  }

  static CT_INLINE float from_nibble(uint32_t code) {
    return bit_cast<float>((code & 15u) | kFloorBias) - 0x1p23f;
  }
};

template <class F>
using Bits = typename Lanes<F>::Unsigned;

template <class F>
CT_INLINE Bits<F> bits_of(F x) {
  return bit_cast<Bits<F>>(x);
}

// Subtracting zero broadcasts a scalar, keeps the sign of -0 and compiles to no arithmetic.
template <class F>
CT_INLINE F splat(float x) {
  return x - F{};
}

// Orders like |x|, with NaN above infinity.
template <class F>
CT_INLINE typename Lanes<F>::Signed magnitude(F x) {
  return bit_cast<typename Lanes<F>::Signed>(x) & 0x7FFFFFFF;
}

template <class F>
CT_INLINE F absolute(F x) {
  if constexpr (std::is_same_v<F, float>) {
    return fabsf(x);
  } else {
    return bit_cast<F>(magnitude(x));
  }
}

}  // namespace cuda_tools
