// Vector types for the CPU level being compiled, and the operations that need intrinsics.
#pragma once

#include <utility>

#include "common/floats.h"

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace cuda_tools::CT_BACKEND {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Shorts __attribute__((vector_size(2 * kLanes)));

constexpr int kDoubleLanes = kLanes / 2;
typedef double Doubles __attribute__((vector_size(4 * kLanes)));
typedef double DoublePair __attribute__((vector_size(16)));
typedef float HalfFloats __attribute__((vector_size(2 * kLanes)));

template <class V>
constexpr int kLanesOf = sizeof(V) / sizeof(V{}[0]);

template <class V, class Pick, size_t... lane>
CT_INLINE V shuffle_lanes(V a, V b, Pick pick, std::index_sequence<lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, pick(lane)...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){pick(lane)...});
#endif
}

// Lane i of the result is lane pick(i) of a and b laid end to end.
template <class V, class Pick>
CT_INLINE V shuffle(V a, V b, Pick pick) {
  return shuffle_lanes(a, b, pick, std::make_index_sequence<kLanesOf<V>>{});
}

CT_INLINE Floats join(HalfFloats low, HalfFloats high) {
#if defined(__AVX512F__)
  return _mm512_insertf32x8(_mm512_castps256_ps512(low), high, 1);
#elif defined(__AVX2__)
  return _mm256_set_m128(high, low);
#else
  return Floats{low[0], low[1], high[0], high[1]};
#endif
}

// Lane i of the result is lane indices[i] % kLanes of the table.
CT_INLINE Floats permute(Floats table, Words indices) {
#if defined(__AVX512F__)
  return _mm512_permutexvar_ps(__m512i(indices), table);
#else
  Floats picked;
  for (int lane = 0; lane < kLanes; ++lane) picked[lane] = table[indices[lane] % kLanes];
  return picked;
#endif
}

template <class Value, size_t... lane>
CT_INLINE Words build_lanes(Value value, std::index_sequence<lane...>) {
  return Words{static_cast<uint32_t>(value(lane))...};
}

template <class Value>
CT_INLINE Words words_from(Value value) {
  return build_lanes(value, std::make_index_sequence<kLanes>{});
}

CT_INLINE Words lane_numbers() {
  return words_from([](int lane) { return lane; });
}

CT_INLINE Words widen_shorts(Shorts x) {
#if defined(__AVX512F__)
  return Words(_mm512_cvtepu16_epi32(__m256i(x)));
#elif defined(__AVX2__)
  return Words(_mm256_cvtepu16_epi32(__m128i(x)));
#else
  return __builtin_convertvector(x, Words);
#endif
}

// For words below 2^16.
CT_INLINE Shorts narrow_words(Words x) {
#if defined(__AVX512F__)
  return Shorts(_mm512_cvtepi32_epi16(__m512i(x)));
#elif defined(__AVX2__)
  return Shorts(_mm_packus_epi32(_mm256_castsi256_si128(__m256i(x)),
                                 _mm256_extracti128_si256(__m256i(x), 1)));
#else
  return __builtin_convertvector(x, Shorts);
#endif
}

// The upper 16 bits of each lane of a, and then of b.
CT_INLINE Words high_halves(Words a, Words b) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  return Words(
      _mm256_permute4x64_epi64(_mm256_packus_epi32(__m256i(a >> 16), __m256i(b >> 16)), 0xD8));
#elif defined(__SSE2__) && !defined(__AVX2__)
  return Words(_mm_packs_epi32(__m128i(Ints(a) >> 16), __m128i(Ints(b) >> 16)));
#else
  typedef int16_t Halves __attribute__((vector_size(4 * kLanes)));
  return Words(shuffle(Halves(a), Halves(b), [](int lane) { return int16_t(2 * lane + 1); }));
#endif
}

// kDoubleLanes values.
CT_INLINE Doubles load_doubles(const float* source) {
  HalfFloats x;
  memcpy(&x, source, sizeof x);
#if defined(__AVX512F__)
  return _mm512_cvtps_pd(x);
#elif defined(__AVX2__)
  return _mm256_cvtps_pd(x);
#else
  return __builtin_convertvector(x, Doubles);
#endif
}

