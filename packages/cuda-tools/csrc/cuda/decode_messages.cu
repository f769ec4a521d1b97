// Adding up all senders' messages. Dense codes are summed in registers and written once. Sparse
// ones are scattered a sender at a time, as positions are distinct only within a message.
#include <algorithm>

#include "cuda/bit_planes.cuh"

namespace cuda_tools::CT_BACKEND {
namespace {

struct SenderArguments : DecodeArguments {
  int32_t sender;
};

// Calls add(turn, value) for each of the lane's elements in a dense message.
template <Codec kCodec, class Add>
CT_DEVICE void read_message(const DecodeItem& item, const Segment& segment, const uint32_t* payload,
                            char* shared, Add&& add) {
  if constexpr (kCodec == Codec::sign || kCodec == Codec::levels) {
    const int bits = kCodec == Codec::sign ? 0 : item.size;
    const float scale = bit_cast<float>(payload[0]);
    PlaneReader codes(payload, segment, bits + 1, shared);
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const uint32_t code = codes.get();
      const float level =
          kCodec == Codec::sign
              ? 1
              : bit_cast<float>((code & ((1 << bits) - 1)) | bits_of(0x1p23f)) - 0x1p23f;
      add(turn, bit_cast<float>(bits_of(scale * level) ^ code >> bits << 31));
    }
  } else if constexpr (kCodec == Codec::whole || kCodec >= Codec::bfloat16) {
    using T = std::conditional_t<kCodec == Codec::whole, float, HalfOf<kCodec>>;
    const T* const values = reinterpret_cast<const T*>(payload) + segment.begin;
    T fetched[kTurns] = {};
    segment.for_turns([&](int turn, int i) { fetched[turn] = values[i]; });
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) add(turn, widen(fetched[turn]));
  }
}

__global__ void __launch_bounds__(kThreads, 5)
    decode_kernel(const __grid_constant__ DecodeArguments args, Scratch scratch) {
  const Segment segment(args, blockIdx.x);
  const DecodeItem item = args.items[segment.item];
  if (segment.length <= 0 || (item.sparse() && args.keep == 1)) return;
  float* const target = item.target + segment.begin;
  float sums[kTurns] = {};
  if (args.keep) {
    segment.for_turns([&](int turn, int i) { sums[turn] = target[i]; });
    segment.for_turns([&](int turn, int) { sums[turn] *= args.keep; });
  }
#pragma unroll 1
  for (int s = 0; !item.sparse() && s < args.sender_count; ++s) {
    const Sender sender = args.senders[s];
    with_codec(item.codec, [&](auto tag) {
      read_message<decltype(tag)::value>(
          item, segment, sender.buffer + item.offset, scratch.get<true>(),
          [&](int turn, float value) { sums[turn] += value * sender.weight; });
    });
  }
  segment.for_turns([&](int turn, int i) { target[i] = sums[turn]; });
}

__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    scatter_kernel(const __grid_constant__ SenderArguments args, Scratch) {
  const Segment segment(args, tile_from_the_end());
  const DecodeItem item = args.items[segment.item];
  if (!item.sparse()) return;
  const Sender sender = args.senders[args.sender];
  const uint32_t* const payload = sender.buffer + item.offset;
  const Positions positions(item, sender_key(item.key, sender.rank), payload, args.sender);
  segment.for_entries(item, [&](int j) {
    item.target[positions[j]] += bit_cast<float>(payload[j]) * sender.weight;
  });
}

}  // namespace

void decode_messages(const Context& context, const DecodeArguments& given) {
  SenderArguments args{given, 0};
  args.items = upload(context, given.items, given.count);
  args.senders = upload(context, given.senders, given.sender_count);
  const Launcher launcher(context, "decode_messages");
  launcher.run(decode_kernel, static_cast<const DecodeArguments&>(args), given.tiles(),
               PlaneReader::kSharedBytes);
  const auto is_sparse = [](const DecodeItem& item) { return item.sparse(); };
  if (std::none_of(given.items, given.items + given.count, is_sparse)) return;
  for (; args.sender < args.sender_count; ++args.sender)
    launcher.run(scatter_kernel, args, given.tiles(), 0);
}

}  // namespace cuda_tools::CT_BACKEND
