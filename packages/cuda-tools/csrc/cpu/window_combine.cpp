// The weighted sum of a window's rows, formed in a float64 tile and applied from there.
#include "cpu/blocks.h"
#include "cpu/doubles.h"
#include "cpu/prefetch.h"

namespace cuda_tools::CT_BACKEND {
namespace {

// Sparse rows are multiplied out about this many entries at a time, and then added one by one.
constexpr int kListedEntries = 256;

struct Layout {
  int64_t sums, terms, positions, staging, bytes;

  explicit Layout(const SparseRows& rows) {
    const int entries = kListedEntries + rows.kept + 2 * kLanes;
    Partition scratch;
    sums = scratch.take(2 * tile_bytes(rows.tiling.longest()));
    terms = scratch.take(entries * sizeof(double));
    positions = scratch.take(entries * sizeof(int32_t));
    staging = scratch.take(tile_bytes(rows.tiling.longest()));
    bytes = scratch.size();
  }
};

template <class T>
[[gnu::noinline]] CT_FLATTEN void add_dense_rows(const CombineArguments& args, const Block& block,
                                                 double* sums) {
  const int64_t k = block.length;
  for_row_groups<4>(args.filled, [&](int row, auto count) {
    const T* const values = static_cast<T*>(args.rows.values) + args.rows.start(block, row);
    double coefficients[count];
    memcpy(coefficients, args.coefficients + row, sizeof coefficients);
    for_doubles(0, k, [&](int i, auto tag) {
      using D = decltype(tag);
      if (i % 8 == 0) prefetch_next_rows<count>(values, k, i);
      D sum = load_as<D>(sums + i);
#pragma GCC unroll 4
      for (int r = 0; r < count; ++r) sum += load_as<D>(values + r * k + i) * coefficients[r];
      store_raw(sums + i, sum);
    });
  });
}

template <class T>
[[gnu::noinline]] CT_FLATTEN void add_sparse_rows(const CombineArguments& args, const Block& block,
                                                  double* sums, double* terms, int32_t* positions,
                                                  Stream weights) {
  const int k = args.rows.kept_in(block);
  const uint16_t* offsets = args.rows.offsets + args.rows.start(block);
  const T* values = static_cast<T*>(args.rows.values) + args.rows.start(block);
  const Ints last = Ints{} + (block.length - 1);
  for (int row = 0, listed; row < args.filled; offsets += listed, values += listed) {
    for (listed = 0; row < args.filled && listed < kListedEntries; ++row, listed += k) {
      // Whole vectors may run into the next rows, whose own turns overwrite the surplus.
      const int length = lesser(round_up(k, kDoubleLanes), (args.rows.rows - row) * k);
      const double coefficient = args.coefficients[row];
      for_doubles(listed, listed + length, [&](int j, auto tag) {
        store_raw(terms + j, load_as<decltype(tag)>(values + j) * coefficient);
      });
    }
    for_vectors(0, listed, [&](int j, auto count) {
      store_raw(positions + j,
                lesser(Ints(widen_shorts(load_raw<Shorts>(offsets + j, count))), last));
    });
    uintptr_t ahead = 0;
    for_fetched(
        listed, [positions](int64_t j) { return int64_t{positions[j]}; },
        [sums, terms](int64_t j, int64_t position) { sums[position] += terms[j]; },
        [&] {
          prefetch_line(reinterpret_cast<uintptr_t>(offsets + 1024) + ahead * 2);
          prefetch_line(reinterpret_cast<uintptr_t>(values + 1024) + ahead * sizeof(T));
          ahead += 8;
          weights.tick();
        });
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

void combine_block(const CombineArguments& args, const Block& block, const Layout& layout,
                   char* scratch) {
  double* const sums =
      args.vector ? args.vector + block.begin : reinterpret_cast<double*>(scratch + layout.sums);
  if (!args.vector) memset(sums, 0, block.length * sizeof(double));
  with_row_type(args.rows, [&](auto tag) {
    using T = decltype(tag);
    if (!args.rows.offsets) return add_dense_rows<T>(args, block, sums);
    Stream weights({sums, DType::float32, 0, {}, {}}, Block{}, 1);
    if (!args.vector) {
      const WeightPiece& piece = args.weights.at(block.begin + block.length / 2);
      weights = Stream(piece.view, args.weights.overlap(piece, block),
                       divide_up(args.filled * args.rows.kept_in(block), 8));
    }
    add_sparse_rows<T>(args, block, sums, reinterpret_cast<double*>(scratch + layout.terms),
                       reinterpret_cast<int32_t*>(scratch + layout.positions), weights);
  });
  if (args.vector) return;
  args.weights.for_each(block, [&](const WeightPiece& piece, const Block& part, int offset) {
    if (piece.view.data) descend(piece, part, sums + offset, scratch + layout.staging);
  });
}

}  // namespace

void window_combine(const Context& context, const CombineArguments& args) {
  const Tiling& tiling = args.rows.tiling;
  const Layout layout(args.rows);
  for_runs(context, tiling.count, layout.bytes, [&](int64_t first, int64_t last, char* scratch) {
    // The last runs come first, as the dot products have left them in the cache.
    for (int64_t index = tiling.count - last; index < tiling.count - first; ++index) {
      combine_block(args, tiling.block(index), layout, scratch);
    }
  });
}

}  // namespace cuda_tools::CT_BACKEND
