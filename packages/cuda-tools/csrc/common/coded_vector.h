// Where a 4-bit coded vector's quantization blocks lie within the blocks that kernels work on.
//
// A segment is the part of a quantization block inside one work block. When the quantization block
// size divides the work block size, segments are whole and one pass does everything. Otherwise a
// survey pass records the extremes of each work block's first and last segment, and a merge pass
// joins them, so that the main pass knows every range. That takes 20 bytes per work block.
#pragma once

#include "codec4.h"
#include "views.h"

namespace cuda_tools {

// With an odd block size, neighbours share a byte of codes, so odd blocks get a pass of their own.
enum class Pass : int32_t { survey, merge, main, odd_blocks };

struct Extent {
  float least, most;

  CT_INLINE Extent joined(Extent other) const {
    return {lesser(least, other.least), greater(most, other.most)};
  }
};

struct Bounds {
  BFloat16 lo, hi;
};

struct Edges {
  Extent head, tail;
  Bounds old_head;  // the block in which the head starts overwrites the stored ones
};

struct Segments {
  int64_t first;  // the quantization block of segment 0
  int32_t count;
  int32_t size;    // of a whole segment
  int32_t shift;   // by how much segment 0 is short of that
  int32_t length;  // of the work block
  bool continued;  // segment 0 starts in an earlier work block

  CT_INLINE int begin(int segment) const { return greater(segment * size - shift, 0); }
  CT_INLINE int end(int segment) const { return lesser((segment + 1) * size - shift, length); }
  CT_INLINE bool starts_here(int segment) const { return segment > 0 || !continued; }
};

// Element 2i is the high nibble of byte i.
CT_INLINE uint32_t read_code(const uint8_t* codes, int64_t position) {
  return codes[position >> 1] >> (position & 1 ? 0 : 4) & 15u;
}

CT_INLINE void write_code(uint8_t* codes, int64_t position, uint32_t code) {
  const int shift = position & 1 ? 0 : 4;
  uint8_t& byte = codes[position >> 1];
  byte = static_cast<uint8_t>((byte & ~(15u << shift)) | (code & 15u) << shift);
}

struct CodedVector {
  uint8_t* codes;
  BFloat16* lo;
  BFloat16* hi;
  Edges* edges;  // one per work block if `straddles`, else null
  int64_t quant_size;
  int32_t segment_size;
  int32_t segments_per_block;  // rounded down
  uint32_t segment_inverse;    // ceil(2^32 / segment_size)
  bool straddles;
  bool shares_bytes;

  static CT_INLINE CodedVector of(uint8_t* codes, BFloat16* lo, BFloat16* hi, int64_t quant_size,
                                  const Tiling& tiling) {
    const auto size = static_cast<int32_t>(lesser<int64_t>(quant_size, kMaxBlockSize));
    const bool several = tiling.count > 1;
    return {codes,
            lo,
            hi,
            nullptr,
            quant_size,
            size,
            tiling.size / size,
            static_cast<uint32_t>(divide_up<uint64_t>(uint64_t{1} << 32, size)),
            several && tiling.size % quant_size != 0,
            several && tiling.size % 2 != 0};
  }

  // The segment of the element `shifted - Segments::shift`, without a division.
  CT_INLINE int segment_at(int shifted) const {
    return static_cast<int>(uint64_t{shifted & ~1u} * segment_inverse >> 32);
  }

  CT_INLINE Segments segments(const Block& block) const {
    int64_t first = block.index * segments_per_block, phase = 0;
    if (straddles) {
      first = block.begin / quant_size;
      phase = block.begin - first * quant_size;
    }
    const auto shift = static_cast<int32_t>(greater<int64_t>(segment_size - quant_size + phase, 0));
    const int count = segment_at(shift + block.length - 1) + 1;
    return {first, count, segment_size, shift, block.length, phase != 0};
  }

  CT_INLINE bool takes_part(Pass pass, int64_t block_index) const {
    if (pass == Pass::survey || pass == Pass::merge) return straddles;
    return (shares_bytes && block_index % 2 != 0) == (pass == Pass::odd_blocks);
  }

  CT_INLINE Bounds bounds(int64_t quant_block) const { return {lo[quant_block], hi[quant_block]}; }

  // The bounds as they were before this call began to encode.
  CT_INLINE Bounds old_bounds(const Block& block, const Segments& segments, int segment,
                              Pass pass) const {
    const bool saved = edges && pass != Pass::survey && !segments.starts_here(segment);
    return saved ? edges[block.index].old_head : bounds(segments.first + segment);
  }

  // Where a segment's extent is exchanged with other work blocks, or null if it need not be.
  CT_INLINE Extent* shared_extent(const Block& block, const Segments& segments, int segment) const {
    if (!straddles) return nullptr;
    if (!segments.starts_here(segment)) return &edges[block.index].head;
    return segment == segments.count - 1 ? &edges[block.index].tail : nullptr;
  }

  // The merge pass, for the quantization block that starts in `block` and runs past its end.
  CT_INLINE void merge_edges(const Tiling& tiling, const Block& block) const {
    const Segments parts = segments(block);
    if (!parts.starts_here(parts.count - 1)) return;
    const int64_t quant_block = parts.first + parts.count - 1;
    const int64_t end = lesser((quant_block + 1) * quant_size, tiling.length);
    const int64_t last = (end - 1) / tiling.size;
    Extent whole = edges[block.index].tail;
    for (int64_t next = block.index + 1; next <= last; ++next) {
      whole = whole.joined(edges[next].head);
    }
    edges[block.index].tail = whole;
    for (int64_t next = block.index + 1; next <= last; ++next) {
      edges[next].head = whole;
      edges[next].old_head = bounds(quant_block);
    }
  }
};

}  // namespace cuda_tools
