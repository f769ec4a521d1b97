#include "cpu/prefetch.h"
#include "cpu/selection.h"

namespace cuda_tools::CT_BACKEND {

void block_topk(const Context& context, const TopKArguments& args) {
  const SparseRows& rows = args.rows;
  const int64_t bytes = tile_bytes(rows.tiling.longest());
  const int64_t scratch_bytes = bytes + Selector::scratch_bytes(rows.tiling.longest());
  for_blocks(
      context, rows.tiling, scratch_bytes, [&](const Block& block, char* scratch) CT_FLATTEN {
        float* const tile = reinterpret_cast<float*>(scratch);
        // All NaNs rank alike, whatever their payloads.
        read_tile(args.source, block, tile, scratch + bytes, [](Floats x) { return keep_nan(x); });
        Selector selector(tile, block.length, rows.kept_in(block), unused_bits(args.source.dtype),
                          scratch + bytes);
        NoPrefetch none;
        selector.survey(none);
        const int32_t* chosen = selector.select(none);
        with_dtype(rows.dtype, [&](auto tag) {
          write_row<decltype(tag)>(rows, block, args.row, tile, chosen);
        });
      });
}

void gather_rows(const Context& context, const GatherArguments& args) {
  const SparseRows& rows = args.rows;
  const int64_t bytes = tile_bytes(rows.tiling.longest());
  for_blocks(context, rows.tiling, bytes, [&](const Block& block, char* staging) CT_FLATTEN {
    with_dtype(rows.dtype, [&](auto tag) {
      using T = decltype(tag);
      const T* const source = open_block<T>(args.source, block, staging);
      const uint16_t* const offsets = rows.offsets + rows.start(block);
      T* const values = static_cast<T*>(rows.values) + rows.start(block);
      const int entries = rows.rows * rows.kept_in(block);
      Stream next(args.source, rows.tiling.block(block.index + 1), entries);
      // With few entries, most lines of the next block would not be needed.
      const bool dense = entries * 64 >= block.length * int{sizeof(T)};
      for (int entry = 0; entry < entries; ++entry) {
        memcpy(values + entry,
               static_cast<const void*>(source + clamp_offset(offsets[entry], block)), sizeof(T));
        if (dense) next.tick();
      }
    });
  });
}

void scatter_rows(const Context& context, const ScatterArguments& args) {
  const SparseRows& rows = args.rows;
  const int64_t bytes = tile_bytes(rows.tiling.longest());
  for_blocks(context, rows.tiling, 2 * bytes, [&](const Block& block, char* scratch) CT_FLATTEN {
    float* const tile = reinterpret_cast<float*>(scratch);
    read_tile(args.target, block, tile, scratch + bytes);
    with_dtype(rows.dtype, [&](auto tag) {
      const uint16_t* offsets = rows.offsets + rows.start(block);
      const auto* values = static_cast<const decltype(tag)*>(rows.values) + rows.start(block);
      const int k = rows.kept_in(block);
      for (int row = 0; row < rows.rows; ++row, offsets += k, values += k) {
        const float coefficient = args.coefficients[row];
        for (int j = 0; j < k; ++j) {
          tile[clamp_offset(offsets[j], block)] += coefficient * widen(values[j]);
        }
      }
    });
    write_tile(args.target, block, tile, scratch + bytes);
  });
}

}  // namespace cuda_tools::CT_BACKEND
