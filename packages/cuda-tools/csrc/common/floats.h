// The three storage types, and rounding into them. All arithmetic is float32.
#pragma once

#include "lanes.h"

namespace cuda_tools {

enum class DType : int32_t { float32, bfloat16, float16 };

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

template <class T>
constexpr bool is_bfloat16 = std::is_same_v<T, BFloat16>;
template <class T>
constexpr bool is_float16 = std::is_same_v<T, Float16>;

CT_INLINE int bytes_of(DType dtype) { return dtype == DType::float32 ? 4 : 2; }

// Calls `body` with a value of the storage type.
template <class Body>
CT_INLINE void with_dtype(DType dtype, Body&& body) {
  if (dtype == DType::float32) {
    body(float{});
  } else if (dtype == DType::bfloat16) {
    body(BFloat16{});
  } else {
    body(Float16{});
  }
}

// Calls body(a value of the storage type, whether it rounds stochastically).
template <class Body>
CT_INLINE void with_weight_format(DType dtype, bool stochastic, Body&& body) {
  if (dtype == DType::bfloat16 && stochastic) {
    body(BFloat16{}, std::true_type{});
  } else {
    with_dtype(dtype, [&](auto tag) { body(tag, std::false_type{}); });
  }
}

constexpr int32_t kInfinityBits = 0x7F800000;
constexpr uint32_t kBFloat16Mask = 0xFFFF0000u;

template <class F>
CT_INLINE auto is_finite(F x) {
  return magnitude(x) < kInfinityBits;
}

// To nearest, ties to even. A NaN survives only if it came from bfloat16; see `keep_nan`.
template <class F>
CT_INLINE F round_bfloat16(F x) {
#ifdef __CUDA_ARCH__
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(x), "f"(0.0f));
  return __uint_as_float(pair);
#else
  const Bits<F> bits = bits_of(x);
  return bit_cast<F>((bits + 0x7FFFu + ((bits >> 16) & 1u)) & kBFloat16Mask);
#endif
}

// Replaces each NaN by one whose payload rounding cannot carry away.
template <class F>
CT_INLINE F keep_nan(F x) {
  return x == x ? x : bit_cast<F>(Bits<F>{} + 0x7FC00000u);
}

// Towards minus infinity.
template <class F>
CT_INLINE F floor_bfloat16(F x) {
  const Bits<F> bits = bits_of(x);
  return bit_cast<F>((x < 0.0f ? bits + 0xFFFFu : bits) & kBFloat16Mask);
}

// Away from zero with a probability equal to the fraction cut off. `noise` is uniform below 2^16.
template <class F>
CT_INLINE F round_bfloat16_stochastically(F x, Bits<F> noise) {
#ifdef __CUDA_ARCH__
  x = __int_as_float(min(__float_as_int(x), 0x7FFF0000));  // CUDA's NaN, 0x7FFFFFFF, would wrap
#endif
  return bit_cast<F>((bits_of(x) + noise) & kBFloat16Mask);
}

// Float16 conversions in integer and float32 arithmetic, for processors that have none.
template <class F>
CT_INLINE F float_from_float16_bits(Bits<F> half) {
  const Bits<F> rest = (half & 0x7FFFu) << 13;
  const Bits<F> normal = rest + (rest >= 0x0F800000u ? Bits<F>{} + (224u << 23) : 112u << 23);
  const Bits<F> subnormal = bits_of(bit_cast<F>(rest + (113u << 23)) - 0x1p-14f);
  return bit_cast<F>((rest < (1u << 23) ? subnormal : normal) | (half & 0x8000u) << 16);
}

template <class F>
CT_INLINE Bits<F> float16_bits_from_float(F x) {
  const Bits<F> rest = bits_of(x) & 0x7FFFFFFFu;
  const Bits<F> normal = (rest - (112u << 23) + 0xFFFu + ((rest >> 13) & 1u)) >> 13;
  // Float32 values next to 1/2 are spaced like float16's subnormals.
  const Bits<F> subnormal = bits_of(bit_cast<F>(rest) + 0.5f) - (126u << 23);
  const Bits<F> finite = rest < (113u << 23) ? subnormal : lesser(normal, Bits<F>{} + 0x7C00u);
  return (x == x ? finite : 0x7E00u) | (bits_of(x) >> 16 & 0x8000u);
}

CT_INLINE float widen(float x) { return x; }
CT_INLINE float widen(BFloat16 x) { return bit_cast<float>(uint32_t{x.bits} << 16); }
CT_INLINE float widen(Float16 x) {
#ifdef __CUDA_ARCH__
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
#else
  return float_from_float16_bits<float>(x.bits);
#endif
}

// To nearest, ties to even.
template <class T>
CT_INLINE T narrow(float x) {
  if constexpr (is_bfloat16<T>) {
    return {static_cast<uint16_t>(bits_of(round_bfloat16(keep_nan(x))) >> 16)};
  } else if constexpr (is_float16<T>) {
    uint16_t bits;
#ifdef __CUDA_ARCH__
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
#else
    bits = static_cast<uint16_t>(float16_bits_from_float(x));
#endif
    return {bits};
  } else {
    return x;
  }
}

// To the nearest value that T can hold.
template <class T, class F>
CT_INLINE F round_to(F x) {
  if constexpr (is_bfloat16<T>) {
    return round_bfloat16(x);
  } else if constexpr (!is_float16<T>) {
    return x;
  } else if constexpr (std::is_same_v<F, float>) {
    return widen(narrow<Float16>(x));
  } else {
    return Lanes<F>::round_float16(x);
  }
}

}  // namespace cuda_tools
