// A set of positions below 4096, held in registers. Only AVX-512 has the permutations for it.
#pragma once

#include "cpu/simd.h"

namespace cuda_tools::CT_BACKEND {

class PositionSet {
 public:
  static constexpr int kSize = 4096;
#if defined(__AVX512F__)
  static constexpr bool kAvailable = true;

  CT_INLINE explicit PositionSet(const uint16_t* bits) { memcpy(table_, bits, sizeof table_); }

  // Bit i says whether positions[i] % kSize is in the set, for the i that `wanted` has.
  CT_INLINE uint32_t contains(const uint16_t* positions, uint32_t wanted = ~0u) const {
    const __m512i x = _mm512_maskz_loadu_epi16(wanted, positions), word = _mm512_srli_epi16(x, 4);
    const auto quarter = [&](int i) {
      return _mm512_permutex2var_epi16(table_[2 * i], word, table_[2 * i + 1]);
    };
    const auto has = [&](short bit) { return _mm512_test_epi16_mask(x, _mm512_set1_epi16(bit)); };
    const __m512i words = _mm512_mask_blend_epi16(
        has(2048), _mm512_mask_blend_epi16(has(1024), quarter(0), quarter(1)),
        _mm512_mask_blend_epi16(has(1024), quarter(2), quarter(3)));
    const __m512i shifted = _mm512_srlv_epi16(words, x & _mm512_set1_epi16(15));
    return _mm512_mask_test_epi16_mask(wanted, shifted, _mm512_set1_epi16(1));
  }

 private:
  __m512i table_[8];
#else
  static constexpr bool kAvailable = false;
  explicit PositionSet(const uint16_t* bits);
  uint32_t contains(const uint16_t* positions, uint32_t wanted = ~0u) const;
#endif
};

}  // namespace cuda_tools::CT_BACKEND
