// The 8-bit root code on vectors. Codes are written four vectors at a time.
#pragma once

#include "cpu/blocks.h"
#include "cpu/simd_codes.h"

namespace cuda_tools::CT_BACKEND {

constexpr int kQuad = 4 * kLanes;

template <bool kSigned>
CT_INLINE Floats decoded(const void* codes, const Decoder8<kSigned>& decoder) {
  const Ints wide = widen_bytes(static_cast<const Code8<kSigned>*>(codes));
  return decoder.decode(__builtin_convertvector(wide, Floats));
}

// The random bits of four vectors.
struct QuadNoise {
  Words sixteen[4];

  CT_INLINE explicit QuadNoise(RandomVectors& random) {
    for (Words& each : sixteen) each = random.next().sixteen();
  }
};

// `inputs` are the values' `encoder_input`.
template <bool kSigned>
CT_INLINE void encode_quad(const float* inputs, const Scale8<float>& scale, const QuadNoise& noise,
                           void* codes) {
  Words wide[4];
#pragma GCC unroll 4
  for (int j = 0; j < 4; ++j) {
    const Floats uniform = fraction_of<Floats>(noise.sixteen[j]);
    wide[j] = code_of<kSigned>(load(inputs + j * kLanes), scale, uniform);
  }
  store_saturated(static_cast<Code8<kSigned>*>(codes), wide);
}

}  // namespace cuda_tools::CT_BACKEND
