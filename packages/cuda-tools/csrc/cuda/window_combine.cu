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
  for_dense_rows<T>(args.rows, block, args.filled, [&](int row, auto value) {
    const double coefficient = args.coefficients[row];
#pragma unroll
    for (int j = 0; j < kColumns; ++j) own[j] += value(j) * coefficient;
  });
  __syncthreads();
#pragma unroll
  for (int j = 0; j < kColumns; ++j) {
    if (dense_column<T>(j) < block.length) sums[dense_column<T>(j)] = own[j];
  }
  __syncthreads();
}

// All threads fetch entries, and then add them row by row. Positions within a row are distinct, so
// a barrier between rows replaces atomics. Only an unfilled row repeats one, and it holds zeros.
template <class T>
CT_DEVICE void add_sparse_rows(const CombineArguments& args, const Block& block, double* sums) {
  struct Entry {
    double coefficient;
    T value;
    uint16_t offset;
  };
  const int k = args.rows.kept_in(block), entries = args.filled * k;
  const uint16_t* const offsets = args.rows.offsets + args.rows.start(block);
  const T* const values = static_cast<T*>(args.rows.values) + args.rows.start(block);
  const auto fetch = [&](int i) {
    return i < entries ? Entry{args.coefficients[i / k], values[i], offsets[i]} : Entry{};
  };
  for_packs<1, 8>(round_up(entries, kThreads), fetch, [&](int i, const Entry& entry) {
    const double term = widen(entry.value) * entry.coefficient;
    const int first = i - thread_index(), end = lesser(first + kThreads, entries);
#pragma unroll 1
    for (int start = first / k * k; start < end; start += k) {
      if (i >= start && i < start + k && term != 0) sums[clamp_offset(entry.offset, block)] += term;
      __syncthreads();
    }
  });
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
