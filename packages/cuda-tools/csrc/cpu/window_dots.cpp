// Storing a gradient in a window, and the dot products with its rows, in one pass.
#include "cpu/dense_rows.h"
#include "cpu/selection.h"
#include "cpu/simd_set.h"
#include "cpu/wide_tile.h"

namespace cuda_tools::CT_BACKEND {
namespace {

constexpr int kMostParts = 128;

// A sparse row shares few positions with the others, so finding those first saves reading most
// values. It pays up to one shared position in this many.
constexpr int kEntriesPerMatch = 8;

struct Layout {
  int64_t tile, wide, spare, masks, matches, bytes;

  explicit Layout(const DotsArguments& args) {
    const int length = args.rows.tiling.longest();
    const int64_t entries = args.rows.offsets ? int64_t{args.filled} * args.rows.kept : 0;
    Partition scratch;
    tile = scratch.take(tile_bytes(length));
    wide = scratch.take(WideTile::bytes(length));
    spare = scratch.take(Selector::scratch_bytes(length));
    masks = scratch.take(entries / 8 + 16);
    matches = scratch.take(4 * (entries / kEntriesPerMatch + 4));
    bytes = scratch.size();
  }
};

template <class T>
class BlockDots {
 public:
  BlockDots(const DotsArguments& args, Block block, const Layout& layout, char* scratch,
            double* dots)
      : args_(args),
        block_(block),
        k_(args.rows.kept_in(block)),
        offsets_(args.rows.offsets ? args.rows.offsets + args.rows.start(block) : nullptr),
        values_(static_cast<T*>(args.rows.values) + args.rows.start(block)),
        tile_(reinterpret_cast<float*>(scratch + layout.tile)),
        wide_(scratch + layout.wide, block.length),
        spare_(scratch + layout.spare),
        masks_(reinterpret_cast<uint32_t*>(scratch + layout.masks)),
        matches_(reinterpret_cast<int32_t*>(scratch + layout.matches)),
        dots_(dots) {}

  // Returns how many gradient elements were not finite.
  int64_t run() const {
    if (args_.vector) {
      wide_.fill(args_.vector + block_.begin);
      offsets_ ? sparse_dots() : dense_dots();
      return 0;
    }
    if (!offsets_) {
      const int64_t non_finite = read_gradients<false>(values_ + args_.row * k_);
      widen_tile(tile_, block_.length, wide_.data());
      dense_dots();
      return non_finite;
    }
    T* const error = static_cast<T*>(args_.error) + block_.begin;
    const int64_t non_finite = read_gradients<true>(error);
    const int32_t* const chosen = select();
    for_fetched(
        k_, [chosen](int64_t j) { return chosen[j]; }, [error](int, int i) { error[i] = T{}; });
    if (PositionSet::kAtMostOneIn && k_ * PositionSet::kAtMostOneIn <= block_.length &&
        block_.length <= PositionSet::kSize && dots_of_matches(chosen)) {
      return non_finite;
    }
    wide_.fill(nullptr);
    for (int j = 0; j < k_; ++j) wide_.data()[chosen[j]] = tile_[chosen[j]];
    sparse_dots();
    return non_finite;
  }

 private:
  // Gives the tile and `stored` the gradient, added to what `stored` held if kAdded.
  template <bool kAdded>
  [[gnu::noinline]] CT_FLATTEN int64_t read_gradients(T* stored) const {
    Words non_finite{};
    args_.gradients.for_each(block_, [&](const Piece& piece, const Block& part, int offset) {
      float* const tile = tile_ + offset;
      T* const target = stored + offset;
      const auto read = [&](auto gradient) {
        for_vectors(0, part.length, [&](int i, auto count) {
          Floats x = stored_gradient<T>(gradient(i, count), non_finite);
          if (kAdded) x = round_to<T>(load(target + i, count) + x);
          store(tile + i, x);
          store(target + i, x, count);
        });
      };
      if (!piece.view.data) return read([](int, auto) { return Floats{}; });
      with_dtype(piece.view.dtype, [&](auto tag) {
        const auto* const source = open_block<decltype(tag)>(piece.view, part, spare_);
        read([source](int i, auto count) { return load(source + i, count); });
      });
    });
    return reduce(non_finite, kAdd);
  }

  CT_INLINE Block next_block() const {
    const Tiling& tiling = args_.rows.tiling;
    return tiling.block(lesser(block_.index + 1, tiling.count - 1));
  }

  CT_INLINE Stream next_gradient(int ticks) const {
    const Piece none{}, &piece = args_.vector ? none : args_.gradients.at(next_block().begin);
    return Stream(piece.view, args_.gradients.overlap(piece, next_block()), ticks);
  }

  [[gnu::noinline]] CT_FLATTEN const int32_t* select() const {
    const SparseRows& rows = args_.rows;
    const int ticks = 3 * divide_up(block_.length, 64);
    Prefetcher prefetch{next_gradient(ticks),
                        Stream({args_.error, rows.dtype, 0, {}, {}}, next_block(), ticks)};
    Selector selector(tile_, block_.length, k_, unused_bits(rows.dtype), spare_);
    selector.survey_tile(prefetch);
    const int32_t* const chosen = selector.select(prefetch);
    write_row<T>(rows, block_, args_.row, tile_, chosen);
    return chosen;
  }

