// Moving a block between a tensor and a tile in shared memory, 16 bytes at a time where possible.
#pragma once

#include "common/views.h"
#include "cuda/collectives.cuh"

namespace cuda_tools::CT_BACKEND {

template <int kWidth>
using Width = std::integral_constant<int, kWidth>;

template <int kWidth>
struct Pack {
  float lane[kWidth];
};

template <int kWidth>
CT_DEVICE Pack<kWidth> load_floats(const float* source) {
  Pack<kWidth> pack;
  if constexpr (kWidth == 1) {
    pack.lane[0] = *source;
  } else {
#pragma unroll
    for (int j = 0; j < kWidth; j += 4) {
      const float4 quad = *reinterpret_cast<const float4*>(source + j);
      pack.lane[j] = quad.x, pack.lane[j + 1] = quad.y;
      pack.lane[j + 2] = quad.z, pack.lane[j + 3] = quad.w;
    }
  }
  return pack;
}

template <int kWidth>
CT_DEVICE void store_floats(float* target, const Pack<kWidth>& pack) {
  if constexpr (kWidth == 1) {
    *target = pack.lane[0];
  } else {
#pragma unroll
    for (int j = 0; j < kWidth; j += 4) {
      *reinterpret_cast<float4*>(target + j) =
          make_float4(pack.lane[j], pack.lane[j + 1], pack.lane[j + 2], pack.lane[j + 3]);
    }
  }
}

// To global memory. The compiler splits a plain assignment into four stores.
CT_DEVICE void store_quad(void* target, uint32_t x, uint32_t y, uint32_t z, uint32_t w) {
#ifdef __CUDA_ARCH__
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(target), "r"(x), "r"(y), "r"(z),
               "r"(w)
               : "memory");
#else
  *static_cast<uint4*>(target) = make_uint4(x, y, z, w);
#endif
}

// A block's elements as float32. Four floats of padding after every 32 keep 16-byte accesses free
// of bank conflicts, whether a thread takes 4, 8 or 32 consecutive elements.
struct Tile {
  float* data;

  static CT_INLINE int64_t bytes(int length) { return divide_up(length, 32) * 36 * 4; }

  CT_DEVICE float& operator[](int i) const { return data[i + (i >> 5 << 2)]; }

  template <int kWidth>
  CT_DEVICE Pack<kWidth> load(int i) const {
    return load_floats<kWidth>(&(*this)[i]);
  }

  template <int kWidth>
  CT_DEVICE void store(int i, const Pack<kWidth>& pack) const {
    store_floats(&(*this)[i], pack);
  }

  CT_DEVICE void clear(int length) const {
    for_threads<9>(static_cast<int>(bytes(length) / 16), [&](int quad) {
      reinterpret_cast<float4*>(data)[quad] = make_float4(0, 0, 0, 0);
    });
  }
};

