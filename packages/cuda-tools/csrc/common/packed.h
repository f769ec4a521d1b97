// A block-diagonal symmetric matrix in float64, and the Kalman update that works on one.
#pragma once

#include "lanes.h"

namespace cuda_tools {

// The elements of a lower triangle before row `rows`.
CT_INLINE int64_t triangle(int64_t rows) { return rows * (rows + 1) / 2; }

// One diagonal block: its lower triangle, row after row.
struct PackedBlock {
  double* values;
  int64_t start;  // its first row in the whole matrix
  int32_t size;

  CT_INLINE double* row(int i) const { return values + triangle(i); }
};

// The matrix Q - U^T U, where U has `rank` rows and only the diagonal blocks count.
struct PackedMatrix {
  const PackedBlock* blocks;  // none is empty
  int64_t count;
  const double* low_rank;
  int32_t rank;
  int64_t length;

  CT_INLINE const double* low_rank_row(int r, const PackedBlock& block) const {
    return low_rank + r * length + block.start;
  }
};

struct MatvecArguments {
  PackedMatrix matrix;
  const double* x;
  double* out;
};

// Either adds weight times the lower triangles of square matrices to packed ones, or fills both
// halves of the matrices from them.
struct TriangleArguments {
  void *matrices, *triangles;
  bool is_double, packs;
  int64_t count;
  int32_t size;
  double weight;

  // A unit of work is a square of this many rows and columns.
  static constexpr int kSide = 32;
  CT_INLINE int sides() const { return divide_up(size, kSide); }

  template <class T>
  CT_INLINE T* matrix_row(int64_t matrix, int i) const {
    return static_cast<T*>(matrices) + (matrix * size + i) * size;
  }
  template <class T>
  CT_INLINE T* triangle_row(int64_t matrix, int i) const {
    return static_cast<T*>(triangles) + matrix * triangle(size) + triangle(i);
  }
};

struct KalmanGain {
  double step, root;  // the factors of y that give the weights' change and the new row of U
  bool valid;
};

// With the covariance P = growth * (Q - U^T U), and y = (Q - U^T U) h.
struct KalmanArguments {
  const double* measurement;  // h, then the error
  double* product;            // y, which becomes the weights' change
  double* new_row;
  double* scalars;  // the forgetting factor, then the growth
  int64_t* skipped;
  int64_t length;
  double blocks, nue, most_growth;

  CT_INLINE KalmanGain advance(double h_dot_y) const {
    const double forgetting = scalars[0], growth = scalars[1];
    const double gain = growth / (blocks * forgetting + growth * h_dot_y);
    const double step = gain * measurement[length];
    if (!(gain > 0 && step - step == 0)) {
      ++*skipped;
      return {0, 0, false};
    }
    scalars[0] = nue * forgetting + (1 - nue);
    scalars[1] = lesser(growth / forgetting, most_growth);
    return {step, sqrt(gain), true};
  }

  CT_INLINE void apply(const KalmanGain& gain, int64_t i) const {
    const double y = gain.valid ? product[i] : 0;
    new_row[i] = y * gain.root;
    product[i] = y * gain.step;
  }
};

}  // namespace cuda_tools
