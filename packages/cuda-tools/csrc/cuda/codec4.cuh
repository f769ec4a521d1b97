// Decoding and encoding one block of a 4-bit coded vector.
#pragma once

#include "common/coded_vector.h"
#include "cuda/tiles.cuh"

namespace cuda_tools::CT_BACKEND {

// The codes of one or eight elements, with their bounds.
template <int kWidth>
struct CodePack {
  uint32_t codes;
  Bounds bounds;

  CT_DEVICE Pack<kWidth> levels() const {
    const float lo = widen(bounds.lo), step = step_between(lo, widen(bounds.hi));
    // Masking four codes at once leaves one byte permutation per code to make it a float.
    const uint32_t even = codes >> 4 & 0x0F0F0F0Fu, odd = codes & 0x0F0F0F0Fu;
    Pack<kWidth> pack;
#pragma unroll
    for (int j = 0; j < kWidth; ++j) {
      const uint32_t biased =
          __byte_perm(j % 2 ? odd : even, Lanes<float>::kFloorBias, 0x7440 + j / 2);
      pack.lane[j] = level_of(bit_cast<float>(biased) - 0x1p23f, step, lo);
    }
    return pack;
  }
};

class CodedBlock {
 public:
  CT_DEVICE CodedBlock(const CodedVector& coded, const Block& block, Pass pass)
      : coded_(coded),
        block_(block),
        pass_(pass),
        segments_(coded.segments(block)),
        codes_(coded.codes + (block.begin >> 1)),
        parity_(block.begin & 1) {}

  // Whether the block is made of aligned runs of 32 elements, each within one segment.
  CT_DEVICE bool has_whole_runs() const {
    const int sizes = segments_.size | segments_.shift | block_.length;
    return sizes % 32 == 0 && parity_ == 0 && is_aligned(codes_);
  }

  // Eight at a time needs `has_whole_runs`.
  template <int kWidth>
  CT_DEVICE CodePack<kWidth> fetch(int i) const {
    const int segment = coded_.segment_at(i + segments_.shift);
    const uint32_t codes = kWidth == 1 ? read_code(codes_, parity_ + i) << 4
                                       : *reinterpret_cast<const uint32_t*>(codes_ + (i >> 1));
    return {codes, coded_.old_bounds(block_, segments_, segment, pass_)};
  }

  // With kLevels, the level of each element goes to `levels`, and `shrink` applies.
  template <bool kLevels, bool kKnownWhole = false>
  CT_DEVICE void encode(Tile tile, Tile levels = {}, Shrink shrink = {}) const {
    if (kKnownWhole || has_whole_runs()) {
      encode_segments<32, kLevels>(tile, levels, shrink);
    } else {
      encode_segments<1, kLevels>(tile, levels, shrink);
    }
  }

 private:
  // A team of neighbouring threads takes each segment, so shuffles suffice to find its extent.
  template <int kWidth, bool kLevels>
  CT_DEVICE void encode_segments(Tile tile, Tile levels, Shrink shrink) const {
    const int units = segments_.size / greater(kWidth, 2);
    const int team_bits =
        (units >= 2) + (units >= 4) + (units >= 8) + (units >= 16) + (units >= 32);
    const int team = 1 << team_bits, member = thread_index() & (team - 1);
    for (int first = 0; first < segments_.count; first += kThreads >> team_bits) {
      const int segment = first + (thread_index() >> team_bits);
      const bool busy = segment < segments_.count;
      const int begin = busy ? segments_.begin(segment) : 0,
                end = busy ? segments_.end(segment) : 0;
      Extent extent = team_extent<kWidth>(tile, begin + member * kWidth, end, team);
      if (!busy) continue;
      Extent* const shared = coded_.shared_extent(block_, segments_, segment);
      if (pass_ == Pass::survey) {
        if (shared && member == 0) *shared = extent;
        continue;
      }
      if (shared) extent = *shared;

      const auto exact = Range<float>::enclosing(extent.least, extent.most);
      const bool shrinks = kLevels && shrink.active();
      const auto stored = shrinks ? shrink.range(extent.least, extent.most, exact) : exact;
      if (member == 0 && segments_.starts_here(segment)) {
        coded_.lo[segments_.first + segment] = {static_cast<uint16_t>(bits_of(stored.lo) >> 16)};
        coded_.hi[segments_.first + segment] = {static_cast<uint16_t>(bits_of(stored.hi) >> 16)};
      }
      const auto to_encode = [&](float x, float& level) {
        if constexpr (kLevels) level = nearest_level(x, exact);
        return shrinks ? scaled_level(level, shrink.kept, shrink.coarse) : x;
      };
      if (kWidth > 1 && has_usable_inverse(stored)) {
        for (int i = begin + member * 32; i < end; i += team * 32) {
          encode_run<kLevels>(tile, levels, i, stored, to_encode);
        }
      } else {
        // One thread writes both nibbles of a byte.
        for (int pair = begin - ((parity_ + begin) & 1) + 2 * member; pair < end;
             pair += 2 * team) {
#pragma unroll 1
          for (int i = greater(pair, begin); i < lesser(pair + 2, end); ++i) {
            float level = 0.0f;
            write_code(codes_, parity_ + i, code_by_division(to_encode(tile[i], level), stored));
            if constexpr (kLevels) levels[i] = level;
          }
        }
      }
    }
  }

  template <int kWidth>
  static CT_DEVICE Extent team_extent(Tile tile, int begin, int end, int team) {
    Extent extent{INFINITY, -INFINITY};
#pragma unroll 1
    for (int i = begin; i < end; i += team * kWidth) {
      const Pack<kWidth> pack = tile.load<kWidth>(i);
#pragma unroll
      for (float x : pack.lane) extent = {fminf(extent.least, x), fmaxf(extent.most, x)};
    }
#pragma unroll 1
    for (int distance = 1; distance < team; distance *= 2) {
      extent = extent.joined({__shfl_xor_sync(kWholeWarp, extent.least, distance),
                              __shfl_xor_sync(kWholeWarp, extent.most, distance)});
    }
    return extent;
  }

  template <bool kLevels, class ToEncode>
  CT_DEVICE void encode_run(Tile tile, Tile levels, int i, const Range<float>& range,
                            ToEncode&& to_encode) const {
    const auto word = [&](int first) {
      const Pack<8> pack = tile.load<8>(first);
      Pack<8> level{};
      // Horner's rule takes one instruction per code. The bits that `floor_small` leaves above
      // the codes add up to a constant.
      uint32_t codes = 0, surplus = 0;
#pragma unroll
      for (int place = 7; place >= 0; --place) {
        const int j = place ^ 1;
        codes = codes * 16 + code_by_inverse(to_encode(pack.lane[j], level.lane[j]), range);
        surplus = surplus * 16 + Lanes<float>::kFloorBias;
      }
      if constexpr (kLevels) levels.store(first, level);
      return codes - surplus;
    };
    store_quad(codes_ + (i >> 1), word(i), word(i + 8), word(i + 16), word(i + 24));
  }

  const CodedVector& coded_;
  const Block block_;
  const Pass pass_;
  const Segments segments_;
  uint8_t* const codes_;
  const int parity_;
};

}  // namespace cuda_tools::CT_BACKEND
