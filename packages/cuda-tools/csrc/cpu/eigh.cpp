// The eigendecomposition of a symmetric float32 matrix, on one thread: Householder reflections make
// it tridiagonal, and are then applied to the tridiagonal matrix's eigenvectors.
#include "common/backend.h"
#include "cpu/tridiagonal.h"

namespace cuda_tools::CT_BACKEND {
namespace {

class Reflections {
 public:
  // Row i of the strict lower triangle is padded with zeros to whole vectors. It is replaced by
  // the u of the reflection I - u u^T that clears it.
  Reflections(const Context& context, const EighArguments& args, float scale, double* diagonal)
      : size_(args.size), padded_(round_up(size_, 16)), diagonal_(diagonal), rows_(padded_) {
    float* next = zeros(context, triangle(padded_ + 16) + 3 * padded_);
    for (float** vector : {&none_, &pending_, &product_}) *vector = next, next += padded_;
    for (int i = 0; i < padded_; ++i) rows_[i] = next, next += round_up(i + 1, 16);
    for (int64_t i = 0; i < size_; ++i) {
      const float* const source = args.matrix + i * size_;
      for_vectors(0, i,
                  [&](int j, auto count) { store(rows_[i] + j, load(source + j, count) * scale); });
      diagonal[i] = source[i] * scale;
    }
  }

  // One pass over the rows finishes a reflection, as A - v w^T - w v^T, and begins the next.
  CT_FLATTEN void reduce_matrix(double* coupling) {
    const float* v = none_;
    for (int i = size_ - 1; i >= 0; --i) {
      float *const u = rows_[i], *const w = pending_, *const p = product_;
      for_vectors(0, i, [&](int j, auto count) {
        store(u + j, load(u + j) - load(w + j) * v[i] - load(v + j) * w[i], count);
      });
      diagonal_[i] -= 2.0 * v[i] * w[i];
      if (i == 0) break;
      coupling[i] = make_reflection(u, i);
      memset(p, 0, round_up(i, 16) * sizeof(float));
      for_row_groups<kTileRows / 2>(
          i, [&](int row, auto count) { pass_rows<count>(row, u, v, w, p); });
      const float half = static_cast<float>(dot(p, u, 0, i) / 2);
      for (int j = 0; j < i; j += kLanes) store(p + j, load(p + j) - load(u + j) * half);
      std::swap(pending_, product_);
      v = u;
    }
  }

  // Dot products between the reflections of a group, which let them be applied together.
  std::vector<float> overlaps() const {
    std::vector<float> overlaps(padded_ * kTileRows);
    for (int i = 0; i < padded_; ++i) {
      for (int first = i - i % kTileRows, j = first; j < i; ++j) {
        overlaps[i * kTileRows + j - first] = dot(rows_[i], rows_[j], 0, j);
      }
    }
    return overlaps;
  }

  // `strip` has `padded()` rows of kTileVectors vectors.
  [[gnu::noinline]] CT_FLATTEN void apply(float* strip, const float* overlaps) const {
    const auto at = [strip](int64_t row, int v) {
      return strip + (row * kTileVectors + v) * kLanes;
    };
    for (int first = 0; first < size_; first += kTileRows) {
      const float* const u = rows_[first];
      const int64_t stride = round_up(first + 1, 16), end = first + kTileRows - 1;
      ProductTile<> dots;
      for (int64_t i = 0; i < end; ++i) {
        dots.add([&](int r) { return u[r * stride + i]; }, [&](int v) { return load(at(i, v)); });
      }
      dots.for_each([&](Floats& dot, int r, int v) {
        dot = -dot;
#pragma GCC unroll 8
        for (int s = 0; s < r; ++s)
          dot -= dots.sums[s * kTileVectors + v] * overlaps[(first + r) * kTileRows + s];
      });
      for (int64_t i = 0; i < end; ++i) {
        Floats row[kTileVectors];
        dots.for_each([&](Floats dot, int r, int v) {
          row[v] = multiply_add(splat<Floats>(u[r * stride + i]), dot, r ? row[v] : load(at(i, v)));
          if (r == kTileRows - 1) store(at(i, v), row[v]);
        });
      }
    }
  }

  int padded() const { return padded_; }

