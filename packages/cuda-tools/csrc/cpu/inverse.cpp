// The inverse of a positive definite float32 matrix A, on one thread. Elimination turns [A | I]
// into [R | W], where A = R^T R and W = R^-T, and the inverse is W^T W.
#include "common/backend.h"
#include "cpu/products.h"

namespace cuda_tools::CT_BACKEND {
namespace {

constexpr int kBand = 64;  // rows that share one read of those above them

struct Range {
  int64_t begin, end;
};

// Rows are padded, so that tiles may overshoot. What they write there is never used.
struct Square {
  int64_t stride;
  float* data;

  Square(const Context& context, int size)
      : stride(spread_stride(size + kTileVectors * kLanes)), data(zeros(context, size * stride)) {}

  CT_INLINE float* operator[](int64_t row) const { return data + row * stride; }
};

// target[i][j] -= the sum over k of left[k][i] * right[k][j]. A lower triangular `right` adds
// nothing above a column's own row.
[[gnu::noinline]] CT_FLATTEN void subtract_products(Square target, Range rows, Range columns,
                                                    Square left, Square right, Range terms,
                                                    bool right_is_lower) {
  for (int64_t j = columns.begin / kLanes * kLanes; j < columns.end; j += kTileVectors * kLanes) {
    const int64_t first = right_is_lower ? greater(terms.begin, j) : terms.begin;
    for (int64_t i = rows.begin; i < rows.end && first < terms.end; i += kTileRows) {
      ProductTile<> tile;
      for (int64_t k = first; k < terms.end; ++k) {
        tile.add([&](int r) { return left[k][i + r]; },
                 [&](int v) { return load(right[k] + j + v * kLanes); });
      }
      tile.for_each([&](Floats sum, int r, int v) {
        float* const entries = target[i + r] + j + v * kLanes;
        store(entries, load(entries) - sum);
      });
    }
  }
}

// Finishes row i against the earlier ones of its tile.
CT_INLINE void eliminate(Square matrix, Square factors, int64_t i, Range columns, float scale) {
  const int64_t top = i - i % kTileRows;
  for (int64_t j = columns.begin / kLanes * kLanes; j < columns.end; j += kLanes) {
    Floats row = load(matrix[i] + j);
    for (int64_t k = top; k < i; ++k) row -= load(matrix[k] + j) * factors[k][i];
    store(matrix[i] + j, row * scale);
  }
}

}  // namespace

CT_FLATTEN void invert(const Context& context, const InverseArguments& args) {
  const int64_t size = args.size, padded = round_up<int64_t>(size, kTileRows);
  const Square r(context, padded), w(context, padded);
  for (int64_t i = 0; i < padded; ++i) {
    r[i][i] = w[i][i] = 1;
    if (i < size) memcpy(r[i] + i, args.matrix + i * size + i, (size - i) * sizeof(float));
  }
  const auto subtract_earlier = [&](Range rows, Range terms) {
    subtract_products(r, rows, {rows.begin, padded}, r, r, terms, false);
    subtract_products(w, rows, {0, terms.end}, r, w, terms, true);
  };
  for (int64_t i = 0; i < padded; ++i) {
    if (i % kBand == 0) subtract_earlier({i, lesser(i + kBand, padded)}, {0, i});
    if (i % kTileRows == 0) subtract_earlier({i, i + kTileRows}, {i - i % kBand, i});
    float pivot = r[i][i];
    for (int64_t k = i - i % kTileRows; k < i; ++k) pivot -= r[k][i] * r[k][i];
    // The root of a pivot that is not positive spreads NaN through the result.
    const float scale = pivot > 0 ? 1 / sqrtf(pivot) : NAN;
    eliminate(r, r, i, {i, padded}, scale);
    eliminate(w, r, i, {0, i + 1}, scale);
  }

  memset(r.data, 0, padded * r.stride * sizeof(float));
  for (int64_t top = 0; top < padded; top += kBand) {
    const int64_t bottom = lesser(top + kBand, padded);
    subtract_products(r, {top, bottom}, {0, bottom}, w, w, {top, padded}, true);
  }
  for (int64_t i = 0; i < size; ++i) {
    for (int64_t j = 0; j <= i; ++j) args.triangle[triangle(i) + j] = -r[i][j];
  }
}

}  // namespace cuda_tools::CT_BACKEND
