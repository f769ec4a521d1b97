// Decoding and encoding one block of a 4-bit coded vector.
#pragma once

#include "cpu/blocks.h"

namespace cuda_tools::CT_BACKEND {

// A block's segments, when all are whole and their size is known while compiling.
template <int kSize>
struct EvenSegments : Segments {
  CT_INLINE int begin(int segment) const { return segment * kSize; }

  template <class Body>
  CT_INLINE void for_each_vector(int segment, Body&& body) const {
#pragma GCC unroll 4
    for (int i = 0; i < kSize; i += kLanes) body(segment * kSize + i, Whole{});
  }

  template <class Prefetch>
  CT_INLINE void pace(int segment, Prefetch& prefetch) const {
    if (segment * kSize % 64 == 0) prefetch.tick();
  }
};

struct AnySegments : Segments {
  bool starts_odd;

  template <class Body>
  CT_INLINE void for_each_vector(int segment, Body&& body) const {
    int first = begin(segment);
    if (segment == 0 && starts_odd) body(first++, 1);  // whole vectors start on a byte
    for_vectors(first, end(segment), body);
  }

  template <class Prefetch>
  CT_INLINE void pace(int segment, Prefetch& prefetch) const {
    for (int word = (begin(segment) + 63) / 64; word * 64 < end(segment); ++word) prefetch.tick();
  }
};

template <class Body>
CT_INLINE void with_segments(const CodedVector& coded, const Block& block, Body&& body) {
  const Segments segments = coded.segments(block);
  if (segments.size == 64 && !coded.straddles && block.length % 64 == 0) {
    body(EvenSegments<64>{segments});
  } else {
    body(AnySegments{segments, block.begin % 2 != 0});
  }
}

template <class Count>
CT_INLINE Words load_codes(const uint8_t* codes, int64_t position, Count count) {
  if constexpr (std::is_same_v<Count, Whole>) {
    return unpack_nibbles(codes + (position >> 1));
  } else {
    uint8_t bytes[kLanes / 2] = {};
    for (int lane = 0; lane < count; ++lane) {
      write_code(bytes, lane, read_code(codes, position + lane));
    }
    return unpack_nibbles(bytes);
  }
}

template <class Count>
CT_INLINE void store_codes(uint8_t* codes, int64_t position, Words x, Count count) {
  if constexpr (std::is_same_v<Count, Whole>) {
    pack_nibbles(x, codes + (position >> 1));
  } else {
    for (int lane = 0; lane < count; ++lane) write_code(codes, position + lane, x[lane]);
  }
}

// Calls use(i, levels, count) for each vector of the block.
template <class Prefetch, class Use>
CT_INLINE void decode_block(const CodedVector& coded, const Block& block, Pass pass,
                            Prefetch& prefetch, Use use) {
  const uint8_t* const codes = coded.codes + (block.begin >> 1);
  const int parity = block.begin & 1;
  with_segments(coded, block, [&](const auto segments) {
    for (int first = 0; first < segments.count; first += kLanes) {
      const int batch = lesser(segments.count - first, kLanes);
      BFloat16 old_lo[kLanes] = {}, old_hi[kLanes] = {};
      for_vectors(segments.starts_here(first) ? 0 : 1, batch, [&](int j, auto count) {
        memcpy(old_lo + j, coded.lo + segments.first + first + j, count * sizeof(BFloat16));
        memcpy(old_hi + j, coded.hi + segments.first + first + j, count * sizeof(BFloat16));
      });
      if (!segments.starts_here(first)) {
        const Bounds head = coded.old_bounds(block, segments, first, pass);
        old_lo[0] = head.lo;
        old_hi[0] = head.hi;
      }
      const Floats lo = load(old_lo), hi = load(old_hi);
      const Floats step = step_between(lo, hi);
      for (int j = 0; j < batch; ++j) {
        const Floats steps = splat<Floats>(step[j]), los = splat<Floats>(lo[j]);
        segments.for_each_vector(first + j, [&](int i, auto count) {
          const Floats code = Lanes<Floats>::from_nibble(load_codes(codes, parity + i, count));
          use(i, level_of(code, steps, los), count);
        });
        segments.pace(first + j, prefetch);
      }
    }
  });
}

CT_INLINE Range<Floats> broadcast(const Range<Floats>& ranges, int lane) {
  return {splat<Floats>(ranges.lo[lane]), splat<Floats>(ranges.hi[lane]),
          splat<Floats>(ranges.step[lane]), splat<Floats>(ranges.inverse[lane])};
}

// The extremes of up to kLanes segments, one in each lane.
struct Extents {
  Floats least, most;