 private:
  // Returns what is left of the row, in its last place.
  static CT_INLINE double make_reflection(float* u, int length) {
    const double last = u[length - 1], rest = dot(u, u, 0, length - 1);
    const double left = rest > 0x1p-100 ? -copysign(sqrt(last * last + rest), last) : last;
    const float scale = rest > 0x1p-100 ? 1 / sqrt(left * (left - last)) : 0;
    u[length - 1] = last - left;
    for (int j = 0; j < length; j += kLanes) store(u + j, load(u + j) * scale);
    return left;
  }

  template <int kCount>
  CT_INLINE void pass_rows(int first, const float* u, const float* v, const float* w,
                           float* p) const {
    float* const rows = rows_[first];
    const int64_t stride = round_up(first + 1, 16);
    float u_at[kCount], v_at[kCount], w_at[kCount];
    Floats sums[kCount] = {};
    for (int r = 0; r < kCount; ++r)
      u_at[r] = u[first + r], v_at[r] = -v[first + r], w_at[r] = -w[first + r];
    const auto pass = [&](int64_t j, bool at_diagonal) {
      const Floats us = load(u + j), vs = load(v + j), ws = load(w + j);
      Floats columns = load(p + j);
#pragma GCC unroll 4
      for (int r = 0; r < kCount; ++r) {
        Floats a = multiply_add(splat<Floats>(v_at[r]), ws, load(rows + r * stride + j));
        a = multiply_add(splat<Floats>(w_at[r]), vs, a);
        if (at_diagonal) a = first_lanes(a, static_cast<int>(first + r - j), Floats{});
        store(rows + r * stride + j, a);
        sums[r] = multiply_add(a, us, sums[r]);
        columns = multiply_add(a, splat<Floats>(u_at[r]), columns);
      }
      store(p + j, columns);
    };
    const int last = first - first % kLanes;
    for (int64_t j = 0; j < last; j += kLanes) pass(j, false);
    pass(last, true);
#pragma GCC unroll 4
    for (int r = 0; r < kCount; ++r) {
      const double diagonal = diagonal_[first + r] -= 2.0 * v_at[r] * w_at[r];
      p[first + r] += reduce(sums[r], kAdd) + static_cast<float>(diagonal) * u_at[r];
    }
  }

  const int size_, padded_;
  double* const diagonal_;
  std::vector<float*> rows_;
  float *none_, *pending_, *product_;
};

int32_t greatest_magnitude(const EighArguments& args) {
  Ints most{};
  for (int64_t i = 0; i < args.size; ++i) {
    for_vectors(0, i + 1, [&](int j, auto count) {
      most = greater(most, magnitude(load(args.matrix + i * args.size + j, count)));
    });
  }
  return reduce(most, kGreater);
}

}  // namespace

void eigh(const Context& context, const EighArguments& args) {
  constexpr int kStrip = kTileVectors * kLanes;
  const int64_t size = args.size, stride = spread_stride(size);
  const int32_t most = greatest_magnitude(args);
  if (most >= kInfinityBits) {
    std::fill_n(args.values, size, NAN);
    std::fill_n(args.vectors, size * size, NAN);
    return;
  }
  const float scale = ldexpf(1, std::clamp(127 - (most >> 23), -126, 126));
  std::vector<double> values(size), coupling(size);
  Reflections reflections(context, args, scale, values.data());
  reflections.reduce_matrix(coupling.data());

  float* const vectors = zeros(context, size * stride + kStrip);
  const int64_t work_length = (size + kTileRows) * size;
  float* const work = reinterpret_cast<float*>(context.allocate(2 * work_length * sizeof(float)));
  TridiagonalSolver(values.data(), coupling.data(), vectors, stride, work, work + work_length)
      .solve(0, size);

  std::vector<int> order(size);
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(), [&](int a, int b) { return values[a] < values[b]; });
  const std::vector<float> overlaps = reflections.overlaps();
  float* const strip = zeros(context, reflections.padded() * kStrip);
  for (int first = 0; first < size; first += kStrip) {
    const int width = lesser<int>(kStrip, size - first);
    for (int j = 0; j < width; ++j) {
      args.values[first + j] = values[order[first + j]] / scale;
      const float* const vector = vectors + order[first + j] * stride;
      for (int64_t i = 0; i < size; ++i) strip[i * kStrip + j] = vector[i];
    }
    reflections.apply(strip, overlaps.data());
    for (int64_t i = 0; i < size; ++i) {
      memcpy(args.vectors + i * size + first, strip + i * kStrip, width * sizeof(float));
    }
  }
}

}  // namespace cuda_tools::CT_BACKEND
