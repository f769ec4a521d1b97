#include "cuda/launch.cuh"
#include "cuda/selection.cuh"

namespace cuda_tools::CT_BACKEND {
namespace {

__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    block_topk_kernel(const __grid_constant__ TopKArguments args, Scratch scratch) {
  const SparseRows& rows = args.rows;
  const Tile tile{reinterpret_cast<float*>(scratch.get())};
  for_blocks(rows.tiling, [&](const Block& block) {
    const Selector selector(tile, block.length, rows.kept_in(block), unused_bits(args.source.dtype),
                            scratch.get() + Tile::bytes(block.length));
    // All NaNs rank alike, whatever their payloads.
    read_tile(args.source, block, tile, [](float x) { return keep_nan(x); });
    selector.pad();
    __syncthreads();
    selector.survey();
    const int64_t start = rows.start(block, args.row);
    selector.select([&](int rank, int position) {
      rows.offsets[start + rank] = static_cast<uint16_t>(position);
      with_dtype(rows.dtype, [&](auto tag) {
        using T = decltype(tag);
        static_cast<T*>(rows.values)[start + rank] = narrow<T>(tile[position]);
      });
    });
  });
}

__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    gather_rows_kernel(const __grid_constant__ GatherArguments args, Scratch) {
  const SparseRows& rows = args.rows;
  for_blocks(rows.tiling, [&](const Block& block) {
    with_dtype(rows.dtype, [&](auto tag) {
      using T = decltype(tag);
      const uint16_t* const offsets = rows.offsets + rows.start(block);
      T* const values = static_cast<T*>(rows.values) + rows.start(block);
      const int entries = rows.rows * rows.kept_in(block);
      for_packs<1, 4>(
          entries,
          [&](int entry) {
            return args.source.at<T>(block.begin + clamp_offset(offsets[entry], block));
          },
          [&](int entry, T value) { values[entry] = value; });
    });
  });
}

__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    scatter_rows_kernel(const __grid_constant__ ScatterArguments args, Scratch scratch) {
  const SparseRows& rows = args.rows;
  const Tile tile{reinterpret_cast<float*>(scratch.get())};
  for_blocks(rows.tiling, [&](const Block& block) {
    // Rows are added one after another, so each would otherwise wait for its own loads.
    const int entries = lesser(rows.rows * rows.kept_in(block), kMaxBlockSize);
    prefetch(rows.offsets + rows.start(block), entries * 2);
    prefetch(static_cast<char*>(rows.values) + rows.start(block) * bytes_of(rows.dtype),
             entries * bytes_of(rows.dtype));
    read_tile(args.target, block, tile);
    with_dtype(rows.dtype, [&](auto tag) {
      const uint16_t* offsets = rows.offsets + rows.start(block);
      const auto* values = static_cast<const decltype(tag)*>(rows.values) + rows.start(block);
      const int k = rows.kept_in(block);
      // Positions within a row are distinct, so a barrier between rows replaces atomics. Only an
      // unfilled row repeats one, and its values are zero.
      for (int row = 0; row < rows.rows; ++row, offsets += k, values += k) {
        __syncthreads();
        for (int j = thread_index(); j < k; j += kThreads) {
          const float term = args.coefficients[row] * widen(values[j]);
          if (term != 0.0f) tile[clamp_offset(offsets[j], block)] += term;
        }
      }
    });
    __syncthreads();
    write_tile(args.target, block, tile);
  });
}

}  // namespace

void block_topk(const Context& context, const TopKArguments& args) {
  const Tiling& tiling = args.rows.tiling;
  Launcher(context, "block_topk")
      .run(block_topk_kernel, args, tiling.count,
           Tile::bytes(tiling.longest()) + Selector::scratch_bytes(args.rows.kept));
}

void gather_rows(const Context& context, const GatherArguments& args) {
  Launcher(context, "gather_rows").run(gather_rows_kernel, args, args.rows.tiling.count, 0);
}

void scatter_rows(const Context& context, const ScatterArguments& args) {
  const Tiling& tiling = args.rows.tiling;
  Launcher(context, "scatter_rows")
      .run(scatter_rows_kernel, args, tiling.count, Tile::bytes(tiling.longest()));
}

}  // namespace cuda_tools::CT_BACKEND