template <class T>
CT_DEVICE uint32_t narrow_pair(float low, float high) {
#ifdef __CUDA_ARCH__
  uint32_t pair;
  if constexpr (is_bfloat16<T>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
#else
  return narrow<T>(low).bits | uint32_t{narrow<T>(high).bits} << 16;
#endif
}

// Consecutive elements as they lie in memory. Converting them only when they are used lets several
// loads be in flight at once.
template <class T, int kWidth>
struct Stored {
  static constexpr int kWords = kWidth * sizeof(T) / 4;
  alignas(16) uint32_t words[kWords];

  static CT_DEVICE Stored load(const DenseView& view, int64_t position) {
    Stored stored;
    const auto* source =
        reinterpret_cast<const uint4*>(static_cast<const T*>(view.data) + position);
#pragma unroll
    for (int j = 0; j < kWords; j += 4) {
      const uint4 quad = source[j / 4];
      stored.words[j] = quad.x, stored.words[j + 1] = quad.y;
      stored.words[j + 2] = quad.z, stored.words[j + 3] = quad.w;
    }
    return stored;
  }

  CT_DEVICE float operator[](int j) const {
    if constexpr (is_bfloat16<T>) {
      return bit_cast<float>(j % 2 ? words[j / 2] & kBFloat16Mask : words[j / 2] << 16);
    } else if constexpr (is_float16<T>) {
      return widen(T{static_cast<uint16_t>(words[j / 2] >> j % 2 * 16)});
    } else {
      return bit_cast<float>(words[j]);
    }
  }

  // Rounds to nearest.
  static CT_DEVICE void store(const DenseView& view, int64_t position, const Pack<kWidth>& pack) {
    const auto word = [&](int j) {
      if constexpr (sizeof(T) == 2) {
        return narrow_pair<T>(pack.lane[2 * j], pack.lane[2 * j + 1]);
      } else {
        return bits_of(pack.lane[j]);
      }
    };
    auto* target = reinterpret_cast<uint4*>(static_cast<T*>(view.data) + position);
#pragma unroll
    for (int j = 0; j < kWords; j += 4) {
      store_quad(target + j / 4, word(j), word(j + 1), word(j + 2), word(j + 3));
    }
  }
};

// One element, of a tensor with any strides and alignment.
template <class T>
struct Stored<T, 1> {
  T element;

  static CT_DEVICE Stored load(const DenseView& view, int64_t position) {
    return {view.at<T>(position)};
  }
  CT_DEVICE float operator[](int) const { return widen(element); }
  static CT_DEVICE void store(const DenseView& view, int64_t position, const Pack<1>& pack) {
    view.at<T>(position) = narrow<T>(pack.lane[0]);
  }
};

CT_DEVICE const char* address_of(const DenseView& view, const Block& block) {
  return static_cast<const char*>(view.data) + block.begin * bytes_of(view.dtype);
}

CT_INLINE bool is_aligned(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % 16 == 0;
}

CT_DEVICE bool allows_packs(const DenseView& view, const Block& block) {
  return view.contiguous() && block.length % 8 == 0 && is_aligned(address_of(view, block));
}

// Calls `body` with the widest pack that the block allows: 16 bytes of T, or one element.
template <class T, bool kKnownWide = false, class Body>
CT_DEVICE void with_pack_width(const DenseView& view, const Block& block, Body&& body) {
  if (kKnownWide || allows_packs(view, block)) {
    body(Width<16 / sizeof(T)>{});
  } else {
    body(Width<1>{});
  }
}

// Calls use(i, fetch(i)) for each pack of a block, with kInFlight fetches before the first use.
template <int kWidth, int kInFlight, class Fetch, class Use>
CT_DEVICE void for_packs(int length, Fetch&& fetch, Use&& use) {
  constexpr int kStride = kThreads * kWidth;
#pragma unroll 1
  for (int start = 0; start < length; start += kInFlight * kStride) {
    const int first = start + thread_index() * kWidth;
    // Where the length is a constant multiple of a turn, the compiler drops the bounds checks.
    const auto inside = [&](int turn) {
      return length % (kInFlight * kStride) == 0 || first + turn * kStride < length;
    };
    decltype(fetch(0)) fetched[kInFlight] = {};
#pragma unroll
    for (int turn = 0; turn < kInFlight; ++turn) {
      if (inside(turn)) fetched[turn] = fetch(first + turn * kStride);
    }
#pragma unroll
    for (int turn = 0; turn < kInFlight; ++turn) {
      if (inside(turn)) use(first + turn * kStride, fetched[turn]);
    }
  }
}

CT_DEVICE void prefetch_sector([[maybe_unused]] const void* address) {
#ifdef __CUDA_ARCH__
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

// Starts the first 16 KB of some memory on its way into L2.
CT_DEVICE void prefetch(const void* begin, int bytes) {
  const int offset = thread_index() * 128;
  if (offset < bytes) prefetch_sector(static_cast<const char*>(begin) + offset);
}

CT_DEVICE void prefetch(const DenseView& view, const Block& block) {
  if (view.contiguous()) prefetch(address_of(view, block), block.length * bytes_of(view.dtype));
}

template <class Transform>
CT_DEVICE void read_tile(const DenseView& view, const Block& block, Tile tile,
                         Transform transform) {
  with_dtype(view.dtype, [&](auto tag) {
    with_pack_width<decltype(tag)>(view, block, [&](auto width) {
      constexpr int kWidth = decltype(width)::value;
      using Elements = Stored<decltype(tag), kWidth>;
      for_packs<kWidth, kWidth == 1 ? 1 : 4>(
          block.length, [&](int i) { return Elements::load(view, block.begin + i); },
          [&](int i, const Elements& elements) {
            Pack<kWidth> pack;
#pragma unroll
            for (int j = 0; j < kWidth; ++j) pack.lane[j] = transform(elements[j]);
            tile.store(i, pack);
          });
    });
  });
}

CT_DEVICE void read_tile(const DenseView& view, const Block& block, Tile tile) {
  read_tile(view, block, tile, [](float x) { return x; });
}

CT_DEVICE void write_tile(const DenseView& view, const Block& block, Tile tile) {
  with_dtype(view.dtype, [&](auto tag) {
    using T = decltype(tag);
    with_pack_width<T>(view, block, [&](auto width) {
      constexpr int kWidth = decltype(width)::value;
      for (int i = thread_index() * kWidth; i < block.length; i += kThreads * kWidth) {
        Stored<T, kWidth>::store(view, block.begin + i, tile.load<kWidth>(i));
      }
    });
  });
}

}  // namespace cuda_tools::CT_BACKEND
