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
        selector.survey_tile(none);
        const int32_t* chosen = selector.select(none);
        with_dtype(rows.dtype, [&](auto tag) {
          write_row<decltype(tag)>(rows, block, args.row, tile, chosen);
        });
      });
}

static bool is_unwritten(const SparseRows& rows, int64_t start, int length) {
  bool zeros = true;
  with_dtype(rows.dtype, [&](auto tag) {
    const auto* const values = static_cast<const decltype(tag)*>(rows.values) + start;
    for_vectors(0, length, [&](int j, auto count) {
      const Words offsets = widen_shorts(load_raw<Shorts>(rows.offsets + start + j, count));
      zeros &= !greater_mask(magnitude(load(values + j, count)) | Ints(offsets), Ints{});
    });
  });
  return zeros;
}

// How many of `pairs` pairs of neighbours do not ascend.
static CT_INLINE int count_descents(const uint16_t* offsets, int pairs) {
  int descents = 0;
  for (int j = 0; j < pairs; ++j) descents += offsets[j] >= offsets[j + 1];
  return descents;
}

static bool is_sound(const SparseRows& rows, const Block& block) {
  const int k = rows.kept_in(block);
  const uint16_t* const offsets = rows.offsets + rows.start(block);
  // One long loop is quicker than one for each row, so descents between rows are taken off after.
  int descents = count_descents(offsets, rows.rows * k - 1), largest = 0;
  for (int end = k; end <= rows.rows * k; end += k) {
    largest = greater<int>(largest, offsets[end - 1]);
    descents -= end < rows.rows * k && offsets[end - 1] >= offsets[end];
  }
  for (int row = rows.rows - 1; row >= 0 && descents > 0; --row) {
    if (is_unwritten(rows, rows.start(block, row), k)) descents -= k - 1;
  }
  return descents == 0 && largest < block.length;
}

void check_rows(const Context& context, const CheckArguments& args) {
  for_blocks(context, args.rows.tiling, 0, [&](const Block& block, char*) {
    if (!is_sound(args.rows, block)) __atomic_store_n(args.sound, false, __ATOMIC_RELAXED);
  });
}

// Calls visit(entry, position) for some of a block's entries, and prefetches the next block's.
template <class Visit>
static CT_INLINE void for_entries(const SparseRows& rows, const Block& block, const DenseView& view,
                                  int first, int end, Visit visit) {
  const uint16_t* const offsets = rows.offsets + rows.start(block);
  // A short vector is in a cache already, and the last block may have fewer entries.
  const bool ahead =
      view.contiguous() && rows.tiling.length > 1 << 20 && block.index + 2 < rows.tiling.count;
  const int64_t next = int64_t{rows.rows} * rows.kept;
  const size_t size = bytes_of(view.dtype);
  const uintptr_t base =
      reinterpret_cast<uintptr_t>(view.data) + (block.begin + block.length) * size;
  const auto walk = [&](auto prefetches) {
    const auto fetch = [&](int64_t j) {
      if (prefetches) prefetch_line(base + offsets[next + first + j] * size);
      return clamp_offset(offsets[first + j], block);
    };
    for_fetched(end - first, fetch, [&](int64_t j, int64_t at) { visit(first + j, at); });
  };
  ahead ? walk(std::true_type{}) : walk(std::false_type{});
}

void gather_rows(const Context& context, const GatherArguments& args) {
  const SparseRows& rows = args.rows;
  const int64_t bytes = tile_bytes(rows.tiling.longest());
  for_blocks(context, rows.tiling, bytes, [&](const Block block, char* staging) CT_FLATTEN {
    with_dtype(rows.dtype, [&](auto tag) {
      using T = decltype(tag);
      const T* const source = open_block<T>(args.source, block, staging);
      T* const values = static_cast<T*>(rows.values) + rows.start(block);
      for_entries(rows, block, args.source, 0, rows.rows * rows.kept_in(block),
                  [=](int64_t entry, int64_t position) {
                    memcpy(values + entry, static_cast<const void*>(source + position), sizeof(T));
                  });
    });
  });
}

void scatter_rows(const Context& context, const ScatterArguments& args) {
  const SparseRows& rows = args.rows;
  const int64_t bytes = tile_bytes(rows.tiling.longest());
  for_blocks(context, rows.tiling, 2 * bytes, [&](const Block block, char* scratch) CT_FLATTEN {
    float* const direct = in_place(args.target, block);
    float* const sums = direct ? direct : reinterpret_cast<float*>(scratch);
    if (!direct) read_tile(args.target, block, sums, scratch + bytes);
    with_dtype(rows.dtype, [&](auto tag) {
      const auto* const values = static_cast<const decltype(tag)*>(rows.values) + rows.start(block);
      for (int row = 0, k = rows.kept_in(block); row < rows.rows; ++row) {
        const float coefficient = args.coefficients[row];
        for_entries(
            rows, block, args.target, row * k, (row + 1) * k, [=](int64_t entry, int64_t position) {
              store_raw(sums + position,
                        load_raw<float>(sums + position) + coefficient * widen(values[entry]));
            });
      }
    });
    if (!direct) write_tile(args.target, block, sums, scratch + bytes);
  });
}

}  // namespace cuda_tools::CT_BACKEND
