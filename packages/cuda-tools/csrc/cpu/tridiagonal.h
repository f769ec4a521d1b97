// The eigenvectors of a symmetric tridiagonal matrix, by divide and conquer (Cuppen, 1981).
//
// Vectors are float32. The secular equation is solved in float64, which keeps them orthogonal
// without the usual correction of its weights.
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "cpu/doubles.h"
#include "cpu/products.h"

namespace cuda_tools::CT_BACKEND {

// The roots of 1 / rho + sum of z[k]^2 / (d[k] - x), for ascending d, a vector of them at a time.
struct SecularEquation {
  const double *d, *z;
  int count;
  double rho;

  // Each root is held as an offset from its nearer pole, to which it may be very close.
  struct Roots {
    Doubles origin, offset;
  };

  // The iteration is Li's middle way (1993), within a bracket.
  CT_INLINE Roots solve(int first) const {
    Doubles number, left, right;
    for (int lane = 0; lane < kDoubleLanes; ++lane) {
      const int j = lesser(first + lane, count - 1);
      number[lane] = j, left[lane] = d[j], right[lane] = j + 1 < count ? d[j + 1] : d[j] + 2 * rho;
    }
    const auto outermost = number == count - 1.0;
    Roots roots{left, (right - left) / 2};
    Doubles low{}, high = right - left;
    auto settled = number < 0.0;
    for (int turn = 0; turn < 100; ++turn) {
      Doubles f = Doubles{} + 1 / rho, slope{}, left_slope{};
      for (int k = 0; k < count; ++k) {
        const Doubles ratio = z[k] / (d[k] - roots.origin - roots.offset);
        f += ratio * z[k];
        slope += ratio * ratio;
        left_slope = number == double(k) ? slope : left_slope;
      }
      if (turn == 0) {
        const auto nearer_right = (f < 0.0) & ~outermost;
        roots = {nearer_right ? right : left, nearer_right ? -roots.offset : roots.offset};
        high = nearer_right ? Doubles{} : high;
      }
      low = f < 0.0 ? roots.offset : low, high = f < 0.0 ? high : roots.offset;
      const Doubles p = left - roots.origin - roots.offset, q = right - roots.origin - roots.offset;
      const Doubles c = f - p * left_slope - q * (slope - left_slope);
      const Doubles a = (p + q) * f - p * q * slope, b = p * q * f;
      Doubles root = a * a - 4 * b * c;
      for (int lane = 0; lane < kDoubleLanes; ++lane) root[lane] = sqrt(fabs(root[lane]));
      const Doubles step = outermost ? p * f / c
                           : a > 0.0 ? 2 * b / (a + root)
                                     : (a - root) / (2 * c);
      const Doubles next = roots.offset + step;
      const auto tiny = step * step <= 1e-16 * roots.offset * roots.offset;
      const auto usable = tiny | ((next > low) & (next < high));
      roots.offset = settled ? roots.offset : usable ? next : (low + high) / 2;
      settled |= tiny;
      bool all = true;
      for (int lane = 0; lane < kDoubleLanes; ++lane) all &= settled[lane] != 0;
      if (all) break;
    }
    return roots;
  }

  // Writes the roots' unit eigenvectors as columns of a matrix with kTileRows of them.
  CT_INLINE void write_vectors(const Roots& roots, float* columns) const {
    const auto component = [&](int k) { return z[k] / (d[k] - roots.origin - roots.offset); };
    Doubles scale{};
    for (int k = 0; k < count; ++k) scale += component(k) * component(k);
    for (int lane = 0; lane < kDoubleLanes; ++lane) scale[lane] = 1 / sqrt(scale[lane]);
    for (int k = 0; k < count; ++k) {
      store_raw(columns + k * kTileRows, __builtin_convertvector(component(k) * scale, HalfFloats));
    }
  }
};

class TridiagonalSolver {
 public:
  // `diagonal` becomes the eigenvalues, in no order, and coupling[i] joins i - 1 and i. `vectors`
  // starts as zeros, may be read a tile past its rows' ends, and gets an eigenvector in each row.
  // The two work arrays have room for size + kTileRows rows of `size` floats.
  TridiagonalSolver(double* diagonal, const double* coupling, float* vectors, int64_t stride,
                    float* mixtures, float* products)
      : values_(diagonal),
        coupling_(coupling),
        vectors_(vectors),
        stride_(stride),
        mixtures_(mixtures),
        products_(products) {}

  void solve(int begin, int end) {
    if (end - begin == 1) {
      row(begin)[begin] = 1;
      return;
    }
    const int middle = (begin + end) / 2;
    values_[middle - 1] -= fabs(coupling_[middle]), values_[middle] -= fabs(coupling_[middle]);
    solve(begin, middle);
    solve(middle, end);
    deflate(begin, middle, end);
    merge(begin, middle, end);
  }