CT_INLINE Doubles load_doubles(const BFloat16* source) {
  __attribute__((vector_size(16))) long long x{};
  memcpy(&x, source, 2 * kDoubleLanes);
#if defined(__AVX512F__)
  return _mm512_cvtps_pd(__m256(_mm256_slli_epi32(_mm256_cvtepu16_epi32(x), 16)));
#elif defined(__SSE2__)
  const __m128 wide = __m128(_mm_unpacklo_epi16(__m128i{}, x));
#if defined(__AVX2__)
  return _mm256_cvtps_pd(wide);
#else
  return _mm_cvtps_pd(wide);
#endif
#else
  return Doubles{widen(source[0]), widen(source[1])};
#endif
}

// Lanes 2 * which and the next, for a constant `which`.
CT_INLINE DoublePair pair_of(Doubles x, [[maybe_unused]] int which) {
#if defined(__AVX512F__)
  return which == 0   ? _mm512_castpd512_pd128(x)
         : which == 1 ? _mm512_extractf64x2_pd(x, 1)
         : which == 2 ? _mm512_extractf64x2_pd(x, 2)
                      : _mm512_extractf64x2_pd(x, 3);
#elif defined(__AVX2__)
  return which == 0 ? _mm256_castpd256_pd128(x) : _mm256_extractf128_pd(x, 1);
#else
  return x;
#endif
}

CT_INLINE Floats widen_float16(Shorts x);
CT_INLINE Shorts narrow_float16(Floats x);

// Bit i says whether lane i of a is greater than that of b.
CT_INLINE uint32_t greater_mask(Ints a, Ints b) {
#if defined(__AVX512F__)
  return _mm512_cmpgt_epi32_mask(__m512i(a), __m512i(b));
#elif defined(__AVX2__)
  return _mm256_movemask_ps(__m256(a > b));
#elif defined(__SSE2__)
  return _mm_movemask_ps(__m128(a > b));
#else
  const Ints bits = (a > b) & Ints{1, 2, 4, 8};
  return bits[0] | bits[1] | bits[2] | bits[3];
#endif
}

// The same for four vectors, whose results can share one move out of the vector registers.
CT_INLINE uint64_t greater_mask(const Ints (&a)[4], Ints b) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  const __m256i low = _mm256_packs_epi32(__m256i(a[0] > b), __m256i(a[1] > b));
  const __m256i high = _mm256_packs_epi32(__m256i(a[2] > b), __m256i(a[3] > b));
  return uint32_t(_mm256_movemask_epi8(_mm256_permutevar8x32_epi32(
      _mm256_packs_epi16(low, high), _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7))));
#else
  uint64_t mask = 0;
  for (int i = 0; i < 4; ++i) mask |= uint64_t{greater_mask(a[i], b)} << i * kLanes;
  return mask;
#endif
}

// To an aligned address, without first reading its line into the cache. Other threads see such
// stores only after `finish_streaming`.
CT_INLINE void stream(float* target, Floats x) {
#if defined(__AVX512F__)
  _mm512_stream_ps(target, x);
#elif defined(__AVX2__)
  _mm256_stream_ps(target, x);
#elif defined(__SSE2__)
  _mm_stream_ps(target, x);
#else
  memcpy(target, &x, sizeof x);
#endif
}

CT_INLINE void finish_streaming() {
#if defined(__SSE2__)
  _mm_sfence();
#endif
}

// Makes the compiler compute x by this point. GCC would defer it, and spill its operands.
template <class V>
CT_INLINE V pinned(V x) {
#if defined(__SSE2__)
  asm volatile("" : "+v"(x));
#else
  asm volatile("" : "+w"(x));
#endif
  return x;
}

// Unspecified for zero.
CT_INLINE int lowest_bit(uint64_t mask) {
#if defined(__BMI__)
  return static_cast<int>(_tzcnt_u64(mask));
#else
  return __builtin_ctzll(mask | uint64_t{1} << 63);
#endif
}

// The first bytes of a vector, with zeros after them. No other memory is touched.
template <class V>
CT_INLINE V load_bytes(const void* source, int bytes) {
  V x{};
#if defined(__AVX512F__)
  const __m512i all = _mm512_maskz_loadu_epi8(_bzhi_u64(~uint64_t{0}, bytes), source);
  memcpy(&x, &all, sizeof x);
#else
  memcpy(&x, source, bytes);
#endif
  return x;
}

template <class V>
CT_INLINE void store_bytes(void* target, V x, int bytes) {
#if defined(__AVX512F__)
  if constexpr (sizeof x == 64) {
    _mm512_mask_storeu_epi8(target, _bzhi_u64(~uint64_t{0}, bytes), __m512i(x));
  } else {
    _mm256_mask_storeu_epi8(target, _bzhi_u32(~0u, bytes), __m256i(x));
  }
#else
  memcpy(target, &x, bytes);
#endif
}

}  // namespace cuda_tools::CT_BACKEND

