// Products with packed symmetric blocks. Each stored entry is read once, for its row and its
// column.
#include <vector>

#include "cpu/blocks.h"
#include "cpu/doubles.h"
#include "cpu/prefetch.h"

namespace cuda_tools::CT_BACKEND {
namespace {

constexpr int kRows = 4;

// Some rows of a block. The cuts depend on its size alone, and so do the sums.
struct Strip {
  const PackedBlock* block;
  int begin, end;
  int earlier, later;  // how many strips of the block come before and after it
  int64_t scratch;     // where its sums are: one for each row of U, then one for each column
};

class Strips {
 public:
  explicit Strips(const PackedMatrix& matrix) {
    constexpr int64_t kLeastElements = 1 << 15, kMostStrips = 32;
    for (const PackedBlock* block = matrix.blocks; block < matrix.blocks + matrix.count; ++block) {
      const int count = lesser(divide_up(triangle(block->size), kLeastElements), kMostStrips);
      for (int i = 0, begin = 0, end; i < count; ++i, begin = end) {
        const int equal_area = static_cast<int>(ceil(block->size * sqrt((i + 1.0) / count)));
        end = lesser(round_up(equal_area, kRows), block->size);
        strips_.push_back({block, begin, end, i, count - 1 - i, scratch_length_});
        scratch_length_ += round_up(matrix.rank + end, 8);
      }
    }
  }

  int64_t scratch_length() const { return scratch_length_; }

  template <class Body>
  void for_each(const Context& context, Body&& body) const {
    for_runs(context, strips_.size(), 0, [&](int64_t first, int64_t last, char*) {
      for (int64_t i = first; i < last; ++i) body(strips_[i]);
    });
  }

