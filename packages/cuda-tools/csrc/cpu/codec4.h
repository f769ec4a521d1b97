// Decoding and encoding one block of a 4-bit coded vector.
#pragma once

#include "cpu/blocks.h"
#include "cpu/simd_codes.h"

namespace cuda_tools::CT_BACKEND {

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

constexpr int kPacked = kPackedVectors * kLanes;

// Stores code_at(position, count) for kPacked elements from position i on.
template <class CodeAt>
CT_INLINE void write_packed(int64_t i, uint8_t* bytes, CodeAt&& code_at) {
  Words wide[kPackedVectors];
#pragma GCC unroll 8
  for (int j = 0; j < kPackedVectors; ++j) wide[j] = code_at(i + j * kLanes, Whole{});
  pack_nibbles(wide, bytes);
}

// A block's segments, when all are whole and their size is known while compiling.
template <int kSize>
struct EvenSegments : Segments {
  CT_INLINE int begin(int segment) const { return segment * kSize; }

  template <class Body>
  CT_INLINE void for_each_vector(int segment, Body&& body) const {
#pragma GCC unroll 8
    for (int i = 0; i < kSize; i += kLanes) body(int64_t{segment} * kSize + i, Whole{});
  }

  // Stores code_at(i, count) for each vector.
  template <class CodeAt>
  CT_INLINE void write_codes(int segment, uint8_t* codes, CodeAt&& code_at) const {
    for (int part = 0; part < kSize; part += kPacked) {
      const int64_t i = int64_t{segment} * kSize + part;
      write_packed(i, codes + (i >> 1), code_at);
    }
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

  template <class CodeAt>
  CT_INLINE void write_codes(int segment, uint8_t* codes, CodeAt&& code_at) const {
    const auto write = [&](int64_t i, auto count) CT_INLINED {
      store_codes(codes, starts_odd + i, code_at(i, count), count);
    };
    int first = begin(segment);
    const int last = end(segment);
    if (segment == 0 && starts_odd) write(first++, 1);
    for (; first + kPacked <= last; first += kPacked) {
      write_packed(first, codes + ((starts_odd + first) >> 1), code_at);
    }
    for_vectors(first, last, write);
  }

  template <class Prefetch>
  CT_INLINE void pace(int segment, Prefetch& prefetch) const {
    for (int word = (begin(segment) + 63) / 64; word * 64 < end(segment); ++word) prefetch.tick();
  }
};

// Segments that begin and end at multiples of kStride, so that no vector is ragged.
struct AlignedSegments : AnySegments {
  static constexpr int kStride = 32;

  static CT_INLINE bool describe(const Segments& segments) {
    const int inner = segments.count > 1 ? segments.size | segments.shift : 0;
    return (inner | segments.length) % kStride == 0;
  }

  template <class Body>
  CT_INLINE void for_each_vector(int segment, Body&& body) const {
    const int64_t last = uint32_t(end(segment)) / kStride;
    int64_t part = uint32_t(begin(segment)) / kStride;
    do {
#pragma GCC unroll 8
      for (int i = 0; i < kStride; i += kLanes) body(part * kStride + i, Whole{});
    } while (++part < last);
  }
};

template <class Body>
CT_INLINE void with_segments(const CodedVector& coded, const Block& block, Body&& body) {
  const Segments segments = coded.segments(block);
  if (segments.size == 64 && !coded.straddles && block.length % 64 == 0) {
    body(EvenSegments<64>{segments});
  } else if (block.begin % 2 == 0 && AlignedSegments::describe(segments)) {
    body(AlignedSegments{{segments, false}});
  } else {
    body(AnySegments{segments, block.begin % 2 != 0});
  }
}

// Turns one segment's codes into levels rounded to T.
template <class T>
struct Decoder {
  Floats step, lo;

  CT_INLINE Floats compute(Words codes) const {
    const Floats level = level_of(Lanes<Floats>::from_nibble(codes), step, lo);
    return round_to<T>(is_float16<T> ? within_float16(level) : level);
  }

  // With sixteen lanes, all levels fit in a register, which the compiler fills once per segment.
  CT_INLINE Floats operator()(Words codes) const {
    return kLanes == 16 ? permute(compute(lane_numbers()), codes) : compute(codes);
  }
};

// Calls use(i, values, count) for each vector of the block, with the levels rounded to T.
template <class T, class Use>
CT_INLINE void decode_block(const CodedVector& coded, const Block& block, Pass pass, Use use) {
  const uint8_t* const codes = coded.codes + (block.begin >> 1);
  const int parity = block.begin & 1;
  with_segments(coded, block, [&](const auto segments) CT_INLINED {
    const auto decode = [&](int segment, float step, float lo) CT_INLINED {
      const Decoder<T> decoder{splat<Floats>(step), splat<Floats>(lo)};
      segments.for_each_vector(segment, [&](int64_t i, auto count) CT_INLINED {
        use(i, decoder(load_codes(codes, parity + i, count)), count);
      });
    };
    if (segments.continued) {
      const Bounds head = coded.old_bounds(block, segments, 0, pass);
      decode(0, step_between(widen(head.lo), widen(head.hi)), widen(head.lo));
    }
    for_vectors(segments.continued, segments.count, [&](int first, auto batch) CT_INLINED {
      const Floats lo = load(coded.lo + segments.first + first, batch);
      const Floats step = step_between(lo, load(coded.hi + segments.first + first, batch));
      for (int j = 0; j < batch; ++j) decode(first + j, step[j], lo[j]);
    });
  });
}

CT_INLINE Range<Floats> broadcast(const Range<Floats>& ranges, int lane) {
  return {splat<Floats>(ranges.lo[lane]), splat<Floats>(ranges.hi[lane]),
          splat<Floats>(ranges.step[lane]), splat<Floats>(ranges.inverse[lane])};
}

// Calls body(lane, its range in every lane, what finds a value's code) for the first ranges.
template <class Body>
CT_INLINE void for_coders(const Range<Floats>& ranges, int count, Body&& body) {
  const uint32_t usable = greater_mask(Ints{}, has_usable_inverse(ranges));
  for (int j = 0; j < count; ++j) {
    const Range<Floats> range = broadcast(ranges, j);
    if (__builtin_expect(usable >> j & 1, 1)) {
      body(j, range, [&](Floats x) { return code_by_inverse(x, range); });
    } else {
      body(j, range, [&](Floats x) { return code_by_division(x, range); });
    }
  }
}

// The extremes of up to kLanes segments, one in each lane.
struct Extents {
  Floats least, most;