#if defined(__SSE2__)
// Exactly the generic versions, which GCC turns into a comparison and a blend if one is a constant.
namespace cuda_tools {
#if defined(__AVX512F__)
#define CT_X86(name) _mm512_##name
#elif defined(__AVX2__)
#define CT_X86(name) _mm256_##name
#else
#define CT_X86(name) _mm_##name
#endif
template <>
CT_INLINE CT_BACKEND::Floats lesser(CT_BACKEND::Floats a, CT_BACKEND::Floats b) {
  return CT_X86(min_ps)(a, b);
}
template <>
CT_INLINE CT_BACKEND::Floats greater(CT_BACKEND::Floats a, CT_BACKEND::Floats b) {
  return CT_X86(max_ps)(a, b);
}
#undef CT_X86
}  // namespace cuda_tools
#endif

template <>
struct cuda_tools::Lanes<cuda_tools::CT_BACKEND::Floats> {
  using Floats = CT_BACKEND::Floats;
  using Unsigned = CT_BACKEND::Words;
  using Signed = CT_BACKEND::Ints;

#if defined(__AVX512F__)
  static constexpr bool has_fma = true;
  static CT_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
  static CT_INLINE Floats sqrt(Floats x) { return _mm512_sqrt_ps(x); }
#elif defined(__AVX2__)
  static constexpr bool has_fma = true;
  static CT_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
  static CT_INLINE Floats sqrt(Floats x) { return _mm256_sqrt_ps(x); }
#elif defined(__aarch64__)
  static constexpr bool has_fma = true;
  static CT_INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
  static CT_INLINE Floats sqrt(Floats x) { return vsqrtq_f32(x); }
#elif defined(__SSE2__)
  static constexpr bool has_fma = false;
  static CT_INLINE Floats sqrt(Floats x) { return _mm_sqrt_ps(x); }
  static CT_INLINE Floats multiply_add_in_float64(Floats a, Floats b, Floats c) {
    const auto low_half = [](__m128 x, __m128 y, __m128 z) {
      return _mm_cvtpd_ps(_mm_cvtps_pd(x) * _mm_cvtps_pd(y) + _mm_cvtps_pd(z));
    };
    return _mm_movelh_ps(low_half(a, b, c),
                         low_half(_mm_movehl_ps(a, a), _mm_movehl_ps(b, b), _mm_movehl_ps(c, c)));
  }
#else
#error "cuda-tools supports x86-64 and 64-bit Arm processors"
#endif

  static CT_INLINE Floats at_least(Floats x, float floor) {
#if defined(__AVX2__)
    // As integers, which AMD's processors compare without taking a multiplier's slot.
    return Floats(greater(Signed(x), Signed(splat<Floats>(floor))));
#else
    return greater(x, splat<Floats>(floor));
#endif
  }
  static CT_INLINE Floats invert_normal(Floats x) { return 1.0f / x; }
  static CT_INLINE Floats sqrt_of_normal(Floats x) { return sqrt(x); }
  static CT_INLINE Unsigned floor_small(Floats x) {
    return Unsigned(__builtin_convertvector(x, Signed));
  }
  static CT_INLINE Unsigned signed_like(Floats x, Unsigned integer) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    return Unsigned(_mm256_sign_epi32(__m256i(integer), __m256i(x)));
#else
    return x < 0.0f ? -integer : integer;
#endif
  }
  static CT_INLINE Unsigned if_positive(Floats x, Unsigned integer) {
    return CT_BACKEND::kLanes == 8 ? signed_like(x, integer) : x > 0.0f ? integer : 0;
  }
  static CT_INLINE Floats from_nibble(Unsigned code) {
    return __builtin_convertvector(Signed(code & 15u), Floats);
  }
  static CT_INLINE Floats round_float16(Floats x) {
    return CT_BACKEND::widen_float16(CT_BACKEND::narrow_float16(x));
  }
};

namespace cuda_tools::CT_BACKEND {

CT_INLINE Floats widen_float16(Shorts x) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(__m256i(x));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(__m128i(x));
#else
  return float_from_float16_bits<Floats>(widen_shorts(x));
#endif
}

CT_INLINE Shorts narrow_float16(Floats x) {
#if defined(__AVX512F__)
  return Shorts(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  return Shorts(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#else
  return narrow_words(float16_bits_from_float(x));
#endif
}

}  // namespace cuda_tools::CT_BACKEND
