// The weighted sum of a window's rows, formed in a float64 tile and applied from there.
#include "cuda/batch.cuh"
#include "cuda/dense_rows.cuh"

namespace cuda_tools::CT_BACKEND {
namespace {

template <class T>
CT_DEVICE void add_dense_rows(const CombineArguments& args, const Block& block, double* sums) {
  double own[kColumns];
#pragma unroll
  for (int j = 0; j < kColumns; ++j) own[j] = sums[lesser(dense_column<T>(j), block.length - 1)];
  for_dense_rows<T>(args.rows, block, args.filled, [&](int first, auto count, auto value) {
#pragma unroll
    for (int r = 0; r < decltype(count)::value; ++r) {
      const double coefficient = args.coefficients[first + r];
#pragma unroll
      for (int j = 0; j < kColumns; ++j) own[j] += value(r, j) * coefficient;
    }
  });
  __syncthreads();
#pragma unroll
  for (int j = 0; j < kColumns; ++j) {
    if (dense_column<T>(j) < block.length) sums[dense_column<T>(j)] = own[j];
  }
  __syncthreads();
}

// Some consecutive runs of a block's entries, in a warp's registers. A run lies within one row, so
// its positions are distinct. Only an unfilled row repeats one, and it holds zeros.
template <class T>
class Runs {
 public:
  static constexpr int kCount = 8, kPerLane = 2, kLength = kPerLane * kWarpSize;

  CT_DEVICE void fetch(const CombineArguments& args, const Block& block, int first) {
    const int k = args.rows.kept_in(block), per_row = divide_up(k, kLength);
    const uint16_t* const offsets = args.rows.offsets + args.rows.start(block);
    const T* const values = static_cast<T*>(args.rows.values) + args.rows.start(block);
    int row = first / per_row, start = first % per_row * kLength;
#pragma unroll
    for (int run = 0; run < kCount; ++run) {
      coefficients_[run] = args.coefficients[lesser(row, args.filled - 1)];
#pragma unroll
      for (int j = 0; j < kPerLane; ++j) {
        const int entry = start + j * kWarpSize + lane_index();
        const bool exists = row < args.filled && entry < k;
        offsets_[run][j] = exists ? offsets[row * k + entry] : kAbsent;
        values_[run][j] = exists ? word_at(values + (row * k + entry)) : 0;
      }
      start += kLength;
      if (start >= k) start = 0, ++row;
    }
  }

  CT_DEVICE void add_to(double* sums, const Block& block) const {
#pragma unroll
    for (int run = 0; run < kCount; ++run) {
      double terms[kPerLane], old[kPerLane];
      const auto sum = [&](int j) -> double& {
        return sums[clamp_offset(offsets_[run][j], block)];
      };
#pragma unroll
      for (int j = 0; j < kPerLane; ++j) {
        terms[j] = bit_cast<float>(values_[run][j] << (32 - 8 * sizeof(T))) * coefficients_[run];
        if (offsets_[run][j] == kAbsent) terms[j] = 0;
        old[j] = terms[j] != 0 ? sum(j) : 0;
      }
#pragma unroll
      for (int j = 0; j < kPerLane; ++j) {
        if (terms[j] != 0) sum(j) = old[j] + terms[j];
      }
      __syncwarp();
    }
  }

 private:
  static constexpr uint32_t kAbsent = ~0u;

  // Each load has a register to itself, as packing two would wait for them.
  static CT_DEVICE uint32_t word_at(const float* value) { return bits_of(*value); }
  static CT_DEVICE uint32_t word_at(const BFloat16* value) { return value->bits; }

  double coefficients_[kCount];
  uint32_t offsets_[kCount][kPerLane], values_[kCount][kPerLane];
};

// Rows are added in order, without atomics. So the warps take turns: one adds its runs while the
// loads of the others are under way.
template <class T>
CT_DEVICE void add_sparse_rows(const CombineArguments& args, const Block& block, double* sums) {
  const int runs = args.filled * divide_up(args.rows.kept_in(block), Runs<T>::kLength);
  Runs<T> own;
  own.fetch(args, block, warp_index() * own.kCount);
#pragma unroll 1
  for (int turn = 0; turn * own.kCount < runs; ++turn) {
    const bool adds = turn % kWarps == warp_index();
    if (adds) own.add_to(sums, block);
    __syncthreads();
    if (adds) own.fetch(args, block, (turn + kWarps) * own.kCount);
  }
}

// Tensors start anywhere in a block, so accesses are coalesced but single.
CT_DEVICE void descend(const WeightPiece& piece, const Block& part, const double* sums) {
  const WeightRule step = piece.step;
  const float momentum = piece.momentum;
  float* const velocity = piece.velocity ? piece.velocity + part.begin : nullptr;
  with_dtype(piece.view.dtype, [&](auto tag) {
    using W = decltype(tag);
    const auto move = [&](auto in_flight, auto weight) {
      for_packs<1, decltype(in_flight)::value>(
          part.length,
          [&](int i) { return make_float2(widen(*weight(i)), velocity ? velocity[i] : 0.0f); },
          [&](int i, float2 old) {
            float direction = static_cast<float>(sums[i]);
            if (velocity) velocity[i] = direction = next_velocity(old.y, direction, momentum);
            float next = moved(old.x, direction, step);
            if (is_bfloat16<W> && step.stochastic) {
              next = round_bfloat16_stochastically(
                  next, random_bits16(step.key, static_cast<uint32_t>(part.begin + i)));
            }
            *weight(i) = narrow<W>(next);
          });
    };
    if (!piece.view.contiguous()) {
      return move(Width<1>{}, [&](int i) { return &piece.view.at<W>(part.begin + i); });
    }
    W* const weights = static_cast<W*>(piece.view.data) + part.begin;
    move(Width<8>{}, [weights](int i) { return weights + i; });
  });
}

template <class T, bool kSparse>
__global__ void __launch_bounds__(kThreads, kSparse ? 6 : 5)
    combine_kernel(const __grid_constant__ CombineArguments args, Scratch scratch) {
  double* const sums = reinterpret_cast<double*>(scratch.get());
  for_blocks(args.rows.tiling, [&](const Block& block) {
    double* const vector = args.vector ? args.vector + block.begin : nullptr;
    for_threads<4>(block.length, [&](int i) { sums[i] = vector ? vector[i] : 0; });
    __syncthreads();
    kSparse ? add_sparse_rows<T>(args, block, sums) : add_dense_rows<T>(args, block, sums);
    if (vector) return for_threads<4>(block.length, [&](int i) { vector[i] = sums[i]; });
    args.weights.for_each(block, [&](const WeightPiece& piece, const Block& part, int offset) {
      if (piece.view.data) descend(piece, part, sums + offset);
    });
  });
}

}  // namespace

void window_combine(const Context& context, const CombineArguments& given) {
  CombineArguments args = given;
  if (!args.vector) args.weights.pieces = upload(context, args.weights.pieces, args.weights.count);
  const SparseRows& rows = args.rows;
  const bool wide = rows.dtype == DType::float32;
  Launcher(context, "window_combine")
      .run(rows.offsets ? (wide ? combine_kernel<float, true> : combine_kernel<BFloat16, true>)
                        : (wide ? combine_kernel<float, false> : combine_kernel<BFloat16, false>),
           args, rows.tiling.count, rows.tiling.longest() * sizeof(double));
}

}  // namespace cuda_tools::CT_BACKEND