  // Adds the same terms as `sparse_dots` in the same order, but for zeros. Declines if they are
  // many.
  [[gnu::noinline]] CT_FLATTEN bool dots_of_matches(const int32_t* chosen) const {
    const PositionSet set(chosen, k_);
    const int entries = args_.filled * k_, whole = entries / 32, most = entries / kEntriesPerMatch;
    const uint16_t* const offsets = offsets_;
    const T* const values = values_;
    uint32_t* const masks = masks_;
    uint16_t rest[32] = {};
    memcpy(rest, offsets + 32 * whole, entries % 32 * sizeof *rest);
    masks[whole] = set.candidates(rest) & ((1u << entries % 32) - 1);
    masks[whole + 1] = 0;
    int count = __builtin_popcount(masks[whole]);
    for (int word = 0; word < whole && count <= most; ++word) {
      prefetch_line(reinterpret_cast<uintptr_t>(offsets + 32 * word) + 2048);
      count += __builtin_popcount(masks[word] = set.candidates(offsets + 32 * word));
    }
    if (count > most) return false;

    NoPrefetch none;
    int32_t* const matches = matches_;
    list_bits(masks, whole / 2 + 1, matches, none);
    if (!PositionSet::kExact) {
      const auto fetch = [&](int64_t j) {
        return std::pair(matches[j], set.contains(offsets[matches[j]]));
      };
      for_fetched(std::exchange(count, 0), fetch, [&](int64_t, auto candidate) {
        matches[count] = candidate.first;
        count += candidate.second;
      });
    }
    for (int j = 0; j < count; ++j) prefetch_line(reinterpret_cast<uintptr_t>(values + matches[j]));
    for (int j = 0; j < count; ++j) {
      const uint32_t entry = matches[j];
      dots_[entry / k_] +=
          double{widen(values[entry])} * tile_[offsets[entry] % PositionSet::kSize];
    }
    return true;
  }

  [[gnu::noinline]] CT_FLATTEN void sparse_dots() const {
    const int64_t k = k_;
    const WideTile x = wide_;
    for_row_groups<4>(args_.filled, [&](int row, auto count) {
      const uint16_t* const offsets = offsets_ + row * k;
      const T* const values = values_ + row * k;
      double sums[count];
      for (int r = 0; r < count; ++r) sums[r] = dots_[row + r];
      int64_t j = 0;
      for (; j + 4 <= k; j += 4) {
        prefetch_line(reinterpret_cast<uintptr_t>(values + count * j) + 2048);
        prefetch_line(reinterpret_cast<uintptr_t>(offsets + count * j) + 1024);
#pragma GCC unroll 4
        for (int r = 0; r < count.value; ++r) {
          const uint64_t four = x.four(offsets + r * k + j);
#pragma GCC unroll 4
          for (int i = 0; i < 4; ++i) sums[r] += widen(values[r * k + j + i]) * x.at(four, i);
        }
      }
      for (; j < k; ++j) {
        for (int r = 0; r < count; ++r)
          sums[r] += widen(values[r * k + j]) * x.at(offsets[r * k + j]);
      }
      for (int r = 0; r < count; ++r) dots_[row + r] = sums[r];
    });
  }

  [[gnu::noinline]] CT_FLATTEN void dense_dots() const {
    const double* const x = wide_.data();
    Stream gradient = next_gradient(divide_up(k_, 16));
    for_dense_rows<T>(args_.rows, block_, args_.filled, [&](const auto group) {
      double sums[group.count] = {};
      add_sums<group.count>(
          0, k_, sums,
          [&](int r, int i, auto tag) {
            using D = decltype(tag);
            return group.template at<D>(r, i) * load_as<D>(x + i);
          },
          [&](int i) { group.prefetch(i, gradient); });
      for (int r = 0; r < group.count; ++r) dots_[group.row(r)] += sums[r];
    });
  }

  const DotsArguments& args_;
  const Block block_;
  const int k_;
  const uint16_t* const offsets_;
  T* const values_;
  float* const tile_;
  const WideTile wide_;
  char* const spare_;
  uint32_t* const masks_;
  int32_t* const matches_;
  double* const dots_;
};

}  // namespace

void window_dots(const Context& context, const DotsArguments& args) {
  const Tiling& tiling = args.rows.tiling;
  const Layout layout(args);
  const Parts parts(tiling.count, kMostParts);
  const int64_t stride = round_up(args.filled, 8);
  auto* const partial =
      reinterpret_cast<double*>(context.allocate(parts.count * stride * sizeof(double)));
  for_runs(context, parts.count, layout.bytes, [&](int64_t first, int64_t last, char* scratch) {
    int64_t non_finite = 0;
    for (int64_t part = first; part < last; ++part) {
      double* const dots = partial + part * stride;
      memset(dots, 0, stride * sizeof(double));
      for (int64_t index = parts.first_block(part); index < parts.first_block(part + 1); ++index) {
        with_row_type(args.rows, [&](auto tag) {
          non_finite +=
              BlockDots<decltype(tag)>(args, tiling.block(index), layout, scratch, dots).run();
        });
      }
    }
    if (non_finite) __atomic_fetch_add(args.non_finite, non_finite, __ATOMIC_RELAXED);
  });
  for (int64_t part = 0; part < parts.count; ++part) {
    for (int row = 0; row < args.filled; ++row) args.dots[row] += partial[part * stride + row];
  }
}

}  // namespace cuda_tools::CT_BACKEND
