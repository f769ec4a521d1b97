// Loads, stores, loops and reductions over whole and partial vectors.
#pragma once

#include "common/random.h"
#include "cpu/simd.h"

// Inlines all that a function calls, lambdas too, so that vectors stay in registers.
#define CT_FLATTEN __attribute__((flatten))
// For a large lambda with several callers, which GCC 12 leaves out of that.
#define CT_INLINED __attribute__((always_inline))

namespace cuda_tools::CT_BACKEND {

// A lane count is either this or an int up to kLanes, so loop bodies are written once for both.
using Whole = std::integral_constant<int, kLanes>;

// Lanes past `count` are zero.
template <class V, class T, class Count = Whole>
CT_INLINE V load_raw(const T* source, Count count = {}) {
  if constexpr (!std::is_same_v<Count, Whole>) return load_bytes<V>(source, count * sizeof(T));
  V x;
  memcpy(&x, source, sizeof x);
  return x;
}

template <class V, class T, class Count = Whole>
CT_INLINE void store_raw(T* target, V x, Count count = {}) {
  if constexpr (!std::is_same_v<Count, Whole>) return store_bytes(target, x, count * sizeof(T));
  memcpy(target, &x, sizeof x);
}

template <class T, class Count = Whole>
CT_INLINE Floats load(const T* source, Count count = {}) {
  if constexpr (is_bfloat16<T>) {
    return Floats(widen_shorts(load_raw<Shorts>(source, count)) << 16);
  } else if constexpr (is_float16<T>) {
    return widen_float16(load_raw<Shorts>(source, count));
  } else {
    return load_raw<Floats>(source, count);
  }
}

// The elements at kLanes positions. Gather instructions are slower on many processors.
template <class T>
CT_INLINE Floats gather(const T* source, const int32_t* positions) {
  using Raw = std::conditional_t<sizeof(T) == 4, uint32_t, uint16_t>;
  const Words x = words_from([&](int lane) { return load_raw<Raw>(source + positions[lane]); });
  if constexpr (is_float16<T>) return widen_float16(narrow_words(x));
  return Floats(is_bfloat16<T> ? x << 16 : x);
}

// Rounds to float16, but for bfloat16 the values must be rounded already.
template <class T, class Count = Whole>
CT_INLINE void store(T* target, Floats x, Count count = {}) {
  if constexpr (is_bfloat16<T>) {
    store_raw(target, narrow_words(Words(x) >> 16), count);
  } else if constexpr (is_float16<T>) {
    store_raw(target, narrow_float16(x), count);
  } else {
    store_raw(target, x, count);
  }
}

// The same for two whole vectors, which can share the narrowing steps.
template <class T>
CT_INLINE void store_pair(T* target, Floats first, Floats second) {
  if constexpr (is_bfloat16<T>) {
    store_raw(target, high_halves(Words(first), Words(second)));
  } else {
    store(target, first);
    store(target + kLanes, second);
  }
}

// The random bits of one vector after another.
class RandomVectors {
 public:
  CT_INLINE RandomVectors(uint32_t key, int64_t position)
      : bits_(key, lane_numbers() + static_cast<uint32_t>(position)) {}

  CT_INLINE RandomBits<Words> next() {
    const RandomBits<Words> current = bits_;
    bits_.skip(kLanes);
    return current;
  }