  template <class Parts, class Prefetch>
  CT_INLINE Extents(const float* tile, const Parts& segments, int first, int batch,
                    Prefetch& prefetch) {
    Floats lows[kLanes], highs[kLanes];
    for (int j = 0; j < batch; ++j) {
      const Floats start = splat<Floats>(tile[segments.begin(first + j)]);
      Floats low = start, high = start;
      segments.for_each_vector(first + j, [&](int i, auto count) {
        const Floats x = first_lanes(load(tile + i), count, start);
        low = lesser(low, x);
        high = greater(high, x);
      });
      lows[j] = low;
      highs[j] = high;
      segments.pace(first + j, prefetch);
    }
    for (int j = batch; j < kLanes; ++j) lows[j] = highs[j] = Floats{};
    least = reduce_each(lows, kLesser);
    most = reduce_each(highs, kGreater);
  }

  // The survey publishes extents that run into other blocks; later passes take the merged ones.
  CT_INLINE void exchange(Extent* shared, int lane, Pass pass) {
    if (!shared) return;
    if (pass == Pass::survey) {
      *shared = {least[lane], most[lane]};
    } else {
      least[lane] = shared->least;
      most[lane] = shared->most;
    }
  }
};

// Encodes a tile, which must be readable for a vector past its end. With kLevels, the level of each
// element goes to `levels`, and `shrink` applies.
template <bool kLevels, class Prefetch>
CT_INLINE void encode_block(const CodedVector& coded, const Block& block, Pass pass,
                            const float* tile, Prefetch& prefetch, float* levels = nullptr,
                            Shrink shrink = {}) {
  uint8_t* const codes = coded.codes + (block.begin >> 1);
  const int parity = block.begin & 1;
  with_segments(coded, block, [&](const auto segments) {
    for (int first = 0; first < segments.count; first += kLanes) {
      const int batch = lesser(segments.count - first, kLanes);
      Extents extents(tile, segments, first, batch, prefetch);
      for (int j = 0; coded.straddles && j < batch; ++j) {
        extents.exchange(coded.shared_extent(block, segments, first + j), j, pass);
      }
      if (pass == Pass::survey) continue;

      const auto exact = Range<Floats>::enclosing(extents.least, extents.most);
      const bool shrinks = kLevels && shrink.active();
      const auto stored = shrinks ? shrink.range(extents.least, extents.most, exact) : exact;
      const uint32_t usable = greater_mask(Ints{}, has_usable_inverse(stored));
      for (int j = 0; j < batch; ++j) {
        const auto encode = [&](auto code_of) {
          const Range<Floats> range = broadcast(stored, j);
          segments.for_each_vector(first + j, [&](int i, auto count) {
            Floats x = load(tile + i);
            if constexpr (kLevels) {
              const Floats level = nearest_level(x, broadcast(exact, j));
              store(levels + i, level, count);
              if (shrinks) x = scaled_level(level, shrink.kept, shrink.coarse);
            }
            store_codes(codes, parity + i, code_of(x, range), count);
          });
        };
        if (__builtin_expect(usable >> j & 1, 1)) {
          encode([](Floats x, const Range<Floats>& range) { return code_by_inverse(x, range); });
        } else {
          encode([](Floats x, const Range<Floats>& range) { return code_by_division(x, range); });
        }
        segments.pace(first + j, prefetch);
      }

      BFloat16 lo[kLanes], hi[kLanes];
      store(lo, stored.lo);
      store(hi, stored.hi);
      for_vectors(segments.starts_here(first) ? 0 : 1, batch, [&](int j, auto count) {
        memcpy(coded.lo + segments.first + first + j, lo + j, count * sizeof(BFloat16));
        memcpy(coded.hi + segments.first + first + j, hi + j, count * sizeof(BFloat16));
      });
    }
  });
}

}  // namespace cuda_tools::CT_BACKEND
