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

// Returns the sum of the magnitudes or squares, or NaN if a value is not finite. All is done in one
// loop, as memory would rest during any other.
template <Codec kCodec>
[[gnu::noinline]] CT_FLATTEN double correct_tile(const EncodeItem item, const Block& tile,
                                                 TopK::Marked& marked, int32_t bound) {
  constexpr bool kSums = kCodec == Codec::sign || kCodec == Codec::levels;
  constexpr bool kHalves = kCodec >= Codec::bfloat16;
  const float owed = item.owed(), inverse_factor = 1 / item.factor;
  const bool streams = kCodec != Codec::levels && item.residual != item.old_residual &&
                       reinterpret_cast<uintptr_t>(item.residual) % 64 == 0;
  const int64_t begin = tile.begin;
  Ints most{};
  Doubles sums[32 / kDoubleLanes] = {};
  uint32_t word = 0;
  const auto correct = [&](int64_t i, auto count, int bit) {
    if (bit % 16 == 0) prefetch_line(reinterpret_cast<uintptr_t>(item.source + i) + 2048);
    Floats v = load(item.source + i, count);
    if (item.residual) {
      if (bit % 16 == 0) prefetch_line(reinterpret_cast<uintptr_t>(item.old_residual + i) + 2048);
      v = first_lanes(item.corrected(v, load(item.old_residual + i, count), owed), count, Floats{});
    }
    Floats left = kCodec == Codec::whole ? Floats{} : v;
    if constexpr (kHalves) {
      v = item.halve<HalfOf<kCodec>>(left, inverse_factor);
      store(reinterpret_cast<HalfOf<kCodec>*>(item.payload) + i, v, count);
    }
    if (item.residual) {
      streams&& count == kLanes ? stream(item.residual + i, left)
                                : store(item.residual + i, left, count);
    }
    most = greater(most, magnitude(v));
    if (kCodec == Codec::whole) store_raw(item.payload + i, v, count);
    if (kCodec == Codec::sign) word |= greater_mask(Ints{}, v < 0.0f) << bit;
    if (kCodec == Codec::top_k) {
      store(marked.values + (i - begin), v);
      word |= (greater_mask(magnitude(v), Ints{} + bound) & positions_below(count, 0)) << bit;
    }
    if (!kSums) return;
    float magnitudes[kLanes];
    store(magnitudes, absolute(v));
#pragma GCC unroll 2
    for (int half = 0; half < 2; ++half) {
      const Doubles x = load_doubles(magnitudes + half * kDoubleLanes);
      sums[bit / kDoubleLanes + half] += kCodec == Codec::levels ? x * x : x;
    }
  };
  for_words(tile, correct, [&](int64_t i) {
    if (kCodec == Codec::sign) item.payload[1 + i / 32] = word;
    if (kCodec == Codec::top_k) marked.words[(i - begin) / 32] = word;
    word = 0;
  });
  if (reduce(most, kGreater) >= kInfinityBits) return NAN;
  double sum = 0;
  for (int lane = 0; kSums && lane < 32; ++lane)
    sum += sums[lane / kDoubleLanes][lane % kDoubleLanes];
  return sum;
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

  for_message_tiles(context, args, sizeof(TopK::Marked),
                    [&](int64_t which, Block tile, char* scratch) CT_FLATTEN {
                      const EncodeItem& item = args.items[which];
                      auto& marked = *reinterpret_cast<TopK::Marked*>(scratch);
                      with_codec(item.codec, [&](auto codec) {
                        sums_of(item)[tile.index] =
                            correct_tile<codec>(item, tile, marked, selections[which].bound());
                      });
                      if (item.codec == Codec::top_k) selections[which].collect(tile, marked);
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