  template <class Parts, class Prefetch>
  CT_INLINE void find(const float* tile, const Parts& segments, int first, int batch,
                      Prefetch& prefetch) {
    Floats lows[kLanes], highs[kLanes];
    for (int j = 0; j < batch; ++j) {
      Floats low{}, high{};
      bool started = false;
      segments.for_each_vector(first + j, [&](int64_t i, auto count) {
        const Floats x = first_lanes(load(tile + i), count, splat<Floats>(tile[i]));
        low = started ? lesser(low, x) : x;
        high = started ? greater(high, x) : x;
        started = true;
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
// element goes to `levels`, and `shrink` applies. Without, the tile is cleared, which costs nothing
// here and readies it for another use.
template <bool kLevels, class Prefetch>
CT_INLINE void encode_block(const CodedVector& coded, const Block& block, Pass pass, float* tile,
                            Prefetch& prefetch, float* levels = nullptr, Shrink shrink = {}) {
  uint8_t* const codes = coded.codes + (block.begin >> 1);
  const bool shrinks = kLevels && shrink.active();
  with_segments(coded, block, [&](const auto segments) CT_INLINED {
    const auto encode_batch = [&](int first, int batch, const Range<Floats>& exact,
                                  const Range<Floats>& stored) {
      // Two short loops overlap their steps better than one long one.
      if constexpr (kLevels) {
        for_coders(exact, batch, [&](int j, const Range<Floats>& range, auto code_of) CT_INLINED {
          segments.for_each_vector(first + j, [&](int64_t i, auto count) CT_INLINED {
            const Floats code = Lanes<Floats>::from_nibble(code_of(load(tile + i)));
            store(levels + i, level_of(code, range.step, range.lo), count);
          });
        });
      }
      const float* const source = shrinks ? levels : tile;
      for_coders(stored, batch, [&](int j, const Range<Floats>&, auto code_of) CT_INLINED {
        segments.write_codes(first + j, codes, [&](int64_t i, auto count) CT_INLINED {
          const Floats x = load(source + i);
          if constexpr (!kLevels) store(tile + i, Floats{}, count);
          return code_of(shrinks ? scaled_level(x, shrink.kept, shrink.coarse) : x);
        });
        segments.pace(first + j, prefetch);
      });

      const int skipped = !segments.starts_here(first);
      const auto store_bounds = [&](BFloat16* bounds, Floats x) {
        if (skipped) x = permute(x, lane_numbers() + 1);
        for_vectors(skipped, batch, [&](int j, auto count) {
          store(bounds + segments.first + first + j, x, count);
        });
      };
      store_bounds(coded.lo, stored.lo);
      store_bounds(coded.hi, stored.hi);
    };

    // The way from extents to a range is one long chain, so several batches go along it together.
    constexpr int kBatches = 64 / kLanes;
    for (int begin = 0; begin < segments.count; begin += kBatches * kLanes) {
      const auto for_batches = [&](auto body) {
        for (int b = 0, first = begin; b < kBatches && first < segments.count; ++b) {
          body(b, first, lesser(segments.count - first, kLanes));
          first += kLanes;
        }
      };
      Extents extents[kBatches];
      for_batches([&](int b, int first, int batch) {
        extents[b].find(tile, segments, first, batch, prefetch);
        for (int j = 0; coded.straddles && j < batch; ++j) {
          extents[b].exchange(coded.shared_extent(block, segments, first + j), j, pass);
        }
      });
      if (pass == Pass::survey) continue;
      Range<Floats> exact[kBatches], shrunk[kBatches];
      for_batches([&](int b, int, int) {
        const auto [least, most] = extents[b];
        exact[b] = Range<Floats>::enclosing(least, most);
        if (shrinks) shrunk[b] = shrink.range(least, most, exact[b]);
      });
      for_batches([&](int b, int first, int batch) {
        encode_batch(first, batch, exact[b], shrinks ? shrunk[b] : exact[b]);
      });
    }
  });
}

}  // namespace cuda_tools::CT_BACKEND
