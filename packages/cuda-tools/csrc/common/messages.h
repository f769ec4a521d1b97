// Compressed messages: their layouts, and the element arithmetic of their codes.
#pragma once

#include "floats.h"
#include "random.h"

namespace cuda_tools {

// Payloads are four-byte words:
//   whole         the values
//   sign, levels  a scale, then for each 32 elements a word of signs and one for each level bit
//   top_k         the values, then their ascending positions
//   random_k      the values
//   the halves    the rounded values, two in a word
enum class Codec : int32_t { whole, sign, levels, top_k, random_k, bfloat16, float16 };

template <Codec kCodec>
using HalfOf = std::conditional_t<kCodec == Codec::float16, Float16, BFloat16>;

constexpr int kMessageTile = 4096;

CT_INLINE uint64_t sender_key(uint64_t key, int64_t rank) { return mix64(key ^ rank); }

// A fraction with 23 random bits. Levels can be much coarser than the values, so 16 are too few.
template <class F>
CT_INLINE F fine_fraction(uint64_t key, Bits<F> position) {
  Bits<F> x = position * 0x9E3779B1u + static_cast<uint32_t>(key);
  x = (x ^ x >> 16) * 0x21F0AAADu + static_cast<uint32_t>(key >> 32);
  x = (x ^ x >> 15) * 0x735A2D97u;
  return bit_cast<F>((x ^ x >> 15) >> 9 | 0x3F800000u) - (1.0f - 0x1p-24f);
}

// A keyed permutation of the numbers below `length`: a Feistel network, repeated until the result
// is in range. The final shift makes each image exactly uniform.
class Shuffle {
 public:
  CT_INLINE Shuffle(uint64_t key, int64_t length)
      : key_(key), length_(length), shift_(mix64(key) % length) {
    while ((length - 1) >> 2 * low_bits_ >> 2) ++low_bits_;
    highs_ = ((length - 1) >> low_bits_) + 1;
  }

  CT_INLINE uint32_t operator()(uint32_t x) const {
    do {
      const uint32_t mask = (1u << low_bits_) - 1;
      uint32_t low = x & mask, high = x >> low_bits_;
      for (uint64_t round = 0; round < 2; ++round) {
        high += (mix64(key_ + (round << 32 | low)) >> 32) * highs_ >> 32;
        high -= high >= highs_ ? highs_ : 0;
        low ^= mix64(key_ + (round << 32 | high)) & mask;
      }
      x = high << low_bits_ | low;
    } while (x >= length_);
    return x + shift_ - (x + shift_ >= length_ ? length_ : 0);
  }

 private:
  uint64_t key_;
  uint32_t length_, shift_, low_bits_ = 0, highs_;
};

struct Coding {
  Codec codec;
  int32_t size;  // how many entries are kept, or a level's bits
  float factor;  // on what is sent. For signs, 0 leaves them unscaled
  int64_t length;
  int64_t end;  // the number of tiles up to and including this tensor's
  uint64_t key;
  const void* noise;  // fractions or positions, in place of those from the key

  CT_INLINE bool sparse() const { return codec == Codec::top_k || codec == Codec::random_k; }
  CT_INLINE bool halves() const { return codec >= Codec::bfloat16; }
  CT_INLINE int planes() const { return codec == Codec::levels ? size + 1 : 1; }
  CT_INLINE float top_level() const { return static_cast<float>((1 << size) - 1); }
  CT_INLINE int64_t tiles() const { return divide_up<int64_t>(length, kMessageTile); }

  CT_INLINE int64_t words() const {
    if (sparse()) return int64_t{size} * (codec == Codec::top_k ? 2 : 1);
    if (halves()) return divide_up<int64_t>(length, 2);
    return codec == Codec::whole ? length : 1 + divide_up<int64_t>(length, 32) * planes();
  }

  // Where in a payload the planes of element i start.
  CT_INLINE int64_t plane_word(int64_t i) const { return 1 + i / 32 * planes(); }
};

template <class F>
CT_INLINE F with_sign_of(F v, F magnitude) {
  return v < 0.0f ? -magnitude : magnitude;
}

// A residual has one more float, s, and stands for each element minus s times its sign. That lets
// the sign code update it before the scale is known.
struct EncodeItem : Coding {
  const float* source;
  const float* old_residual;  // both are null without error feedback, and they may be the same
  float* residual;
  uint32_t* payload;

