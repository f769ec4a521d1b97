// Adding the residual, compressing, and updating the residual. Only levels need a second pass.
#include <numeric>

#include "cpu/doubles.h"
#include "cpu/message_tiles.h"
#include "cpu/top_k.h"

namespace cuda_tools::CT_BACKEND {
namespace {

// Calls body(position, count, the first lane's bit) for each vector, and done(position) after
// each 32.
template <class Body, class Done>
CT_INLINE void for_words(const Block& tile, Body&& body, Done&& done) {
  for (int64_t first = tile.begin, end = first + tile.length; first < end; first += 32) {
    if (first + 32 <= end) {
#pragma GCC unroll 8
      for (int i = 0; i < 32; i += kLanes) body(first + i, Whole{}, i);
    } else {
      for_vectors(0, end - first, [&](int i, auto count) { body(first + i, count, i); });
    }
    done(first);
  }
}

// Leaves the corrected values in `values` too. Returns the sum of their magnitudes or squares, or
// NaN if one is not finite.
template <Codec kCodec>
[[gnu::noinline]] CT_FLATTEN double correct_tile(const EncodeItem item, const Block& tile,
                                                 float* values) {
  const float owed = item.owed();
  const bool streams = kCodec != Codec::levels && item.residual != item.old_residual &&
                       reinterpret_cast<uintptr_t>(item.residual) % 64 == 0;
  const int64_t begin = tile.begin;
  Ints most{};
  uint32_t signs = 0;
  const auto correct = [&](int64_t i, auto count, int bit) {
    Floats v = load(item.source + i, count);
    if (item.residual) {
      v = first_lanes(item.corrected(v, load(item.old_residual + i, count), owed), count, Floats{});
      const Floats left = kCodec == Codec::whole ? Floats{} : v;
      streams&& count == kLanes ? stream(item.residual + i, left)
                                : store(item.residual + i, left, count);
    }
    store(values + (i - begin), v);
    most = greater(most, magnitude(v));
    if (kCodec == Codec::whole) store_raw(item.payload + i, v, count);
    if (kCodec == Codec::sign) signs |= greater_mask(Ints{}, v < 0.0f) << bit;
  };
  for_words(tile, correct, [&](int64_t i) {
    if (kCodec == Codec::sign) item.payload[1 + i / 32] = std::exchange(signs, 0);
  });
  if (streams) finish_streaming();
  if (reduce(most, kGreater) >= kInfinityBits) return NAN;
  if (kCodec != Codec::sign && kCodec != Codec::levels) return 0;

  // Four sums hide the additions' latency. Any last elements go to the first.
  const int quarter = tile.length / 32 * 8;
  const auto term = [&](int part, int i, auto tag) {
    const auto v = load_as<decltype(tag)>(values + part * quarter + i);
    return kCodec == Codec::levels ? v * v : greater(v, -v);
  };
  double sums[4] = {};
  add_sums<4>(0, quarter, sums, term, [&](int i) {
    for (const float* data : {item.source, item.residual ? item.old_residual : item.source}) {
      prefetch_line(reinterpret_cast<uintptr_t>(data + tile.begin + kMessageTile + 2 * i));
    }
  });
  add_sums<1>(4 * quarter, tile.length, sums, term, [](int) {});
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

[[gnu::noinline]] CT_FLATTEN void quantize_tile(const EncodeItem item, const Block& tile,
                                                float to_levels) {
  const float* const values = item.values();
  const float* const fractions = static_cast<const float*>(item.noise);
  const float scale = bit_cast<float>(item.payload[0]);
  Ints codes[32 / kLanes] = {};  // the sign, then the level, from the top bit down
  const auto quantize = [&](int64_t i, auto count, int bit) {
    prefetch_line(reinterpret_cast<uintptr_t>(values + i) + 2048);
    const Floats v = load(values + i, count);
    const Floats fraction = fractions
                                ? load(fractions + i, count)
                                : fine_fraction<Floats>(item.key, lane_numbers() + uint32_t(i));
    const Floats level = item.level(v, to_levels, fraction);
    if (item.residual) store(item.residual + i, v - with_sign_of(v, level * scale), count);
    codes[bit / kLanes] = ((v < 0.0f) & INT32_MIN) | __builtin_convertvector(level, Ints)
                                                         << (31 - item.size);
  };
  for_words(tile, quantize, [&](int64_t i) {
    uint32_t* const words = item.payload + item.plane_word(i);
    for (int plane = 0; plane <= item.size; ++plane) {
      uint32_t word = 0;
#pragma GCC unroll 8
      for (int v = 0; v < 32 / kLanes; ++v) {
        word |= greater_mask(Ints{}, codes[v]) << v * kLanes;
        codes[v] = Ints(Words(codes[v]) << 1);
      }
      words[plane] = word;
    }
  });
}

}  // namespace

void encode_messages(const Context& context, const EncodeArguments& args) {
  std::vector<TopK> selections(args.items, args.items + args.count);
  std::vector<int64_t> starts{0};
  for (const TopK& selection : selections) starts.push_back(starts.back() + selection.words());
  auto* const sums =
      reinterpret_cast<double*>(context.allocate(8 * args.tiles() + 4 * starts.back()));
  const auto sums_of = [&](const EncodeItem& item) { return sums + item.end - item.tiles(); };
  for_messages(context, args, [&](int64_t which) {
    if (args.items[which].codec != Codec::top_k) return;
    selections[which].sample(reinterpret_cast<int32_t*>(sums + args.tiles()) + starts[which]);
  });

  for_message_tiles(context, args, 4 * kMessageTile + TopK::kScratchBytes,
                    [&](int64_t which, Block tile, char* scratch) CT_FLATTEN {
                      const EncodeItem& item = args.items[which];
                      float* const values = reinterpret_cast<float*>(scratch);
                      sums_of(item)[tile.index] =
                          (item.codec == Codec::whole  ? correct_tile<Codec::whole>
                           : item.codec == Codec::sign ? correct_tile<Codec::sign>
                           : item.sparse() ? correct_tile<Codec::top_k>
                                           : correct_tile<Codec::levels>)(item, tile, values);
                      if (item.codec == Codec::top_k)
                        selections[which].collect(tile, values, scratch + 4 * kMessageTile);
                    });

  std::vector<float> to_levels(args.count);
  for_messages(context, args, [&](int64_t which) {
    const EncodeItem& item = args.items[which];
    const double sum = std::accumulate(sums_of(item), sums_of(item) + item.tiles(), 0.0);
    to_levels[which] = item.finish(sum);
    if (item.overflows(sum)) __atomic_store_n(args.overflow, 1, __ATOMIC_RELAXED);
    if (item.codec == Codec::top_k) selections[which].send();
    if (item.codec != Codec::random_k) return;
    const Positions positions(item, item.key, nullptr, 0);
    for_fetched(
        item.size, [&](int64_t j) { return positions[j]; },
        [&](int64_t j, uint32_t position) { item.send_entry(j, position); });
  });

  const auto has_levels = [](const EncodeItem& item) { return item.codec == Codec::levels; };
  if (std::none_of(args.items, args.items + args.count, has_levels)) return;
  for_message_tiles(context, args, 0, [&](int64_t which, Block tile, char*) {
    if (has_levels(args.items[which])) quantize_tile(args.items[which], tile, to_levels[which]);
  });
}

}  // namespace cuda_tools::CT_BACKEND
