// A block's tensors as a rule's loops need them: contiguous, and whole quads long. Strided blocks
// and ragged ends go through tiles.
#pragma once

#include "cpu/blocks.h"
#include "cpu/prefetch.h"
#include "cpu/simd_codes.h"

namespace cuda_tools::CT_BACKEND {

// Blocks of float32 state stay in L1. Coded ones are longer, as their loops take time to fill.
constexpr int kPlainLength = 2048, kCodedLength = 8192;

CT_INLINE int block_length(const RuleTensor& tensor) {
  return tensor.coded() ? kCodedLength : kPlainLength;
}

// Tiles that lie end to end, each long enough for any block of the call.
struct OperandTiles {
  enum Which { kGradient, kStagedGradient, kStagedWeight, kStagedStates };
  static constexpr int kCount = kStagedStates + kMaxStates;

  char* memory;
  int64_t bytes_each;

  CT_INLINE float* operator[](int which) const {
    return reinterpret_cast<float*>(memory + which * bytes_each);
  }
};

alignas(64) constexpr float kZeros[kCodedLength] = {};

// One block of each tensor, with zeros up to a whole quad.
struct Operands {
  const float* gradient;
  const void* old_weights;
  void *weights, *states[kMaxStates];
};

// Tells whether any of the gradients that it has seen is too large, or not finite. A rule that
// squares them anyway saves an operation by judging the squares.
template <bool kBySquares = false>
class GradientCheck {
 public:
  CT_INLINE void observe(Floats g) { most_ = pinned(greater(most_, size_of(g))); }

  CT_INLINE bool passed() const {
    const Ints beyond = most_ > size_of(splat<Floats>(kLargestGradient));
    return !greater_mask(Ints{}, beyond);
  }

 private:
  static CT_INLINE auto size_of(Floats g) {
    if constexpr (kBySquares) {
      return Words(g * g);
    } else {
      return magnitude(g);
    }
  }

  decltype(size_of(Floats{})) most_{};
};

// Penalizes and repairs the gradient from `first` on, in `tile`. Returns how many elements were not
// finite.
CT_FLATTEN inline int64_t repair_gradient(const RuleTensor& tensor, int first, int length,
                                          Operands& operands, float* tile) {
  const WeightRule step = tensor.step;
  const float* const gradient = operands.gradient;
  Words non_finite{};
  with_dtype(tensor.target.dtype, [&](auto tag) {
    const auto* const weights = static_cast<const decltype(tag)*>(operands.old_weights);
    for (int i = first; i < round_up(length, kQuad); i += kLanes) {
      store(tile + i, repaired(load(gradient + i), load(weights + i), step, non_finite));
    }
  });
  operands.gradient = tile;
  return reduce(non_finite, kAdd);
}

// Moves the weights of two vectors, which can share the narrowing steps.
template <class T, bool kStochastic>
CT_INLINE void move_pair(const Operands& operands, int64_t i, const Floats* directions,
                         const WeightRule& step, const Words* noise) {
  Floats weights[2];
#pragma GCC unroll 2
  for (int j = 0; j < 2; ++j) {
    const T* const old = static_cast<const T*>(operands.old_weights) + i + j * kLanes;
    weights[j] = moved(load(old), directions[j], step);
    if (kStochastic) weights[j] = round_bfloat16_stochastically(weights[j], noise[j]);
    if (is_bfloat16<T> && !kStochastic) weights[j] = round_bfloat16(keep_nan(weights[j]));
  }
  store_pair(static_cast<T*>(operands.weights) + i, weights[0], weights[1]);
}

// A walk from `position` on, for a loop that calls `tick` with each vector's place in its quad.
class QuadStream {
 public:
  CT_INLINE QuadStream(const DenseView& view, int64_t position)
      : stream_(view, {0, position, kPerTick}, 1) {}

  CT_INLINE void tick(int vector) {
    if (vector * kLanes % kPerTick == 0) stream_.tick();
  }

 private:
  static constexpr int kPerTick = 16;
  Stream stream_;
};

// A block's elements of `bytes` each, in place if they fill whole quads, and else in `tile`.
inline void* padded(void* elements, int length, int bytes, float* tile) {
  if (length % kQuad == 0) return elements;
  char* const staged = reinterpret_cast<char*>(tile);
  memmove(staged, elements, length * bytes);
  memset(staged + length * bytes, 0, (round_up(length, kQuad) - length) * bytes);
  return staged;
}

inline void* open_padded(const DenseView& view, const Block& block, float* tile) {
  void* elements;
  with_dtype(view.dtype,
             [&](auto tag) { elements = open_block<decltype(tag)>(view, block, tile); });
  return padded(elements, block.length, bytes_of(view.dtype), tile);
}

// Calls body(which, the block's part of that state, bytes per element).
template <class Body>
CT_INLINE void for_stored_states(const RuleTensor& tensor, const Block& block, Body&& body) {
  const int bytes = tensor.coded() ? 1 : 4;
  for (int which = 0; which < kMaxStates && tensor.states[which].data; ++which) {
    body(which, static_cast<char*>(tensor.states[which].data) + block.begin * bytes, bytes);
  }
}

CT_FLATTEN inline const float* open_gradient(const DenseView& view, const Block& block,
                                             OperandTiles tiles) {
  const void* const stored = open_padded(view, block, tiles[tiles.kStagedGradient]);
  if (view.dtype == DType::float32) return static_cast<const float*>(stored);
  float* const tile = tiles[tiles.kGradient];
  with_dtype(view.dtype, [&, length = block.length](auto tag) {
    const auto* const source = static_cast<const decltype(tag)*>(stored);
    for (int64_t first = 0; first < length; first += kQuad) {
#pragma GCC unroll 4
      for (int64_t i = first; i < first + kQuad; i += kLanes) store(tile + i, load(source + i));
    }
  });
  return tile;
}

inline Operands open_operands(const RuleTensor& tensor, const Block& block, OperandTiles tiles) {
  Operands operands;
  operands.gradient = open_gradient(tensor.gradient, block, tiles);
  operands.weights = open_padded(tensor.target, block, tiles[tiles.kStagedWeight]);
  operands.old_weights = tensor.step.overwrite ? kZeros : operands.weights;
  for_stored_states(tensor, block, [&](int which, char* state, int bytes) {
    operands.states[which] = padded(state, block.length, bytes, tiles[tiles.kStagedStates + which]);
  });
  return operands;
}

// Writes back what was staged.
inline void close_operands(const RuleTensor& tensor, const Block& block, const Operands& operands) {
  with_dtype(tensor.target.dtype, [&](auto tag) {
    using T = decltype(tag);
    T* const target = block_target<T>(tensor.target, block, operands.weights);
    if (target != operands.weights) memcpy(target, operands.weights, block.length * sizeof(T));
    close_block(tensor.target, block, target);
  });
  for_stored_states(tensor, block, [&](int which, char* state, int bytes) {
    if (state != operands.states[which])
      memcpy(state, operands.states[which], block.length * bytes);
  });
}

}  // namespace cuda_tools::CT_BACKEND
