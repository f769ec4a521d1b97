#include "cuda/launch.cuh"
#include "cuda/selection.cuh"

namespace cuda_tools::CT_BACKEND {
namespace {

template <bool kShared>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    block_topk_kernel(const __grid_constant__ TopKArguments args, Scratch scratch) {
  const SparseRows& rows = args.rows;
  const Tile tile{reinterpret_cast<float*>(scratch.get<kShared>())};
  for_blocks(rows.tiling, [&](const Block& block) {
    const Selector selector(tile, block.length, rows.kept_in(block), unused_bits(args.source.dtype),
                            scratch.get<kShared>() + Tile::bytes(block.length));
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

// Neighbours must ascend, unless they and their values are zeros in a row that ends in a zero.
__global__ void check_rows_kernel(const __grid_constant__ CheckArguments args, Scratch) {
  const SparseRows& rows = args.rows;
  for_blocks(rows.tiling, [&](const Block& block) {
    const int k = rows.kept_in(block), entries = rows.rows * k;
    const uint16_t* const offsets = rows.offsets + rows.start(block);
    const auto fetch = [&](int i) {
      return make_uint2(offsets[i], offsets[lesser(i + 1, entries - 1)]);
    };
    for_packs<1, 4>(entries, fetch, [&](int i, uint2 pair) {
      bool sound = static_cast<int>(pair.x) < block.length;
      if (pair.x >= pair.y && (i + 1) % k) {
        sound = pair.x == 0 && offsets[i / k * k + k - 1] == 0;
        with_dtype(rows.dtype, [&](auto tag) {
          const auto* values = static_cast<const decltype(tag)*>(rows.values) + rows.start(block);
          sound &= widen(values[i]) == 0 && widen(values[i + 1]) == 0;
        });
      }
      if (!sound) *args.sound = false;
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
  const Launcher launcher(context, "block_topk");
  const int64_t bytes = Tile::bytes(tiling.longest()) + Selector::scratch_bytes(args.rows.kept);
  launcher.run(
      launcher.fits_shared_memory(bytes) ? block_topk_kernel<true> : block_topk_kernel<false>, args,
      tiling.count, bytes);
}

void check_rows(const Context& context, const CheckArguments& args) {
  const Launcher launcher(context, "check_rows");
  const CheckArguments on_device{args.rows, reinterpret_cast<bool*>(context.allocate(1))};
  launcher.fill(on_device.sound, true, 1);
  launcher.run(check_rows_kernel, on_device, args.rows.tiling.count, 0);
  *args.sound &= launcher.wait_for(on_device.sound);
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