 private:
  std::vector<Strip> strips_;
  int64_t scratch_length_ = 0;
};

template <int kCount>
CT_INLINE void multiply_rows(const PackedBlock& block, int first, const double* x, double* sums) {
  const double* rows[kCount];
  double at_row[kCount];
  for (int r = 0; r < kCount; ++r) rows[r] = block.row(first + r), at_row[r] = x[first + r];
  const auto term = [&](int r, int j, auto tag) {
    using D = decltype(tag);
    if (r == 0) {
      D columns = load_as<D>(sums + j);
#pragma GCC unroll 4
      for (int s = 0; s < kCount; ++s) columns += load_as<D>(rows[s] + j) * at_row[s];
      store_raw(sums + j, columns);
    }
    return load_as<D>(rows[r] + j) * load_as<D>(x + j);
  };
  add_sums<kCount>(0, first, sums + first, term, [&](int j) {
    // Near a row's end, this turns to the row that the next group reads in its place.
    constexpr int kAhead = 256;
    const int64_t ahead = j + kAhead + (j + kAhead > first ? (kCount - 1) * int64_t{first} : 0);
#pragma GCC unroll 4
    for (int r = 0; r < kCount; ++r)
      prefetch_line(reinterpret_cast<uintptr_t>(rows[r]) + 8 * ahead);
  });
  for (int r = 0; r < kCount; ++r) {
    for (int j = first; j < first + r; ++j) {
      sums[j] += rows[r][j] * at_row[r];
      sums[first + r] += rows[r][j] * x[j];
    }
    sums[first + r] += rows[r][first + r] * at_row[r];
  }
}

CT_FLATTEN void multiply_strip(const MatvecArguments& args, const Strip& strip, double* scratch) {
  const PackedMatrix& matrix = args.matrix;
  const double* const x = args.x + strip.block->start;
  double* const dots = scratch + strip.scratch;
  memset(dots, 0, (matrix.rank + strip.end) * sizeof(double));
  for (int r = 0; r < matrix.rank; ++r) {
    dots[r] = dot(matrix.low_rank_row(r, *strip.block), x, strip.begin, strip.end);
  }
  for_row_groups<kRows>(strip.end - strip.begin, [&](int row, auto count) {
    multiply_rows<count>(*strip.block, strip.begin + row, x, dots + matrix.rank);
  });
}

CT_FLATTEN void finish_strip(const MatvecArguments& args, const Strip& strip,
                             const double* scratch) {
  const PackedMatrix& matrix = args.matrix;
  double* const out = args.out + strip.block->start;
  const auto add = [&](const double* source, double factor) {
    for_doubles(strip.begin, strip.end, [&](int i, auto tag) {
      using D = decltype(tag);
      store_raw(out + i, load_as<D>(out + i) + load_as<D>(source + i) * factor);
    });
  };
  for (int s = 0; s <= strip.later; ++s) add(scratch + (&strip)[s].scratch + matrix.rank, 1);
  for (int r = 0; r < matrix.rank; ++r) {
    double sum = 0;
    for (int s = -strip.earlier; s <= strip.later; ++s) sum += scratch[(&strip)[s].scratch + r];
    add(matrix.low_rank_row(r, *strip.block), -sum);
  }
}

// kCount rows by kWidth values of D stay in registers while all of U passes.
template <int kCount, int kWidth, class D>
CT_INLINE void downdate_tile(const PackedMatrix& matrix, const PackedBlock& block, int row,
                             int column) {
  constexpr int kStep = sizeof(D) / sizeof(double);
  D tile[kCount * kWidth];
  const auto for_tile = [&](auto visit) {
#pragma GCC unroll 16
    for (int t = 0; t < kCount * kWidth; ++t) {
      visit(tile[t], row + t / kWidth, column + t % kWidth * kStep);
    }
  };
  for_tile([&](D& held, int i, int j) {
    held = load_as<D>(block.row(i) + j);
    prefetch_line(reinterpret_cast<uintptr_t>(block.row(i) + j) + 1024);
  });
  for (int r = 0; r < matrix.rank; ++r) {
    const double* const u = matrix.low_rank_row(r, block);
    for_tile([&](D& held, int i, int j) { held -= load_as<D>(u + j) * u[i]; });
  }
  for_tile([&](D held, int i, int j) { store_raw(block.row(i) + j, held); });
}

CT_FLATTEN void downdate_strip(const PackedMatrix matrix, const Strip& strip) {
  constexpr int kWidth = kLanes == 16 ? 4 : 2, kColumns = kWidth * kDoubleLanes;
  const PackedBlock block = *strip.block;
  for_row_groups<kRows>(strip.end - strip.begin, [&](int offset, auto count) {
    const int row = strip.begin + offset;
    int column = 0;
    for (; column + kColumns <= row; column += kColumns) {
      downdate_tile<count, kWidth, Doubles>(matrix, block, row, column);
    }
    for_doubles(column, row, [&](int j, auto tag) {
      downdate_tile<decltype(count)::value, 1, decltype(tag)>(matrix, block, row, j);
    });
    for (int i = row; i < row + count; ++i) {
      for (int j = row; j <= i; ++j) downdate_tile<1, 1, double>(matrix, block, i, j);
    }
  });
}

}  // namespace

void packed_matvec(const Context& context, const MatvecArguments& args) {
  const Strips strips(args.matrix);
  auto* const scratch =
      reinterpret_cast<double*>(context.allocate(strips.scratch_length() * sizeof(double)));
  strips.for_each(context, [&](const Strip& strip) { multiply_strip(args, strip, scratch); });
  strips.for_each(context, [&](const Strip& strip) { finish_strip(args, strip, scratch); });
}

void packed_downdate(const Context& context, const PackedMatrix& matrix) {
  Strips(matrix).for_each(context, [&](const Strip& strip) { downdate_strip(matrix, strip); });
}

CT_FLATTEN void kalman_update(const Context&, const KalmanArguments& given) {
  const KalmanArguments args = given;
  const KalmanGain gain =
      args.advance(dot(args.measurement, args.product, 0, static_cast<int>(args.length)));
  for (int64_t i = 0; i < args.length; ++i) args.apply(gain, i);
}

}  // namespace cuda_tools::CT_BACKEND