  CT_INLINE const float* values() const { return residual ? residual : source; }
  CT_INLINE float owed() const { return residual ? old_residual[length] : 0.0f; }

  template <class F>
  static CT_INLINE F corrected(F gradient, F stored, float owed) {
    return gradient + (stored - with_sign_of(stored, splat<F>(owed)));
  }

  // Takes the sum of magnitudes or of squares. Returns the factor from magnitudes to levels.
  CT_INLINE float finish(double sum) const {
    const float norm = static_cast<float>(sqrt(sum)), mean = static_cast<float>(sum / length);
    if (codec == Codec::sign) payload[0] = bits_of(factor ? mean : 1.0f);
    if (codec == Codec::levels) payload[0] = bits_of(norm / top_level() * factor);
    if (residual) residual[length] = codec == Codec::sign ? bit_cast<float>(payload[0]) : 0.0f;
    return codec == Codec::levels && norm > 0x1p-100f ? top_level() / norm : 0.0f;
  }

  // The sum is NaN if a value was not finite. A norm can also overflow by itself.
  CT_INLINE bool overflows(double sum) const {
    return !(sum < (codec == Codec::levels ? 1e77 : HUGE_VAL));
  }

  template <class F>
  CT_INLINE F level(F v, float to_levels, F fraction) const {
    const F y = absolute(v) * to_levels, bounded = y < top_level() ? y : splat<F>(top_level());
    const F below = (bounded + 0x1p23f) - 0x1p23f;  // the nearest whole number, at first
    const F floor = below > bounded ? below - 1.0f : below;
    return fraction < bounded - floor ? floor + 1.0f : floor;
  }

  // Returns what a code of halves sends for v, and makes v what that loses.
  template <class T, class F>
  CT_INLINE F halve(F& v, float inverse_factor) const {
    const F sent = round_to<T>(keep_nan(v * factor));
    v -= sent * inverse_factor;
    return sent;
  }

  CT_INLINE void send_entry(int64_t entry, uint32_t position) const {
    const float v = values()[position], sent = v * factor;
    payload[entry] = bits_of(sent);
    if (codec == Codec::top_k) payload[size + entry] = position;
    if (residual) residual[position] = v - sent;
  }
};

struct DecodeItem : Coding {
  float* target;
  int64_t offset;  // of its payload in each sender's buffer, in words
};

struct Sender {
  const uint32_t* buffer;
  float weight;
  int32_t rank;
};

// Entry j's position in a sparse message. Given positions are clamped, as they may be damaged.
class Positions {
 public:
  CT_INLINE Positions(const Coding& coding, uint64_t key, const uint32_t* payload, int64_t sender)
      : shuffle_(key, coding.length), last_(coding.length - 1) {
    if (coding.noise) given_ = static_cast<const uint32_t*>(coding.noise) + sender * coding.size;
    if (coding.codec == Codec::top_k) given_ = payload + coding.size;
  }

  CT_INLINE uint32_t operator[](int64_t j) const {
    return given_ ? lesser(given_[j], last_) : shuffle_(static_cast<uint32_t>(j));
  }

 private:
  Shuffle shuffle_;
  uint32_t last_;
  const uint32_t* given_ = nullptr;
};

template <class Item>
struct Items {
  const Item* items;  // none is empty
  int64_t count;

  CT_INLINE int64_t operator[](int64_t i) const { return items[i].end; }
  CT_INLINE int64_t tiles() const { return items[count - 1].end; }
};

struct EncodeArguments : Items<EncodeItem> {
  int32_t* overflow;  // becomes 1 if a value is not finite
};

// target = keep * target + the senders' weighted messages, in their order.
struct DecodeArguments : Items<DecodeItem> {
  const Sender* senders;
  int32_t sender_count;
  float keep;  // with 0, the target is not read
};

}  // namespace cuda_tools