 private:
  struct Pole {
    int row;
    int halves;  // a bit for each half of the columns in which the row is not zero
    double weight;
  };

  CT_INLINE float* row(int i) const { return vectors_ + i * stride_; }

  // Lists the eigenpairs that the coupling changes by more than rounding, in ascending order.
  void deflate(int begin, int middle, int end) {
    const double rho = 2 * fabs(coupling_[middle]), sign = coupling_[middle] < 0 ? -1 : 1;
    double scale = rho;
    poles_.clear();
    for (int i = begin; i < end; ++i) {
      const double weight = i < middle ? row(i)[middle - 1] : sign * row(i)[middle];
      poles_.push_back({i, i < middle ? 1 : 2, weight * sqrt(0.5)});
      scale = greater(scale, fabs(values_[i]));
    }
    std::sort(poles_.begin(), poles_.end(),
              [&](const Pole& a, const Pole& b) { return values_[a.row] < values_[b.row]; });
    const double tolerance = greater(0x1p-24 * scale, 0x1p-60);
    size_t kept = 0;
    for (Pole pole : poles_) {
      if (rho * fabs(pole.weight) <= tolerance) continue;
      if (kept > 0 && absorbs(pole, poles_[kept - 1], tolerance, begin, end)) --kept;
      poles_[kept++] = pole;
    }
    poles_.resize(kept);
  }

  // Rotates a nearly equal pair so that `pole` has all their weight.
  bool absorbs(Pole& pole, const Pole& lower, double tolerance, int begin, int end) const {
    double &low = values_[lower.row], &high = values_[pole.row];
    const double square = pole.weight * pole.weight + lower.weight * lower.weight, gap = high - low;
    if (fabs(gap * pole.weight * lower.weight) > tolerance * square) return false;
    const double weight = sqrt(square), c = pole.weight / weight, s = lower.weight / weight;
    float *const a = row(lower.row), *const b = row(pole.row);
    for_vectors(begin, end, [&](int j, auto count) {
      const Floats x = load(a + j), y = load(b + j);
      store(a + j, x * float(c) - y * float(s), count);
      store(b + j, y * float(c) + x * float(s), count);
    });
    low += gap * s * s, high -= gap * s * s;
    pole.weight = weight, pole.halves |= lower.halves;
    return true;
  }

  CT_FLATTEN void merge(int begin, int middle, int end) {
    const int count = poles_.size(), length = end - begin;
    d_.clear(), z_.clear();
    for (const Pole& pole : poles_) d_.push_back(values_[pole.row]), z_.push_back(pole.weight);
    const SecularEquation equation{d_.data(), z_.data(), count, 2 * fabs(coupling_[middle])};
    for (int64_t j = 0; j < round_up(count, kTileRows); j += kDoubleLanes) {
      const SecularEquation::Roots roots = equation.solve(j);
      equation.write_vectors(roots, mixtures_ + j / kTileRows * kTileRows * count + j % kTileRows);
      for (int lane = 0; lane < kDoubleLanes && j + lane < count; ++lane) {
        values_[poles_[j + lane].row] = roots.origin[lane] + roots.offset[lane];
      }
    }
    mix(1, begin, middle, products_, length);
    mix(2, middle, end, products_ + (middle - begin), length);
    for (int64_t j = 0; j < count; ++j) {
      memcpy(row(poles_[j].row) + begin, products_ + j * length, length * sizeof(float));
    }
  }

  // Forms one half of the columns of the new eigenvectors, from the old ones that reach it.
  CT_INLINE void mix(int half, int begin, int end, float* products, int64_t stride) {
    const int64_t count = poles_.size();
    terms_.clear();
    for (int64_t k = 0; k < count; ++k) {
      if (poles_[k].halves & half) terms_.emplace_back(k * kTileRows, row(poles_[k].row));
    }
    for (int column = begin; column < end; column += kTileVectors * kLanes) {
      for (int64_t j = 0; j < count; j += kTileRows) {
        const float* const mixture = mixtures_ + j * count;
        ProductTile<> tile;
        for (const auto& term : terms_) {
          tile.add([&](int r) { return mixture[term.first + r]; },
                   [&](int v) { return load(term.second + column + v * kLanes); });
        }
        tile.for_each([&](Floats sum, int r, int v) {
          const int first = column + v * kLanes;
          float* const target = products + (j + r) * stride + (first - begin);
          if (first + kLanes <= end) return store(target, sum);
          if (first < end) store(target, sum, end - first);
        });
      }
    }
  }

  double* const values_;
  const double* const coupling_;
  float* const vectors_;
  const int64_t stride_;
  float *const mixtures_, *const products_;
  std::vector<Pole> poles_;
  std::vector<double> d_, z_;
  std::vector<std::pair<int64_t, const float*>> terms_;
};

}  // namespace cuda_tools::CT_BACKEND
