// Adding up all senders' messages. Dense codes are summed in registers and written once. Sparse
// ones are scattered a sender at a time, as positions are distinct only within a message.
#include <algorithm>

#include "cuda/message_tiles.cuh"

namespace cuda_tools::CT_BACKEND {
namespace {

struct SenderArguments : DecodeArguments {
  int32_t sender;
};

__global__ void __launch_bounds__(kThreads, 6)
    decode_kernel(const __grid_constant__ DecodeArguments args, Scratch) {
  Segment segment;
  const DecodeItem item = args.items[find_segment(args, segment)];
  if (item.sparse() && args.keep == 1) return;
  const auto decoded = [&](int64_t i) {
    float sum = args.keep ? item.target[i] * args.keep : 0;
    for (int s = 0; !item.sparse() && s < args.sender_count; ++s) {
      const uint32_t* const payload = args.senders[s].buffer + item.offset;
      float value = bit_cast<float>(payload[item.codec == Codec::whole ? i : 0]);
      if (item.codec == Codec::bfloat16) {
        value = widen(reinterpret_cast<const BFloat16*>(payload)[i]);
      } else if (item.codec == Codec::float16) {
        value = widen(reinterpret_cast<const Float16*>(payload)[i]);
      } else if (item.codec != Codec::whole) {
        const uint32_t* const words = payload + item.plane_word(i);
        uint32_t level = item.codec == Codec::sign;
        for (int plane = 1; plane < item.planes(); ++plane)
          level += level + (words[plane] >> i % 32 & 1);
        value *= static_cast<float>(level);
        if (words[0] >> i % 32 & 1) value = -value;
      }
      sum += value * args.senders[s].weight;
    }
    return sum;
  };
  segment.for_elements(decoded, [&](int64_t i, float sum) {
    if (i < segment.end) item.target[i] = sum;
  });
}

__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    scatter_kernel(const __grid_constant__ SenderArguments args, Scratch) {
  Segment segment;
  const DecodeItem item = args.items[find_segment(args, segment)];
  if (!item.sparse()) return;
  const Sender sender = args.senders[args.sender];
  const uint32_t* const payload = sender.buffer + item.offset;
  const Positions positions(item, sender_key(item.key, sender.rank), payload, args.sender);
  segment.for_entries(item, [&](int64_t j) {
    item.target[positions[j]] += bit_cast<float>(payload[j]) * sender.weight;
  });
}

}  // namespace

void decode_messages(const Context& context, const DecodeArguments& given) {
  SenderArguments args{given, 0};
  args.items = upload(context, given.items, given.count);
  args.senders = upload(context, given.senders, given.sender_count);
  const Launcher launcher(context, "decode_messages");
  launcher.run(decode_kernel, static_cast<const DecodeArguments&>(args), given.tiles(), 0);
  const auto is_sparse = [](const DecodeItem& item) { return item.sparse(); };
  if (std::none_of(given.items, given.items + given.count, is_sparse)) return;
  for (; args.sender < args.sender_count; ++args.sender)
    launcher.run(scatter_kernel, args, given.tiles(), 0);
}

}  // namespace cuda_tools::CT_BACKEND
