// Sharing blocks among threads, and moving them between tensors and a thread's tiles.
#pragma once

#include <omp.h>

#include "common/backend.h"
#include "cpu/strided.h"

namespace cuda_tools::CT_BACKEND {

// Tiles are padded to whole words of a candidate mask, and by one vector that may be read.
constexpr int kTilePadding = 64;

CT_INLINE int64_t tile_bytes(int length) { return 4 * round_up(length, kTilePadding) + 64; }

// Calls body(first, last, scratch) for runs of blocks, each thread with its own scratch memory.
// Runs are long so that prefetching pays, and handed out on demand because cores may be shared.
template <class Body>
void for_runs(const Context& context, int64_t blocks, int64_t scratch_bytes, Body&& body,
              int runs_per_thread = 4) {
  const int threads =
      static_cast<int>(lesser<int64_t>(context.threads, divide_up<int64_t>(blocks, 4)));
  const int64_t run = lesser<int64_t>(divide_up<int64_t>(blocks, runs_per_thread * threads), 128);
  const int64_t stride = scratch_bytes ? round_up<int64_t>(scratch_bytes, 4096) + 64 : 0;
  char* const scratch = scratch_bytes ? context.allocate(threads * stride) : nullptr;
#pragma omp parallel for num_threads(threads) schedule(dynamic) if (threads > 1)
  for (int64_t first = 0; first < blocks; first += run) {
    body(first, lesser(first + run, blocks), scratch + omp_get_thread_num() * stride);
  }
}

// Equal blocks take equal time, so a small tensor is cut into one run for each thread. Its parts
// then stay in their cores' caches from call to call.
template <class Body>
void for_blocks(const Context& context, const Tiling& tiling, int64_t scratch_bytes, Body&& body) {
  const auto run = [&](int64_t first, int64_t last, char* scratch) {
    for (int64_t index = first; index < last; ++index) body(tiling.block(index), scratch);
  };
  for_runs(context, tiling.count, scratch_bytes, run, tiling.count <= 256 ? 1 : 4);
}

// Calls body(tensor, block index, scratch) for every block of several tensors, and adds what the
// calls return to `*total`.
template <class Tensor, class CountBlocks, class Body>
void for_tensor_blocks(const Context& context, const Tensor* tensors, int64_t count,
                       CountBlocks blocks_of, int64_t scratch_bytes, int64_t* total, Body&& body) {
  auto* const ends = reinterpret_cast<int64_t*>(context.allocate(count * sizeof(int64_t)));
  int64_t blocks = 0;
  for (int64_t i = 0; i < count; ++i) ends[i] = blocks += blocks_of(tensors[i]);
  for_runs(context, blocks, scratch_bytes, [&](int64_t first, int64_t last, char* scratch) {
    int64_t sum = 0;
    for (int64_t index = first, which = first_above(ends, count, first); index < last; ++index) {
      which += index == ends[which];
      sum += body(tensors[which], index - (which ? ends[which - 1] : 0), scratch);
    }
    if (sum) __atomic_fetch_add(total, sum, __ATOMIC_RELAXED);
  });
}

// The block in place if it is contiguous float32, and else null.
CT_INLINE float* in_place(const DenseView& view, const Block& block) {
  const bool direct = view.dtype == DType::float32 && view.contiguous();
  return direct ? static_cast<float*>(view.data) + block.begin : nullptr;
}

// Where a block's elements lie in order: in place if the tensor is contiguous, else in `staging`.
template <class T>
CT_INLINE T* block_target(const DenseView& view, const Block& block, void* staging) {
  return view.contiguous() ? static_cast<T*>(view.data) + block.begin : static_cast<T*>(staging);
}

// The same, with the elements there.
template <class T>
CT_INLINE T* open_block(const DenseView& view, const Block& block, void* staging) {
  T* const elements = block_target<T>(view, block, staging);
  if (!view.contiguous()) copy_strided<false, sizeof(T)>(view, block, elements);
  return elements;
}

// Writes staged elements to their tensor.
template <class T>
CT_INLINE void close_block(const DenseView& view, const Block& block, T* elements) {
  if (!view.contiguous()) copy_strided<true, sizeof(T)>(view, block, elements);
}

template <class Transform>
CT_INLINE void read_tile(const DenseView& view, const Block& block, float* tile, void* staging,
                         Transform transform) {
  with_dtype(view.dtype, [&](auto tag) {
    const auto* source = open_block<decltype(tag)>(view, block, staging);
    for_vectors(0, block.length,
                [&](int i, auto count) { store(tile + i, transform(load(source + i, count))); });
  });
}

CT_FLATTEN inline void read_tile(const DenseView& view, const Block& block, float* tile,
                                 void* staging) {
  read_tile(view, block, tile, staging, [](Floats x) { return x; });
}

// Stores value(i, count, the elements) for each vector of a block. They hold their old values if
// kRead. Rounds to nearest, unless there is a `key` for rounding bfloat16 stochastically.
template <bool kRead, class Value>
CT_INLINE void write_block(const DenseView& view, const Block& block, void* staging,
                           const uint32_t* key, Value value) {
  with_dtype(view.dtype, [&](auto tag) {
    using T = decltype(tag);
    T* const target =
        kRead ? open_block<T>(view, block, staging) : block_target<T>(view, block, staging);
    const auto write = [&](auto round) {
      for_vectors(0, block.length, [&](int i, auto count) {
        store(target + i, round(value(i, count, target)), count);
      });
    };
    if (is_bfloat16<T> && key) {
      RandomVectors random(*key, block.begin);
      write([&](Floats x) { return round_bfloat16_stochastically(x, random.next().sixteen()); });
    } else {
      write([](Floats x) { return is_bfloat16<T> ? round_bfloat16(keep_nan(x)) : x; });
    }
    close_block(view, block, target);
  });
}

CT_FLATTEN inline void write_tile(const DenseView& view, const Block& block, const float* tile,
                                  void* staging) {
  write_block<false>(view, block, staging, nullptr,
                     [tile](int i, auto, auto) { return load(tile + i); });
}

}  // namespace cuda_tools::CT_BACKEND
