// Sharing the tiles of a call's messages, or the messages themselves, among threads.
#pragma once

#include "cpu/blocks.h"

namespace cuda_tools::CT_BACKEND {

// Calls `body` with the codec as a compile-time constant.
template <int kFirst = 0, class Body>
CT_INLINE void with_codec(Codec codec, Body&& body) {
  if (codec == Codec{kFirst}) return body(std::integral_constant<Codec, Codec{kFirst}>{});
  if constexpr (Codec{kFirst} < Codec::float16) with_codec<kFirst + 1>(codec, body);
}

// Calls body(the item's number, the tile in it, scratch).
template <class Item, class Body>
void for_message_tiles(const Context& context, const Items<Item>& items, int64_t scratch_bytes,
                       Body&& body) {
  for_runs(context, items.tiles(), scratch_bytes, [&](int64_t first, int64_t last, char* scratch) {
    for (int64_t tile = first, which = first_above(items, items.count, first); tile < last;
         ++tile) {
      which += tile == items[which];
      const Item& item = items.items[which];
      body(which, Tiling::of(item.length, kMessageTile).block(tile - item.end + item.tiles()),
           scratch);
    }
    finish_streaming();
  });
}

template <class Item, class Body>
void for_messages(const Context& context, const Items<Item>& items, Body&& body) {
#pragma omp parallel for num_threads(context.threads) schedule(dynamic) if (items.count > 1)
  for (int64_t which = 0; which < items.count; ++which) body(which);
}

}  // namespace cuda_tools::CT_BACKEND
