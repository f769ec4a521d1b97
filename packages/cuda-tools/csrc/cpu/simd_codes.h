// Between vectors and codes of a byte or a nibble.
#pragma once

#include "cpu/simd.h"

namespace cuda_tools::CT_BACKEND {

// Bytes are written four vectors at a time.
constexpr int kQuad = 4 * kLanes;

// kLanes bytes, extended as T is signed or not.
template <class T>
CT_INLINE Ints widen_bytes(const T* bytes) {
#if defined(__AVX512F__)
  const __m128i x = _mm_loadu_si128(reinterpret_cast<const __m128i*>(bytes));
  return Ints(std::is_signed_v<T> ? _mm512_cvtepi8_epi32(x) : _mm512_cvtepu8_epi32(x));
#elif defined(__AVX2__)
  const __m128i x = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(bytes));
  return Ints(std::is_signed_v<T> ? _mm256_cvtepi8_epi32(x) : _mm256_cvtepu8_epi32(x));
#elif defined(__SSE2__)
  int word;
  memcpy(&word, bytes, 4);
  __m128i x = _mm_cvtsi32_si128(word);
  x = _mm_unpacklo_epi8(x, x);
  x = _mm_unpacklo_epi16(x, x);
  return std::is_signed_v<T> ? Ints(x) >> 24 : Ints(Words(x) >> 24);
#else
  return Ints{bytes[0], bytes[1], bytes[2], bytes[3]};
#endif
}

template <class T>
CT_INLINE Floats bytes_as_floats(const void* bytes) {
  return __builtin_convertvector(widen_bytes(static_cast<const T*>(bytes)), Floats);
}

