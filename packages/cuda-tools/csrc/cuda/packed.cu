// Products with packed symmetric blocks. Each stored entry is read once, for its row and its
// column. Rows start at any multiple of eight bytes, so accesses are coalesced but single.
#include <vector>

#include "cuda/batch.cuh"

namespace cuda_tools::CT_BACKEND {
namespace {

// A block of threads takes one panel of rows by one chunk of columns.
constexpr int kPanel = 64, kColumns = 8, kChunk = kColumns * kThreads;

struct TiledBlock : PackedBlock {
  int64_t end;  // the number of tiles up to and including this block's
  int64_t scratch;

  CT_INLINE int panels() const { return divide_up(size, kPanel); }
  CT_INLINE int chunks() const { return divide_up(size, kChunk); }
  CT_INLINE int64_t tiles() const { return int64_t{panels()} * chunks(); }

  // Where partial sums lie: of rows by chunk, of columns by panel, and of U's rows by panel.
  CT_INLINE int64_t row_sums(int64_t chunk) const { return scratch + chunk * size; }
  CT_INLINE int64_t column_sums(int64_t panel) const { return row_sums(chunks() + panel); }
  CT_INLINE int64_t dots(int64_t r) const { return column_sums(panels()) + r * panels(); }
};

struct TiledArguments : MatvecArguments {
  const TiledBlock* blocks;
  int64_t tiles;
  double* sums;

  CT_INLINE int64_t operator[](int64_t i) const { return blocks[i].end; }

  // Calls body(block, panel, chunk) for this thread block's share of the tiles that hold entries.
  template <class Body>
  CT_DEVICE void for_tiles(Body&& body) const {
    for (int64_t tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
      const TiledBlock block = blocks[first_above(*this, matrix.count, tile)];
      const int64_t left = block.end - 1 - tile;
      const int panel = left / block.chunks(), chunk = left % block.chunks();
      if (chunk * kChunk <= panel * kPanel) body(block, panel, chunk);
      __syncthreads();  // the next tile reuses the scratch memory
    }
  }
};

// Returns the length of the partial sums.
int64_t cut_into_tiles(const Context& context, TiledArguments& args) {
  std::vector<TiledBlock> blocks;
  int64_t sums = 0;
  for (int64_t i = 0; i < args.matrix.count; ++i) {
    TiledBlock block{args.matrix.blocks[i], 0, sums};
    block.end = args.tiles += block.tiles();
    sums = block.dots(args.matrix.rank);
    blocks.push_back(block);
  }
  args.blocks = upload(context, blocks.data(), blocks.size());
  return sums;
}

CT_DEVICE void multiply_tile(const TiledArguments& args, const TiledBlock& block, int panel,
                             int chunk, double* by_warp) {
  constexpr int kInFlight = 2;
  const double* const x = args.x + block.start;
  const int top = panel * kPanel, bottom = lesser(top + kPanel, block.size);
  const int first = chunk * kChunk + thread_index();
  double at_column[kColumns], columns[kColumns] = {};
#pragma unroll
  for (int c = 0; c < kColumns; ++c) {
    at_column[c] = first + c * kThreads < bottom ? x[first + c * kThreads] : 0;
  }
#pragma unroll 1
  for (int row = top; row < bottom; row += kInFlight) {
    double entries[kInFlight][kColumns];
#pragma unroll
    for (int e = 0; e < kInFlight * kColumns; ++e) {
      const int i = row + e / kColumns, j = first + e % kColumns * kThreads;
      entries[e / kColumns][e % kColumns] = i < bottom && j <= i ? block.row(i)[j] : 0;
    }
#pragma unroll
    for (int r = 0; r < kInFlight; ++r) {
      const int i = lesser(row + r, bottom - 1);
      double sum = 0;
#pragma unroll
      for (int c = 0; c < kColumns; ++c) {
        sum = fma(entries[r][c], at_column[c], sum);
        if (first + c * kThreads != i) columns[c] = fma(entries[r][c], x[i], columns[c]);
      }
      sum = warp_sum(sum);
      if (lane_index() == 0) by_warp[warp_index() * kPanel + row + r - top] = sum;
    }
  }
#pragma unroll
  for (int c = 0; c < kColumns; ++c) {
    const int j = first + c * kThreads;
    if (j < bottom) args.sums[block.column_sums(panel) + j] = columns[c];
  }
  __syncthreads();
  for_threads(bottom - top, [&](int i) {
    double sum = 0;
    for (int warp = 0; warp < kWarps; ++warp) sum += by_warp[warp * kPanel + i];
    args.sums[block.row_sums(chunk) + top + i] = sum;
  });
  for (int r = warp_index(); chunk == 0 && r < args.matrix.rank; r += kWarps) {
    const double* const u = args.matrix.low_rank_row(r, block);
    double sum = 0;
    for (int i = top + lane_index(); i < bottom; i += kWarpSize) sum = fma(u[i], x[i], sum);
    sum = warp_sum(sum);
    if (lane_index() == 0) args.sums[block.dots(r) + panel] = sum;
  }
}

__global__ void __launch_bounds__(kThreads, 4)
    multiply_kernel(const __grid_constant__ TiledArguments args, Scratch scratch) {
  args.for_tiles([&](const TiledBlock& block, int panel, int chunk) {
    multiply_tile(args, block, panel, chunk, reinterpret_cast<double*>(scratch.get()));
  });
}

__global__ void __launch_bounds__(kThreads, 4)
    finish_kernel(const __grid_constant__ TiledArguments args, Scratch scratch) {
  double* const dots = reinterpret_cast<double*>(scratch.get());
  args.for_tiles([&](const TiledBlock& block, int panel, int chunk) {
    if (chunk > 0) return;
    for_threads(args.matrix.rank, [&](int r) {
      double sum = 0;
      for (int p = 0; p < block.panels(); ++p) sum += args.sums[block.dots(r) + p];
      dots[r] = sum;
    });
    __syncthreads();
    const int i = panel * kPanel + thread_index();
    if (thread_index() >= kPanel || i >= block.size) return;
    double sum = 0;
    for (int c = 0; c <= i / kChunk; ++c) sum += args.sums[block.row_sums(c) + i];
    for (int p = panel; p < block.panels(); ++p) sum += args.sums[block.column_sums(p) + i];
    for (int r = 0; r < args.matrix.rank; ++r)
      sum -= args.matrix.low_rank_row(r, block)[i] * dots[r];
    args.out[block.start + i] += sum;
  });
}

// Each thread holds a piece of a column while all of U passes.
__global__ void __launch_bounds__(kThreads, 4)
    downdate_kernel(const __grid_constant__ TiledArguments args, Scratch) {
  constexpr int kHeld = 16;
  args.for_tiles([&](const TiledBlock& block, int panel, int chunk) {
    const int bottom = lesser((panel + 1) * kPanel, block.size);
    const int right = lesser((chunk + 1) * kChunk, bottom);
    for (int top = panel * kPanel; top < bottom; top += kHeld) {
      for (int j = chunk * kChunk + thread_index(); j < right; j += kThreads) {
        double held[kHeld] = {};
        const auto for_held = [&](auto visit) {
#pragma unroll
          for (int h = 0; h < kHeld; ++h) {
            if (top + h < bottom && j <= top + h) visit(held[h], top + h);
          }
        };
        for_held([&](double& entry, int i) { entry = block.row(i)[j]; });
#pragma unroll 1
        for (int r = 0; r < args.matrix.rank; ++r) {
          const double* const u = args.matrix.low_rank_row(r, block);
          const double at_column = u[j];
          for_held([&](double& entry, int i) { entry -= at_column * u[i]; });
        }
        for_held([&](double entry, int i) { block.row(i)[j] = entry; });
      }
    }
  });
}

// Each block of threads sums a part of h . y, or applies the gain to one.
struct PartedArguments : KalmanArguments {
  static constexpr int kPart = 8 * kThreads;
  double* by_warp;
  KalmanGain* gain;

