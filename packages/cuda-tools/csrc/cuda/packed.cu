// Products with packed symmetric blocks. Each stored entry is read once, for its row and its
// column. Rows start at any multiple of eight bytes, so accesses are coalesced but single.
#include <vector>

#include "cuda/batch.cuh"

namespace cuda_tools::CT_BACKEND {
namespace {

// A block of threads takes one panel of rows by one chunk of columns.
constexpr int kPanel = 64, kColumns = 4, kChunk = kColumns * kThreads;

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

// Four neighbouring lanes share the terms, and all get the sum.
template <class Term>
CT_DEVICE double sum_of_four(int first, int end, Term&& term) {
  double sum = strided_sum<4>(first + lane_index() % 4, end, term);
  sum += __shfl_xor_sync(kWholeWarp, sum, 1);
  return sum + __shfl_xor_sync(kWholeWarp, sum, 2);
}

CT_DEVICE void multiply_tile(const TiledArguments& args, const TiledBlock& block, int panel,
                             int chunk, double* by_warp) {
  constexpr int kInFlight = 4, kLanesEach = kWarpSize / kInFlight;
  const double* const x = args.x + block.start;
  const int top = panel * kPanel, bottom = lesser(top + kPanel, block.size);
  const int first = chunk * kChunk + thread_index();
  double at_column[kColumns], columns[kColumns] = {};
#pragma unroll
  for (int c = 0; c < kColumns; ++c) {
    at_column[c] = first + c * kThreads < bottom ? x[first + c * kThreads] : 0;
  }
  const double* next = block.row(top) + first;
#pragma unroll 1
  for (int row = top; row < bottom; row += kInFlight) {
    double entries[kInFlight][kColumns], at_row[kInFlight], sums[kInFlight] = {};
#pragma unroll
    for (int r = 0; r < kInFlight; ++r) {
      const int i = row + r, reach = i < bottom ? i - first : -1;
      at_row[r] = x[lesser(i, bottom - 1)];
#pragma unroll
      for (int c = 0; c < kColumns; ++c)
        entries[r][c] = c * kThreads <= reach ? next[c * kThreads] : 0;
      next += i + 1;
    }
#pragma unroll
    for (int e = 0; e < kInFlight * kColumns; ++e) {
      const int r = e / kColumns, c = e % kColumns;
      sums[r] = fma(entries[r][c], at_column[c], sums[r]);
      if (first + c * kThreads != row + r) columns[c] = fma(entries[r][c], at_row[r], columns[c]);
    }
    const double sum = warp_sums(sums);
    if (lane_index() % kLanesEach == 0) {
      by_warp[warp_index() * kPanel + row - top + lane_index() / kLanesEach] = sum;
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
}

// Four threads take each row of U.
CT_DEVICE void multiply_low_rank(const TiledArguments& args, const TiledBlock& block, int panel) {
  const int top = panel * kPanel, bottom = lesser(top + kPanel, block.size);
  for_threads(round_up(4 * args.matrix.rank, kWarpSize), [&](int thread) {
    const int r = lesser(thread / 4, args.matrix.rank - 1);
    const double *const u = args.matrix.low_rank_row(r, block), *const x = args.x + block.start;
    const double sum = sum_of_four(top, bottom, [&](int i) { return u[i] * x[i]; });
    if (thread == 4 * r) args.sums[block.dots(r) + panel] = sum;
  });
}

__global__ void __launch_bounds__(kThreads, 6)
    multiply_kernel(const __grid_constant__ TiledArguments args, Scratch scratch) {
  args.for_tiles([&](const TiledBlock& block, int panel, int chunk) {
    multiply_tile(args, block, panel, chunk, reinterpret_cast<double*>(scratch.get<true>()));
    if (chunk == panel * kPanel / kChunk) multiply_low_rank(args, block, panel);
  });
}

__global__ void __launch_bounds__(kThreads, 4)
    finish_kernel(const __grid_constant__ TiledArguments args, Scratch scratch) {
  double* const dots = reinterpret_cast<double*>(scratch.get());
  const int rank = args.matrix.rank;
  args.for_tiles([&](const TiledBlock& block, int panel, int chunk) {
    if (chunk > 0) return;
    for_threads(round_up(4 * rank, kWarpSize), [&](int thread) {
      const int r = lesser(thread / 4, rank - 1);
      const double sum =
          sum_of_four(0, block.panels(), [&](int p) { return args.sums[block.dots(r) + p]; });
      if (thread == 4 * r) dots[r] = sum;
    });
    __syncthreads();
    // Two threads take each row.
    const int own = panel * kPanel + thread_index() / 2, i = lesser(own, block.size - 1);
    const auto half_of = [&](int first, int end, auto term) {
      return strided_sum<2>(first + thread_index() % 2, end, term);
    };
    double sum =
        half_of(0, i / kChunk + 1, [&](int c) { return args.sums[block.row_sums(c) + i]; });
    sum +=
        half_of(panel, block.panels(), [&](int p) { return args.sums[block.column_sums(p) + i]; });
    sum -= half_of(0, rank, [&](int r) { return args.matrix.low_rank_row(r, block)[i] * dots[r]; });
    sum += __shfl_xor_sync(kWholeWarp, sum, 1);
    if (own == i && thread_index() % 2 == 0) args.out[block.start + i] += sum;
  });
}

constexpr int kRanksAtOnce = 32;
using LowRankColumn = double[kRanksAtOnce + 2];  // padded against bank conflicts

// Takes some rows of U off a tile. Their entries for the tile's rows are in shared memory, and each
// thread holds those for a column.
CT_DEVICE void downdate_tile(const PackedMatrix& matrix, const TiledBlock& block, int panel,
                             int chunk, int first_rank, LowRankColumn* at_rows) {
  constexpr int kInFlight = 8;
  const int top = panel * kPanel, bottom = lesser(top + kPanel, block.size);
  const auto low_rank = [&](int r, int i) {
    return first_rank + r < matrix.rank && i < bottom
               ? matrix.low_rank_row(first_rank + r, block)[i]
               : 0;
  };
  for_threads<8>(kRanksAtOnce * kPanel, [&](int n) {
    at_rows[n % kPanel][n / kPanel] = low_rank(n / kPanel, top + n % kPanel);
  });
  __syncthreads();
  const int right = lesser((chunk + 1) * kChunk, bottom);
  for (int j = chunk * kChunk + thread_index(); j < right; j += kThreads) {
    double at_column[kRanksAtOnce];
#pragma unroll
    for (int r = 0; r < kRanksAtOnce; ++r) at_column[r] = low_rank(r, j);
#pragma unroll 1
    for (int row = top; row < bottom; row += kInFlight) {
      double held[kInFlight] = {};
      const auto for_held = [&](auto visit) {
        double* entry = block.row(row) + j;
#pragma unroll
        for (int h = 0; h < kInFlight; entry += row + ++h) {
          if (row + h < bottom && j <= row + h) visit(held[h], *entry);
        }
      };
      for_held([](double& own, double stored) { own = stored; });
#pragma unroll
      for (int n = 0; n < kRanksAtOnce * kInFlight; ++n) {
        const int r = n / kInFlight, h = n % kInFlight;
        held[h] = fma(-at_column[r], at_rows[row - top + h][r], held[h]);
      }
      for_held([](double own, double& stored) { stored = own; });
    }
  }
  __syncthreads();
}

__global__ void __launch_bounds__(kThreads, 3)
    downdate_kernel(const __grid_constant__ TiledArguments args, Scratch scratch) {
  auto* const at_rows = reinterpret_cast<LowRankColumn*>(scratch.get<true>());
  args.for_tiles([&](const TiledBlock& block, int panel, int chunk) {
    for (int first = 0; first < args.matrix.rank; first += kRanksAtOnce) {
      downdate_tile(args.matrix, block, panel, chunk, first, at_rows);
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
  const int count = kWarps * divide_up<int64_t>(args.length, args.kPart);
  const double sum =
      warp_sum(strided_sum<kWarpSize>(lane_index(), count, [&](int i) { return args.by_warp[i]; }));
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
  Launcher(context, "packed_downdate")
      .run(downdate_kernel, args, args.tiles, kPanel * sizeof(LowRankColumn));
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
