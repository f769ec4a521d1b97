// Adding up all senders' messages. Dense codes are summed in registers and written once.
#include "cpu/message_tiles.h"
#include "cpu/prefetch.h"

namespace cuda_tools::CT_BACKEND {
namespace {

// Adds one sender's share to vectors that start at element i, and lie within one word of a plane.
template <Codec kCodec, int kVectors, class Count>
CT_INLINE void add_message(const DecodeItem& item, const Sender& sender, int64_t i, Count count,
                           Floats (&sums)[kVectors]) {
  const uint32_t* const payload = sender.buffer + item.offset;
  const Floats weight = splat<Floats>(sender.weight);
  if constexpr (kCodec == Codec::sign || kCodec == Codec::levels) {
    const uint32_t* const words = payload + item.plane_word(i);
    const auto is_clear = [&](int plane, int v) {
      const Words lane_bits = words_from([&](int lane) { return 1u << (v * kLanes + lane); });
      return (lane_bits & words[plane] >> (kVectors == 1 ? i % 32 : 0)) == 0;
    };
    Ints levels[kVectors] = {};
    for (int plane = 1; kCodec == Codec::levels && plane <= item.size; ++plane) {
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) levels[v] += levels[v] + 1 + is_clear(plane, v);
    }
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) {
      Floats value = splat<Floats>(bit_cast<float>(payload[0]));
      if (kCodec == Codec::levels) value *= __builtin_convertvector(levels[v], Floats);
      sums[v] += is_clear(0, v) ? value * weight : -(value * weight);
    }
  } else {
    using T = std::conditional_t<kCodec == Codec::whole, float, HalfOf<kCodec>>;
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) {
      sums[v] += load(reinterpret_cast<const T*>(payload) + i + v * kLanes, count) * weight;
    }
  }
}

template <Codec kCodec>
[[gnu::noinline]] CT_FLATTEN void decode_tile(const DecodeArguments args, const DecodeItem item,
                                              const Block& tile) {
  constexpr bool kSparse = kCodec == Codec::top_k || kCodec == Codec::random_k;
  const auto decode = [&](int64_t i, auto vectors, auto count) {
    constexpr int kVectors = vectors;
    Floats sums[kVectors] = {};
    float* const target = item.target + i;
    if (args.keep) {
      for (int j = 0; j < kVectors * kLanes; j += 16)
        prefetch_line(reinterpret_cast<uintptr_t>(target + j) + 2048);
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) sums[v] = load(target + v * kLanes, count) * args.keep;
    }
    for (int s = 0; !kSparse && s < args.sender_count; ++s) {
      add_message<kCodec>(item, args.senders[s], i, count, sums);
    }
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) store(target + v * kLanes, sums[v], count);
  };
  int j = 0;
  for (; j + 32 <= tile.length; j += 32) {
    decode(tile.begin + j, std::integral_constant<int, 32 / kLanes>{}, Whole{});
  }
  for_vectors(j, tile.length, [&](int rest, auto count) {
    decode(tile.begin + rest, std::integral_constant<int, 1>{}, count);
  });
}

}  // namespace

void decode_messages(const Context& context, const DecodeArguments& args) {
  for_message_tiles(context, args, 0, [&](int64_t which, Block tile, char*) {
    const DecodeItem& item = args.items[which];
    if (item.sparse() && args.keep == 1) return;
    if (item.sparse() && args.keep == 0)
      return void(memset(item.target + tile.begin, 0, 4 * tile.length));
    with_codec(item.codec, [&](auto codec) { decode_tile<codec>(args, item, tile); });
  });
  for_messages(context, args, [&](int64_t which) {
    const DecodeItem item = args.items[which];
    for (int s = 0; item.sparse() && s < args.sender_count; ++s) {
      const Sender sender = args.senders[s];
      const uint32_t* const payload = sender.buffer + item.offset;
      const Positions positions(item, sender_key(item.key, sender.rank), payload, s);
      for_fetched(
          item.size, [&](int64_t j) { return positions[j]; },
          [&](int64_t j, uint32_t i) {
            item.target[i] += bit_cast<float>(payload[j]) * sender.weight;
          });
    }
  });
}

}  // namespace cuda_tools::CT_BACKEND
