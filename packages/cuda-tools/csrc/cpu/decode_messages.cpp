// Adding up all senders' messages. Dense codes are summed in registers and written once.
#include "cpu/message_tiles.h"

namespace cuda_tools::CT_BACKEND {
namespace {

template <Codec kCodec>
[[gnu::noinline]] CT_FLATTEN void decode_tile(const DecodeArguments args, const DecodeItem item,
                                              const Block& tile) {
  constexpr bool kSparse = kCodec == Codec::top_k || kCodec == Codec::random_k;
  const Words lane_bits = words_from([](int lane) { return 1u << lane; });
  float* const target = item.target + tile.begin;
  for_vectors(0, tile.length, [&](int j, auto count) {
    const int64_t i = tile.begin + j;
    Floats sum = args.keep ? load(target + j, count) * args.keep : Floats{};
    for (int s = 0; !kSparse && s < args.sender_count; ++s) {
      const uint32_t* const payload = args.senders[s].buffer + item.offset;
      Floats value;
      if constexpr (kCodec == Codec::whole) {
        value = load_raw<Floats>(payload + i, count);
      } else if constexpr (kCodec >= Codec::bfloat16) {
        value = load(reinterpret_cast<const HalfOf<kCodec>*>(payload) + i, count);
      } else {
        const uint32_t* const words = payload + item.plane_word(i);
        const auto bits = [&](int plane) { return (lane_bits << j % 32 & words[plane]) != 0; };
        value = splat<Floats>(bit_cast<float>(payload[0]));
        if constexpr (kCodec == Codec::levels) {
          Ints level{};
          for (int plane = 1; plane <= item.size; ++plane) level += level - bits(plane);
          value *= __builtin_convertvector(level, Floats);
        }
        value = bits(0) ? -value : value;
      }
      sum += value * args.senders[s].weight;
    }
    store(target + j, sum, count);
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
