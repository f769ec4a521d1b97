// A block's tensors as a rule's loops need them: contiguous, and whole quads long. Strided blocks
// and ragged ends go through tiles.
#pragma once

#include "cpu/codec8.h"

namespace cuda_tools::CT_BACKEND {

constexpr int kPieces = 8, kBlockLength = kPieces * kCode8Block;

// Padded, so that equal positions of two tiles are in different sets of the cache.
struct alignas(64) Tile {
  float at[kBlockLength + 80];
};

struct Tiles {
  Tile gradient, advanced, inputs[kMaxStates];
  Tile staged_gradient, staged_weight, staged_states[kMaxStates];
};

alignas(64) constexpr float kZeros[kBlockLength] = {};

// One block of each tensor, with zeros up to a whole quad.
struct Operands {
  const float* gradient;
  const void* old_weights;
  void *weights, *states[kMaxStates];
};

// Makes `operands.gradient` float32, penalized and repaired. An ordinary one stays where it is.
// Returns how many elements were not finite.
CT_FLATTEN inline int64_t prepare_gradient(const RuleTensor& tensor, const void* stored, int length,
                                           Operands& operands, float* tile) {
  const WeightRule step = tensor.step;
  Ints most{};
  with_dtype(tensor.gradient.dtype, [&](auto tag) {
    using T = decltype(tag);
    constexpr bool kInPlace = std::is_same_v<T, float>;
    operands.gradient = kInPlace ? static_cast<const float*>(stored) : tile;
    for (int64_t first = 0; first < length; first += kQuad) {
      Ints sizes[4];
#pragma GCC unroll 4
      for (int j = 0; j < 4; ++j) {
        const Floats x = load(static_cast<const T*>(stored) + first + j * kLanes);
        if (!kInPlace) store(tile + first + j * kLanes, x);
        sizes[j] = magnitude(x);
      }
      most = greater(most, greater(greater(sizes[0], sizes[1]), greater(sizes[2], sizes[3])));
    }
  });
  if (step.penalty == 0.0f && !greater_mask(most, Ints{} + kLargestGradientBits)) return 0;
  Words non_finite{};
  const float* const gradient = operands.gradient;
  with_dtype(tensor.target.dtype, [&](auto tag) {
    const auto* const weights = static_cast<const decltype(tag)*>(operands.old_weights);
    for (int i = 0; i < round_up(length, kQuad); i += kLanes) {
      store(tile + i, repaired(load(gradient + i), load(weights + i), step, non_finite));
    }
  });
  operands.gradient = tile;
  return reduce(non_finite, kAdd);
}

// A block's elements of `bytes` each, in place if they fill whole quads, and else in `tile`.
inline void* padded(void* elements, int length, int bytes, Tile& tile) {
  if (length % kQuad == 0) return elements;
  char* const staged = reinterpret_cast<char*>(tile.at);
  memmove(staged, elements, length * bytes);
  memset(staged + length * bytes, 0, (round_up(length, kQuad) - length) * bytes);
  return staged;
}

inline void* open_padded(const DenseView& view, const Block& block, Tile& tile) {
  void* elements;
  with_dtype(view.dtype,
             [&](auto tag) { elements = open_block<decltype(tag)>(view, block, tile.at); });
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

// Returns how many gradient elements were not finite.
inline int64_t open_operands(const RuleTensor& tensor, const Block& block, Tiles& tiles,
                             Operands& operands) {
  operands.weights = open_padded(tensor.target, block, tiles.staged_weight);
  operands.old_weights = tensor.step.overwrite ? kZeros : operands.weights;
  for_stored_states(tensor, block, [&](int which, char* state, int bytes) {
    operands.states[which] = padded(state, block.length, bytes, tiles.staged_states[which]);
  });
  const void* const gradient = open_padded(tensor.gradient, block, tiles.staged_gradient);
  return prepare_gradient(tensor, gradient, block.length, operands, tiles.gradient.at);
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