  template <class Body>
  CT_DEVICE void for_part(Body&& body) const {
    const int64_t first = int64_t{blockIdx.x} * kPart;
    for_threads<8>(lesser<int64_t>(kPart, length - first), [&](int i) { body(first + i); });
  }
};

__global__ void kalman_dot_kernel(const __grid_constant__ PartedArguments args, Scratch) {
  double sum = 0;
  args.for_part([&](int64_t i) { sum = fma(args.measurement[i], args.product[i], sum); });
  sum = warp_sum(sum);
  if (lane_index() == 0) args.by_warp[blockIdx.x * kWarps + warp_index()] = sum;
}

__global__ void kalman_gain_kernel(const __grid_constant__ PartedArguments args, Scratch) {
  if (warp_index() > 0) return;
  double sum = 0;
  for_strided<kWarpSize, 4>(lane_index(), kWarps * divide_up<int64_t>(args.length, args.kPart),
                            [&](int i) { sum += args.by_warp[i]; });
  sum = warp_sum(sum);
  if (lane_index() == 0) *args.gain = args.advance(sum);
}

__global__ void kalman_apply_kernel(const __grid_constant__ PartedArguments args, Scratch) {
  const KalmanGain gain = *args.gain;
  args.for_part([&](int64_t i) { args.apply(gain, i); });
}

}  // namespace

void packed_matvec(const Context& context, const MatvecArguments& given) {
  TiledArguments args{given, nullptr, 0, nullptr};
  const int64_t sums = cut_into_tiles(context, args);
  args.sums = reinterpret_cast<double*>(context.allocate(sums * sizeof(double)));
  const Launcher launcher(context, "packed_matvec");
  launcher.run(multiply_kernel, args, args.tiles, kWarps * kPanel * sizeof(double));
  launcher.run(finish_kernel, args, args.tiles, args.matrix.rank * sizeof(double));
}

void packed_downdate(const Context& context, const PackedMatrix& matrix) {
  TiledArguments args{{matrix, nullptr, nullptr}, nullptr, 0, nullptr};
  cut_into_tiles(context, args);
  Launcher(context, "packed_downdate").run(downdate_kernel, args, args.tiles, 0);
}

void kalman_update(const Context& context, const KalmanArguments& given) {
  const int64_t parts =
      greater<int64_t>(divide_up<int64_t>(given.length, PartedArguments::kPart), 1);
  auto* const gain = reinterpret_cast<KalmanGain*>(
      context.allocate(sizeof(KalmanGain) + parts * kWarps * sizeof(double)));
  const PartedArguments args{given, reinterpret_cast<double*>(gain + 1), gain};
  const Launcher launcher(context, "kalman_update");
  launcher.run(kalman_dot_kernel, args, parts, 0);
  launcher.run(kalman_gain_kernel, args, 1, 0);
  launcher.run(kalman_apply_kernel, args, parts, 0);
}

}  // namespace cuda_tools::CT_BACKEND
