// Storing a gradient in a window, and the dot products with its rows, in one pass.
#include "cuda/batch.cuh"
#include "cuda/dense_rows.cuh"
#include "cuda/selection.cuh"

namespace cuda_tools::CT_BACKEND {
namespace {

constexpr int kMostParts = 2048;

struct PartArguments : DotsArguments {
  Parts parts;
  double* partial;  // [part][row]
  int64_t spare_offset;
};

// Gives the tile and `stored` the gradient, added to what `stored` held if kAdded. Tensors start
// anywhere in a block, so accesses are coalesced but single.
template <bool kAdded, class T>
CT_DEVICE void read_gradients(const DotsArguments& args, const Block& block, T* stored, Tile tile) {
  uint32_t non_finite = 0;
  args.gradients.for_each(block, [&](const Piece& piece, const Block& part, int offset) {
    const auto read = [&](auto in_flight, auto gradient) {
      for_packs<1, decltype(in_flight)::value>(
          part.length,
          [&](int i) { return make_float2(gradient(i), kAdded ? widen(stored[offset + i]) : 0); },
          [&](int i, float2 fetched) {
            float x = stored_gradient<T>(fetched.x, non_finite);
            if (kAdded) x = round_to<T>(fetched.y + x);
            tile[offset + i] = x;
            stored[offset + i] = narrow<T>(x);
          });
    };
    if (!piece.view.data) return read(Width<1>{}, [](int) { return 0.0f; });
    with_dtype(piece.view.dtype, [&](auto tag) {
      using G = decltype(tag);
      if (!piece.view.contiguous()) {
        return read(Width<1>{}, [&](int i) { return widen(piece.view.at<G>(part.begin + i)); });
      }
      const G* const source = static_cast<G*>(piece.view.data) + part.begin;
      read(Width<8>{}, [source](int i) { return widen(source[i]); });
    });
  });
  add_to_counter(args.non_finite, non_finite);
}

// Moves the largest elements from the error to the new row, and leaves only them in the tile.
template <class T>
CT_DEVICE void push_sparse_row(const DotsArguments& args, const Block& block, Tile tile,
                               char* spare) {
  const SparseRows& rows = args.rows;
  T* const error = static_cast<T*>(args.error) + block.begin;
  uint16_t* const offsets = rows.offsets + rows.start(block, args.row);
  T* const values = static_cast<T*>(rows.values) + rows.start(block, args.row);
  const Selector selector(tile, block.length, rows.kept_in(block), unused_bits(rows.dtype), spare);
  read_gradients<true>(args, block, error, tile);
  selector.pad();
  __syncthreads();
  selector.survey();
  selector.select([&](int rank, int position) {
    offsets[rank] = static_cast<uint16_t>(position);
    values[rank] = narrow<T>(tile[position]);
    error[position] = T{};
  });
  __syncthreads();
  tile.clear(block.length);
  __syncthreads();
  for_threads(rows.kept_in(block), [&](int j) { tile[offsets[j]] = widen(values[j]); });
  __syncthreads();
}

// A sparse row shares few positions with the others. So all threads mark the entries that meet a
// non-zero of x, eight at a time, and then each adds the marked terms of a row.
template <class T, class Vector>
CT_DEVICE void sparse_dots(const DotsArguments& args, const Block& block, Vector x, uint32_t* marks,
                           double* dots) {
  const int k = args.rows.kept_in(block);
  const uint16_t* offsets = args.rows.offsets + args.rows.start(block);
  // Entries are counted from the aligned address before the first.
  const int skipped = reinterpret_cast<uintptr_t>(offsets) % 16 / 2;
  const int end = skipped + args.filled * k, packed_end = end / 8 * 8,
            packed_begin = skipped ? 8 : 0;
  const T* const values = static_cast<T*>(args.rows.values) + args.rows.start(block) - skipped;
  offsets -= skipped;
  uint8_t* const mark_bytes = reinterpret_cast<uint8_t*>(marks);
  for_packs<8, 4>(
      packed_end - packed_begin,
      [&](int i) { return *reinterpret_cast<const uint4*>(offsets + packed_begin + i); },
      [&](int i, uint4 pack) {
        const uint32_t pairs[] = {pack.x, pack.y, pack.z, pack.w};
        uint32_t met = 0;
#pragma unroll
        for (int j = 0; j < 8; ++j) {
          if (x[clamp_offset(pairs[j / 2] >> j % 2 * 16, block)] != 0) met |= 1 << j;
        }
        if (met) prefetch_sector(values + packed_begin + i);
        mark_bytes[(packed_begin + i) / 8] = met;
      });
  // Marking too many does no harm.
  if (thread_index() == 0 && skipped) mark_bytes[0] = 0xFF;
  if (thread_index() == 0) mark_bytes[packed_end / 8] = 0xFF;
  __syncthreads();
  for_threads(args.filled, [&](int row) {
    double sum = dots[row];
    for (int first = skipped + row * k, last = first + k; first < last; first = (first | 31) + 1) {
      uint32_t word = marks[first / 32] >> first % 32 & positions_below(last, first);
      for (; word; word &= word - 1) {
        const int entry = first + __ffs(word) - 1;
        sum += double{widen(values[entry])} * x[clamp_offset(offsets[entry], block)];
      }
    }
    dots[row] = sum;
  });
}

template <class T, bool kShared>
__global__ void __launch_bounds__(kThreads, 6)
    sparse_dots_kernel(const __grid_constant__ PartArguments args, Scratch scratch) {
  const Tile tile{reinterpret_cast<float*>(scratch.get<kShared>())};
  char* const spare = scratch.get<kShared>() + args.spare_offset;
  uint32_t* const marks = reinterpret_cast<uint32_t*>(spare);
  for (int64_t part = blockIdx.x; part < args.parts.count; part += gridDim.x) {
    double* const dots = args.partial + part * args.filled;
    for_threads(args.filled, [&](int row) { dots[row] = 0; });
    const int64_t end = args.parts.first_block(part + 1);
    for (int64_t index = args.parts.first_block(part); index < end; ++index) {
      const Block block = args.rows.tiling.block(index);
      if (args.vector) {
        sparse_dots<T>(args, block, args.vector + block.begin, marks, dots);
      } else {
        push_sparse_row<T>(args, block, tile, spare);
        sparse_dots<T>(args, block, tile, marks, dots);
      }
      __syncthreads();
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads, 4)
    dense_dots_kernel(const __grid_constant__ PartArguments args, Scratch scratch) {
  const Tile tile{reinterpret_cast<float*>(scratch.get())};
  double* const by_warp = reinterpret_cast<double*>(scratch.get() + args.spare_offset);
  double* const sums = by_warp + warp_index() * args.filled;
  for (int64_t part = blockIdx.x; part < args.parts.count; part += gridDim.x) {
    for_threads(kWarps * args.filled, [&](int i) { by_warp[i] = 0; });
    const int64_t end = args.parts.first_block(part + 1);
    for (int64_t index = args.parts.first_block(part); index < end; ++index) {
      const Block block = args.rows.tiling.block(index);
      T* const newest = static_cast<T*>(args.rows.values) + args.rows.start(block, args.row);
      if (!args.vector) read_gradients<false>(args, block, newest, tile);
      __syncthreads();
      double x[kColumns];
#pragma unroll
      for (int j = 0; j < kColumns; ++j) {
        const int column = dense_column<T>(j);
        x[j] = column >= block.length ? 0.0
               : args.vector          ? args.vector[block.begin + column]
                                      : tile[column];
      }
      for_dense_rows<T>(args.rows, block, args.filled, [&](int first, auto count, auto value) {
        constexpr int kRows = decltype(count)::value, kLanesEach = kWarpSize / kRows;
        double own[kRows] = {};
#pragma unroll
        for (int i = 0; i < kRows * kColumns; ++i) {
          const int r = i / kColumns, j = i % kColumns;
          own[r] = fma(value(r, j), x[j], own[r]);
        }
        const double sum = warp_sums(own);
        if (lane_index() % kLanesEach == 0) sums[first + lane_index() / kLanesEach] += sum;
      });
      __syncthreads();
    }
    for_threads(args.filled, [&](int row) {
      double sum = 0;
      for (int warp = 0; warp < kWarps; ++warp) sum += by_warp[warp * args.filled + row];
      args.partial[part * args.filled + row] = sum;
    });
    __syncthreads();
  }
}

__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    add_parts_kernel(const __grid_constant__ PartArguments args, Scratch scratch) {
  const auto partial = [&](int64_t part) { return args.partial[part * args.filled + blockIdx.x]; };
  const double sum = block_sum(strided_sum<kThreads>(thread_index(), args.parts.count, partial),
                               reinterpret_cast<double*>(scratch.get<true>()));
  if (thread_index() == 0) args.dots[blockIdx.x] += sum;
}

}  // namespace

void window_dots(const Context& context, const DotsArguments& dots) {
  const SparseRows& rows = dots.rows;
  const Parts parts(rows.tiling.count, kMostParts);
  PartArguments args{
      dots, parts,
      reinterpret_cast<double*>(context.allocate(parts.count * dots.filled * sizeof(double))),
      Tile::bytes(rows.tiling.longest())};
  if (!args.vector) {
    args.gradients.pieces = upload(context, dots.gradients.pieces, dots.gradients.count);
  }
  const int64_t marks = 4 * divide_up(args.filled * rows.kept + 8, 32);
  const int64_t spare = rows.offsets ? greater(Selector::scratch_bytes(rows.kept), marks)
                                     : kWarps * args.filled * int64_t{sizeof(double)};
  const Launcher launcher(context, "window_dots");
  const int64_t bytes = args.spare_offset + round_up<int64_t>(spare, 16);
  const auto kernel_for = [&](auto tag) {
    using T = decltype(tag);
    if (!rows.offsets) return dense_dots_kernel<T>;
    return launcher.fits_shared_memory(bytes) ? sparse_dots_kernel<T, true>
                                              : sparse_dots_kernel<T, false>;
  };
  launcher.run(rows.dtype == DType::float32 ? kernel_for(float{}) : kernel_for(BFloat16{}), args,
               parts.count, bytes);
  launcher.run(add_parts_kernel, args, args.filled, kWarps * sizeof(double));
}

}  // namespace cuda_tools::CT_BACKEND
