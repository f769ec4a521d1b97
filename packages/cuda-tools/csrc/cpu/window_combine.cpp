// The weighted sum of a window's rows, formed in a float64 tile and applied from there.
#include "cpu/blocks.h"
#include "cpu/dense_rows.h"
#include "cpu/wide_tile.h"

namespace cuda_tools::CT_BACKEND {
namespace {

template <class T>
[[gnu::noinline]] CT_FLATTEN void add_dense_rows(const CombineArguments& args, const Block block,
                                                 double* sums, Stream weights) {
  for_dense_rows<T>(args.rows, block, args.filled, [&](const auto group) {
    double coefficients[group.count];
    for (int r = 0; r < group.count; ++r) coefficients[r] = args.coefficients[group.row(r)];
    for_doubles(0, block.length, [&](int i, auto tag) {
      using D = decltype(tag);
      group.prefetch(i, weights);
      D sum = load_as<D>(sums + i);
#pragma GCC unroll 8
      for (int r = 0; r < group.count; ++r) sum += group.template at<D>(r, i) * coefficients[r];
      store_raw(sums + i, sum);
    });
  });
}

// Positions within a row are distinct, so two can share an addition. Offsets are fetched a turn
// ahead, for the reason that `for_fetched` gives.
template <class T>
[[gnu::noinline]] CT_FLATTEN void add_sparse_rows(const CombineArguments& args, const Block& block,
                                                  const WideTile sums, Stream weights) {
  const int64_t k = args.rows.kept_in(block);
  const uint16_t* offsets = args.rows.offsets + args.rows.start(block);
  const T* values = static_cast<T*>(args.rows.values) + args.rows.start(block);
  const double* const coefficients = args.coefficients;
  for (int row = 0, filled = args.filled; row < filled; ++row, offsets += k, values += k) {
    const double coefficient = coefficients[row];
    int64_t j = 0;
    uint64_t next[2];
    const auto fetch = [&](int64_t first) {
      next[0] = sums.four(offsets + first), next[1] = sums.four(offsets + first + 4);
    };
    if (k >= 8) fetch(0);
    for (; j + 8 <= k; j += 8) {
      const uint64_t fours[2] = {next[0], next[1]};
      fetch(lesser(j + 8, k - 8));
      prefetch_line(reinterpret_cast<uintptr_t>(values + j) + 2048);
      prefetch_line(reinterpret_cast<uintptr_t>(offsets + j) + 1024);
      asm volatile("" ::: "memory");
#pragma GCC unroll 4
      for (int first = 0; first < 8; first += kDoubleLanes) {
        const Doubles terms = load_doubles(values + j + first) * coefficient;
#pragma GCC unroll 4
        for (int lane = 0, i = first; lane < kDoubleLanes; lane += 2, i += 2) {
          double &a = sums.at(fours[i / 4], i % 4), &b = sums.at(fours[i / 4], i % 4 + 1);
          const DoublePair sum = DoublePair{a, b} + pair_of(terms, lane / 2);
          a = sum[0], b = sum[1];
        }
      }
    }
    for (; j < k; ++j) sums.at(offsets[j]) += widen(values[j]) * coefficient;
    weights.tick();
  }
}

[[gnu::noinline]] CT_FLATTEN void descend(const WeightPiece& piece, const Block& part,
                                          const double* sums, void* staging) {
  const WeightRule step = piece.step;
  const float momentum = piece.momentum;
  float* const velocity = piece.velocity ? piece.velocity + part.begin : nullptr;
  const auto next_weights = [=](int i, auto count, const auto* weights) {
    Floats direction = load_narrowed(sums + i);
    if (velocity) {
      direction = next_velocity(load(velocity + i, count), direction, momentum);
      store(velocity + i, direction, count);
    }
    return moved(load(weights + i, count), direction, step);
  };
  write_block<true>(piece.view, part, staging, step.stochastic ? &step.key : nullptr, next_weights);
}

void combine_block(const CombineArguments& args, const Block& block, char* scratch) {
  const WideTile sums(scratch, block.length);
  sums.fill(args.vector ? args.vector + block.begin : nullptr);
  with_row_type(args.rows, [&](auto tag) {
    using T = decltype(tag);
    const WeightPiece none{}, &piece = args.vector ? none : args.weights.at(block.begin);
    const int ticks = args.rows.offsets ? args.filled : divide_up(block.length, 16);
    const Stream weights(piece.view, args.weights.overlap(piece, block), ticks);
    args.rows.offsets ? add_sparse_rows<T>(args, block, sums, weights)
                      : add_dense_rows<T>(args, block, sums.data(), weights);
  });
  if (args.vector) {
    memcpy(args.vector + block.begin, sums.data(), block.length * sizeof(double));
    return;
  }
  char* const staging = scratch + WideTile::bytes(block.length);
  args.weights.for_each(block, [&](const WeightPiece& piece, const Block& part, int offset) {
    if (piece.view.data) descend(piece, part, sums.data() + offset, staging);
  });
}

}  // namespace

void window_combine(const Context& context, const CombineArguments& args) {
  const Tiling& tiling = args.rows.tiling;
  const int64_t bytes = WideTile::bytes(tiling.longest()) + tile_bytes(tiling.longest());
  for_runs(context, tiling.count, bytes, [&](int64_t first, int64_t last, char* scratch) {
    // The last runs come first, as the dot products have left them in the cache.
    for (int64_t index = tiling.count - last; index < tiling.count - first; ++index) {
      combine_block(args, tiling.block(index), scratch);
    }
  });
}

}  // namespace cuda_tools::CT_BACKEND
