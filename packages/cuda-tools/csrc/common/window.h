// A window of recent gradients: its products with vectors, in float64, and its Cholesky factor.
#pragma once

#include "rule_step.h"

namespace cuda_tools {

// A dense window is stored as SparseRows that keep every element and have no offsets.
constexpr int kDenseRowBlock = 1024;

// The positions of a long vector that one tensor holds. A gap has no data.
struct Piece {
  int64_t begin, end;
  DenseView view;
};

struct WeightPiece : Piece {
  WeightRule step;
  float momentum;
  float* velocity;  // null without momentum
};

// Pieces that cover a vector, in order. None is empty.
template <class P>
struct Pieces {
  const P* pieces;
  int64_t count;

  CT_INLINE int64_t operator[](int64_t i) const { return pieces[i].end; }
  CT_INLINE const P& at(int64_t position) const {
    return pieces[first_above(*this, count, position)];
  }

  static CT_INLINE Block overlap(const P& piece, const Block& block) {
    const int64_t begin = greater(piece.begin, block.begin);
    const int64_t end = lesser(piece.end, block.begin + block.length);
    return {0, begin - piece.begin, static_cast<int32_t>(end - begin)};
  }

  // Calls visit(piece, its part in the block, where in the block that starts).
  template <class Visit>
  CT_INLINE void for_each(const Block& block, Visit&& visit) const {
    const P* piece = &at(block.begin);
    for (int offset = 0; offset < block.length; ++piece) {
      const Block part = overlap(*piece, block);
      visit(*piece, part, offset);
      offset += part.length;
    }
  }
};

// The dot products of the first `filled` rows with `vector` or, if that is null, with the row that
// is first made from `gradients`.
struct DotsArguments {
  SparseRows rows;
  int32_t filled;
  double* dots;
  const double* vector;
  Pieces<Piece> gradients;
  void* error;  // in the rows' dtype; null if they are dense
  int32_t row;
  int64_t* non_finite;
};

// The weighted sum of the first `filled` rows is added to `vector` or, if that is null, is the
// direction in which `weights` descend.
struct CombineArguments {
  SparseRows rows;
  int32_t filled;
  const double* coefficients;
  double* vector;
  Pieces<WeightPiece> weights;
};

// Calls `body` with a value of the type in which a window stores its rows.
template <class Body>
CT_INLINE void with_row_type(const SparseRows& rows, Body&& body) {
  if (rows.dtype == DType::float32) {
    body(float{});
  } else {
    body(BFloat16{});
  }
}

template <class T, class F>
CT_INLINE F stored_gradient(F gradient, Bits<F>& non_finite) {
  return round_to<T>(repaired(gradient, F{}, WeightRule{}, non_finite));
}

template <class F>
CT_INLINE F next_velocity(F velocity, F direction, float momentum) {
  return velocity * momentum + direction * (1.0f - momentum);
}

// Blocks are summed in a fixed number of parts, whatever the number of workers.
struct Parts {
  int64_t blocks, count;

  CT_INLINE Parts(int64_t blocks, int64_t most) : blocks(blocks), count(lesser(blocks, most)) {}
  CT_INLINE int64_t first_block(int64_t part) const { return part * blocks / count; }
};

// Replaces the oldest row of `gram` by `dots`, and updates `factor`, for which
// factor^T factor = gram + size * diag(damping). It is upper triangular if the slots are taken from
// the oldest to the newest, so nothing moves when the window slides.
struct FactorArguments {
  double *gram, *factor;
  const double* dots;
  double* solution;  // size * (factor^T factor)^-1 times the unit vector of `row`
  int32_t size, row;
  double damp, relative_damp;

  // The slot of the retained row that `age` others precede. The new row follows them all.
  CT_INLINE int slot(int age) const {
    const int unwrapped = row + 1 + age;
    return unwrapped < size ? unwrapped : unwrapped - size;
  }

  CT_INLINE double* factor_row(int slot) const { return factor + int64_t{slot} * size; }

  CT_INLINE void record_dot(int slot) const {
    gram[int64_t{row} * size + slot] = gram[int64_t{slot} * size + row] = dots[slot];
  }

  // `explained` is the squared norm of the new column above the diagonal.
  CT_INLINE double last_pivot(double explained) const {
    const double damping = size * greater(damp, relative_damp * dots[row]);
    return sqrt(greater(dots[row] + damping - explained, damping));
  }
};

// One row's turn: a Givens rotation that folds the dropped row in, then forward substitution.
struct Elimination {
  double cosine, sine, solved;

  static CT_INLINE Elimination at(double& pivot, double dropped, double dot) {
    const double old = pivot;
    pivot = sqrt(old * old + dropped * dropped);
    return {old / pivot, dropped / pivot, dot / pivot};
  }

  template <class D>
  CT_INLINE void apply(D& entry, D& dropped, D& dot) const {
    const D old = entry;
    entry = old * cosine + dropped * sine;
    dropped = dropped * cosine - old * sine;
    dot -= entry * solved;
  }
};

}  // namespace cuda_tools
