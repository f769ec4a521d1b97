// Counter-based random bits: a pure function of seed, stream, step and position.
#pragma once

#include "lanes.h"

namespace cuda_tools {

// SplitMix64's output function (Steele, Lea and Flood, 2014).
CT_INLINE uint64_t mix64(uint64_t x) {
  x += 0x9E3779B97F4A7C15u;
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9u;
  x = (x ^ x >> 27) * 0x94D049BB133111EBu;
  return x ^ x >> 31;
}

CT_INLINE uint32_t random_key(uint64_t seed, uint64_t stream, uint64_t step) {
  return static_cast<uint32_t>(mix64(mix64(mix64(seed) ^ stream) ^ step) >> 32);
}

// Bits for one position. The map from the key is a bijection, so each position's bits are uniform
// and independent between steps; the short hash has only to tell neighbours apart.
template <class U>
class RandomBits {
 public:
  CT_INLINE RandomBits(uint32_t key, U position) : x_(position * kSpread + key) {}

  CT_INLINE void skip(uint32_t positions) { x_ += positions * kSpread; }
  CT_INLINE U sixteen() const { return (x_ ^ x_ >> 15) * 0x2C1B3C6Du >> 16; }

 private:
  static constexpr uint32_t kSpread = 0x9E3779B1u;
  U x_;
};

template <class U>
CT_INLINE U random_bits16(uint32_t key, U position) {
  return RandomBits<U>(key, position).sixteen();
}

// Sixteen bits as a fraction in [0, 1).
template <class F>
CT_INLINE F fraction_of(Bits<F> sixteen) {
  return bit_cast<F>(sixteen | 0x43000000u) - 0x1p7f;
}

template <class F>
CT_INLINE F random_fraction(uint32_t key, Bits<F> position) {
  return fraction_of<F>(random_bits16(key, position));
}

}  // namespace cuda_tools