 private:
  RandomBits<Words> bits_;
};

// x in the first `count` lanes, and `other` in the rest.
template <class Count>
CT_INLINE Floats first_lanes(Floats x, Count count, Floats other) {
  if constexpr (std::is_same_v<Count, Whole>) {
    return x;
  } else {
    return Ints(lane_numbers()) < count ? x : other;
  }
}

// Calls body(i, count) for each vector of [begin, end).
template <class Body>
CT_INLINE void for_vectors(int begin, int end, Body&& body) {
  int i = begin;
  for (; i + kLanes <= end; i += kLanes) body(i, Whole{});
  if (__builtin_expect(i < end, 0)) body(i, end - i);
}

// Calls use(i, fetch(i)) for i below `count`, with eight fetches ahead of their uses. It is for
// uses that store to fetched addresses. Where speculative store bypass is off, as on many cloud
// machines, a load waits for all earlier store addresses, and the plain loop is three times slower.
template <class Fetch, class Use, class AfterBatch>
CT_INLINE void for_fetched(int count, Fetch fetch, Use use, AfterBatch after_batch) {
  constexpr int kBatch = 8;
  int64_t first = 0;
  for (; first + kBatch <= count; first += kBatch) {
    decltype(fetch(0)) fetched[kBatch];
#pragma GCC unroll 8
    for (int i = 0; i < kBatch; ++i) fetched[i] = fetch(first + i);
    asm volatile("" ::: "memory");
#pragma GCC unroll 8
    for (int i = 0; i < kBatch; ++i) use(first + i, fetched[i]);
    after_batch();
  }
  for (; first < count; ++first) use(first, fetch(first));
}

template <class Fetch, class Use>
CT_INLINE void for_fetched(int count, Fetch fetch, Use use) {
  for_fetched(count, fetch, use, [] {});
}

CT_INLINE Floats even_lanes(Floats a, Floats b) {
  return shuffle(a, b, [](int lane) { return 2 * lane; });
}
CT_INLINE Floats odd_lanes(Floats a, Floats b) {
  return shuffle(a, b, [](int lane) { return 2 * lane + 1; });
}

// Half `kHalf` of a0 b0 a1 b1 ...
template <int kHalf, class V>
CT_INLINE V interleave(V a, V b) {
  constexpr int kCount = kLanesOf<V>;
  return shuffle(a, b, [](int lane) { return kHalf * kCount / 2 + lane / 2 + lane % 2 * kCount; });
}

// log2(kSide) perfect shuffles of the rows transpose a square.
template <class V, int kSide>
CT_INLINE void transpose(V (&square)[kSide]) {
#pragma GCC unroll 4
  for (int round = 1; round < kSide; round *= 2) {
    V next[kSide];
#pragma GCC unroll 8
    for (int i = 0; i < kSide / 2; ++i) {
      next[2 * i] = interleave<0>(square[i], square[i + kSide / 2]);
      next[2 * i + 1] = interleave<1>(square[i], square[i + kSide / 2]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kSide; ++i) square[i] = next[i];
  }
}

// Lane j of the result reduces vectors[j]: three operations a vector, against eight one by one.
template <int kCount = kLanes, class Combine>
CT_INLINE Floats reduce_each(const Floats* vectors, Combine combine) {
  if constexpr (kCount == 1) {
    return *vectors;
  } else {
    const Floats a = reduce_each<kCount / 2>(vectors, combine);
    const Floats b = reduce_each<kCount / 2>(vectors + kCount / 2, combine);
    // Within groups of four lanes first, as AVX2 has only those shuffles and whole groups.
    const auto half = [&](auto odd) {
      return shuffle(a, b, [](int lane) {
        constexpr int kOdd = decltype(odd)::value;
        return kCount <= 4 ? lane / 4 * 4 + lane % 2 * 2 + kOdd + lane % 4 / 2 * kLanes
                           : (lane / 4 * 2 + kOdd) * 4 + lane % 4;
      });
    };
    return combine(half(std::false_type{}), half(std::true_type{}));
  }
}

template <int kDistance = kLanes / 2, class V, class Combine>
CT_INLINE auto reduce(V x, Combine combine) {
  if constexpr (kDistance == 0) {
    return x[0];
  } else {
    const V other = V(shuffle(Floats(x), Floats(x), [](int lane) { return lane ^ kDistance; }));
    return reduce<kDistance / 2>(combine(x, other), combine);
  }
}

constexpr auto kAdd = [](auto a, auto b) { return a + b; };
constexpr auto kLesser = [](auto a, auto b) { return lesser(a, b); };
constexpr auto kGreater = [](auto a, auto b) { return greater(a, b); };

}  // namespace cuda_tools::CT_BACKEND