// Stores each lane of four vectors as the nearest value that T can hold.
template <class T>
CT_INLINE void store_saturated(T* target, const Words (&x)[4]) {
#if defined(__AVX512F__)
  const __m512i low = _mm512_packs_epi32(__m512i(x[0]), __m512i(x[1]));
  const __m512i high = _mm512_packs_epi32(__m512i(x[2]), __m512i(x[3]));
  const __m512i bytes = _mm512_permutexvar_epi32(
      __m512i(words_from([](int lane) { return lane % 4 * 4 + lane / 4; })),
      std::is_signed_v<T> ? _mm512_packs_epi16(low, high) : _mm512_packus_epi16(low, high));
#elif defined(__AVX2__)
  const __m256i low = _mm256_packs_epi32(__m256i(x[0]), __m256i(x[1]));
  const __m256i high = _mm256_packs_epi32(__m256i(x[2]), __m256i(x[3]));
  const __m256i bytes = _mm256_permutevar8x32_epi32(
      std::is_signed_v<T> ? _mm256_packs_epi16(low, high) : _mm256_packus_epi16(low, high),
      _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
#elif defined(__SSE2__)
  const __m128i low = _mm_packs_epi32(__m128i(x[0]), __m128i(x[1]));
  const __m128i high = _mm_packs_epi32(__m128i(x[2]), __m128i(x[3]));
  const __m128i bytes =
      std::is_signed_v<T> ? _mm_packs_epi16(low, high) : _mm_packus_epi16(low, high);
#else
  const auto shorts = [&](int i) {
    return vcombine_s16(vqmovn_s32(int32x4_t(x[i])), vqmovn_s32(int32x4_t(x[i + 1])));
  };
  const uint8x16_t bytes =
      std::is_signed_v<T> ? uint8x16_t(vcombine_s8(vqmovn_s16(shorts(0)), vqmovn_s16(shorts(2))))
                          : vcombine_u8(vqmovun_s16(shorts(0)), vqmovun_s16(shorts(2)));
#endif
  memcpy(target, &bytes, sizeof bytes);
}

// kLanes codes from kLanes / 2 bytes, high nibble first. Bits above a code are unspecified.
CT_INLINE Words unpack_nibbles(const uint8_t* bytes) {
  uint64_t packed = 0;
  memcpy(&packed, bytes, kLanes / 2);
  const Words shifts = words_from([](int lane) { return (lane % 8 ^ 1) * 4; });
#if defined(__AVX512F__)
  const __m512i halves = __m512i(words_from([](int lane) { return lane / 8; }));
  return Words(_mm512_permutexvar_epi32(halves, _mm512_set1_epi64(packed))) >> shifts;
#elif defined(__SSE2__) && !defined(__AVX2__)
  // SSE2 has no shift by lane, but a 16-bit multiplication can move each nibble to the top.
  const Words factors = (Words{} + 4096u) >> shifts;
  return Words(_mm_mullo_epi16(_mm_set1_epi32(int(packed)), __m128i(factors))) >> 12;
#else
  return (Words{} + static_cast<uint32_t>(packed)) >> shifts;
#endif
}

// The inverse, for codes below 16.
CT_INLINE void pack_nibbles(Words codes, uint8_t* bytes) {
  typedef uint64_t Pairs __attribute__((vector_size(4 * kLanes)));
  const Pairs pairs = Pairs(codes) << 4 | Pairs(codes) >> 32;
#if defined(__AVX512F__)
  _mm_storel_epi64(reinterpret_cast<__m128i*>(bytes), _mm512_cvtepi64_epi8(__m512i(pairs)));
#elif defined(__AVX2__)
  const __m256i order = _mm256_setr_epi32(0x80800800, 0, 0, 0, 0x08008080, 0, 0, 0);
  const __m256i picked = _mm256_shuffle_epi8(__m256i(pairs), order);
  const int word = _mm_cvtsi128_si32(
      _mm_or_si128(_mm256_castsi256_si128(picked), _mm256_extracti128_si256(picked, 1)));
  memcpy(bytes, &word, 4);
#else
  for (int pair = 0; pair < kLanes / 2; ++pair) bytes[pair] = static_cast<uint8_t>(pairs[pair]);
#endif
}

// The same for as many vectors as can share the narrowing steps.
constexpr int kPackedVectors = kLanes == 8 ? 8 : 4;
CT_INLINE void pack_nibbles(const Words (&codes)[kPackedVectors], uint8_t* bytes) {
#if defined(__AVX512F__)
  const __m512i low = _mm512_packus_epi32(__m512i(codes[0]), __m512i(codes[1]));
  const __m512i high = _mm512_packus_epi32(__m512i(codes[2]), __m512i(codes[3]));
  const Words order = words_from([](int lane) { return lane % 4 * 4 + lane / 4; });
  const __m512i all = _mm512_permutexvar_epi32(__m512i(order), _mm512_packus_epi16(low, high));
  const __m512i pairs = _mm512_maddubs_epi16(all, _mm512_set1_epi16(0x0110));
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(bytes), _mm512_cvtepi16_epi8(pairs));
#elif defined(__AVX2__)
  const auto pairs = [&](int i) {
    const __m256i low = _mm256_packus_epi32(__m256i(codes[i]), __m256i(codes[i + 1]));
    const __m256i high = _mm256_packus_epi32(__m256i(codes[i + 2]), __m256i(codes[i + 3]));
    return _mm256_maddubs_epi16(_mm256_packus_epi16(low, high), _mm256_set1_epi16(0x0110));
  };
  const __m256i halves = _mm256_permute4x64_epi64(_mm256_packus_epi16(pairs(0), pairs(4)), 0xD8);
  const Words order = words_from([](int lane) { return 0x09080100 + lane % 4 * 0x02020202; });
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(bytes),
                      _mm256_shuffle_epi8(halves, __m256i(order)));
#elif defined(__SSE2__)
  const __m128i all = _mm_packus_epi16(_mm_packs_epi32(__m128i(codes[0]), __m128i(codes[1])),
                                       _mm_packs_epi32(__m128i(codes[2]), __m128i(codes[3])));
  const __m128i pairs = _mm_srli_epi16(_mm_mullo_epi16(all, _mm_set1_epi16(0x1001)), 8);
  _mm_storel_epi64(reinterpret_cast<__m128i*>(bytes), _mm_packus_epi16(pairs, pairs));
#else
  for (int i = 0; i < 4; ++i) pack_nibbles(codes[i], bytes + i * kLanes / 2);
#endif
}

}  // namespace cuda_tools::CT_BACKEND
