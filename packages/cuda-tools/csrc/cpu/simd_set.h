// A set of positions below 4096, which registers can be searched for 32 at a time.
#pragma once

#include "cpu/simd.h"

namespace cuda_tools::CT_BACKEND {

// Positions count modulo kSize.
class PositionSet {
 public:
  static constexpr int kSize = 4096;
  // Whether `candidates` are members, and the sparsity that it needs. Zero is for no support.
  static constexpr bool kExact = kLanes == 16;
  static constexpr int kAtMostOneIn = kLanes == 16 ? 8 : kLanes == 8 ? 48 : 0;

  CT_INLINE PositionSet(const int32_t* positions, int count) {
    for (int j = 0; j < count; ++j) {
      const int position = positions[j], group = position >> 8;
      bits_[position / 16] |= 1 << position % 16;
      if (kExact) continue;
      groups_[group / 8][0][position & 15] |= 1 << group % 8;
      groups_[group / 8][1][position >> 4 & 15] |= 1 << group % 8;
    }
  }

  CT_INLINE bool contains(uint16_t position) const {
    return bits_[position % kSize / 16] >> position % 16 & 1;
  }

  // Bit i is set if positions[i] is in the set, for i below 32.
  CT_INLINE uint32_t candidates([[maybe_unused]] const uint16_t* positions) const {
#if defined(__AVX512F__)
    const __m512i x = _mm512_loadu_si512(positions), word = _mm512_srli_epi16(x, 4);
    const auto quarter = [&](int i) {
      return _mm512_permutex2var_epi16(_mm512_loadu_si512(bits_ + 64 * i), word,
                                       _mm512_loadu_si512(bits_ + 64 * i + 32));
    };
    const auto has = [&](short bit) { return _mm512_test_epi16_mask(x, _mm512_set1_epi16(bit)); };
    const __m512i words = _mm512_mask_blend_epi16(
        has(2048), _mm512_mask_blend_epi16(has(1024), quarter(0), quarter(1)),
        _mm512_mask_blend_epi16(has(1024), quarter(2), quarter(3)));
    const __m512i shifted = _mm512_srlv_epi16(words, x & _mm512_set1_epi16(15));
    return _mm512_test_epi16_mask(shifted, _mm512_set1_epi16(1));
#elif defined(__AVX2__)
    const auto look_up = [](const uint8_t* table, __m256i nibbles) {
      const __m128i entries = _mm_loadu_si128(reinterpret_cast<const __m128i*>(table));
      return _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(entries), nibbles);
    };
    const auto parted = [&](int first) {
      const __m256i order = _mm256_setr_epi64x(0x0E0C0A0806040200, 0x0F0D0B0907050301,
                                               0x0E0C0A0806040200, 0x0F0D0B0907050301);
      return _mm256_shuffle_epi8(
          _mm256_loadu_si256(reinterpret_cast<const __m256i*>(positions + first)), order);
    };
    const __m256i a = parted(0), b = parted(16), nibble = _mm256_set1_epi8(15);
    const __m256i low = _mm256_unpacklo_epi64(a, b), group = _mm256_unpackhi_epi64(a, b) & nibble;
    const auto found = [&](int half) {
      static constexpr uint8_t kOwnBit[24] = {0, 0, 0, 0, 0, 0, 0, 0, 1, 2, 4, 8, 16, 32, 64, 128};
      return look_up(groups_[half][0], low & nibble) &
             look_up(groups_[half][1], _mm256_srli_epi16(low, 4) & nibble) &
             look_up(kOwnBit + 8 - 8 * half, group);
    };
    const __m256i absent = _mm256_cmpeq_epi8(found(0) | found(1), __m256i{});
    return ~_mm256_movemask_epi8(_mm256_permute4x64_epi64(absent, 0xD8));
#else
    return ~0u;
#endif
  }

 private:
  alignas(64) uint16_t bits_[kSize / 16] = {};
  // AVX2 can only look up nibbles. For each value of the lower two, these say in which groups of
  // 256 positions a member has it. At a density of 1%, about 2% of all positions pass both.
  uint8_t groups_[2][2][16] = {};
};

}  // namespace cuda_tools::CT_BACKEND
