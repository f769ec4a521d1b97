// Adding the residual, compressing, and updating the residual, in passes over all tiles that
// alternate with a step for each message.
#include <algorithm>

#include "cuda/bit_planes.cuh"
#include "cuda/message_top_k.cuh"

namespace cuda_tools::CT_BACKEND {
namespace {

struct PassArguments : EncodeArguments {
  float* to_levels;       // for each item
  double* sums;           // for each tile
  Threshold* thresholds;  // for each item, if any is a top-k
};

// Returns the lane's sum of magnitudes or of squares. `see` gets each corrected value.
template <Codec kCodec, class See>
CT_DEVICE double correct(const EncodeItem& item, const Segment& segment, See&& see) {
  const bool feedback = item.residual;
  const float* const source = item.source + segment.begin;
  const float* const old_residual = feedback ? item.old_residual + segment.begin : nullptr;
  float* const residual = feedback ? item.residual + segment.begin : nullptr;
  const float owed = item.owed(), inverse_factor = 1 / item.factor;
  double sum = 0;
  segment.for_elements(
      [&](int i) { return make_float2(source[i], feedback ? old_residual[i] : 0); },
      [&](int i, float2 pair) {
        const bool inside = i < segment.length;
        float v = feedback && inside ? item.corrected(pair.x, pair.y, owed) : pair.x;
        float left = kCodec == Codec::whole ? 0 : v;
        if constexpr (kCodec >= Codec::bfloat16) {
          using T = HalfOf<kCodec>;
          v = item.halve<T>(left, inverse_factor);
          if (inside) (reinterpret_cast<T*>(item.payload) + segment.begin)[i] = narrow<T>(v);
        }
        if (kCodec == Codec::whole && inside) (item.payload + segment.begin)[i] = bits_of(v);
        if (feedback && inside) residual[i] = left;
        sum += kCodec == Codec::levels ? double{v} * v : double{fabsf(v)};
        see(v, inside);
      });
  return sum;
}

__global__ void __launch_bounds__(kThreads, 5)
    correct_kernel(const __grid_constant__ PassArguments args, Scratch scratch) {
  const Segment segment(args, blockIdx.x);
  const EncodeItem item = args.items[segment.item];
  double sum = 0, *const by_warp = reinterpret_cast<double*>(scratch.get<true>());
  with_codec(item.codec, [&](auto tag) {
    constexpr Codec kCodec = decltype(tag)::value;
    if constexpr (kCodec == Codec::sign) {
      PlaneWriter signs(item.payload, segment, 1);
      sum = correct<kCodec>(item, segment, [&](float v, bool) { signs.put(v < 0); });
      signs.finish();
    } else if constexpr (kCodec == Codec::top_k) {
      const Histogram<kFirstBins> histogram(reinterpret_cast<char*>(by_warp + kWarps));
      sum = correct<kCodec>(item, segment, [&](float v, bool inside) {
        if (inside) histogram.count(magnitude(v) >> kFirstShift);
      });
      histogram.add_to(args.thresholds[segment.item]);
    } else {
      sum = correct<kCodec>(item, segment, [](float, bool) {});
    }
  });
  sum = block_sum(sum, by_warp);
  if (thread_index() == 0) args.sums[segment.tile] = sum < HUGE_VAL ? sum : NAN;
}

__global__ void finish_kernel(const __grid_constant__ PassArguments args, Scratch scratch) {
  const EncodeItem item = args.items[blockIdx.x];
  const double* const sums = args.sums + (item.end - item.tiles());
  double sum = strided_sum<kThreads>(thread_index(), item.tiles(), [&](int i) { return sums[i]; });
  sum = block_sum(sum, reinterpret_cast<double*>(scratch.get<true>()));
  if (thread_index() > 0) return;
  args.to_levels[blockIdx.x] = item.finish(sum);
  if (item.overflows(sum)) *args.overflow = 1;
}

template <bool kFeedback, class Fraction>
CT_DEVICE void send_levels(const EncodeItem& item, const Segment& segment, float to_levels,
                           Fraction&& fraction_at) {
  const float scale = bit_cast<float>(item.payload[0]);
  const float* const values = item.values() + segment.begin;
  float* const residual = kFeedback ? item.residual + segment.begin : nullptr;
  PlaneWriter codes(item.payload, segment, item.size + 1);
  segment.for_elements([&](int i) { return values[i]; },
                       [&](int i, float v) {
                         const float level =
                             item.level(v, to_levels, fraction_at(segment.begin + i));
                         if (kFeedback && i < segment.length)
                           residual[i] = v - with_sign_of(v, level * scale);
                         codes.put((v < 0 ? 1u << item.size : 0) | static_cast<uint32_t>(level));
                       });
  codes.finish();
}

__global__ void __launch_bounds__(kThreads, 6)
    send_kernel(const __grid_constant__ PassArguments args, Scratch) {
  const Segment segment(args, tile_from_the_end());
  const EncodeItem item = args.items[segment.item];
  if (item.codec == Codec::random_k) {
    const Positions positions(item, item.key, nullptr, 0);
    segment.for_entries(item, [&](int j) { item.send_entry(j, positions[j]); });
  }
  if (item.codec != Codec::levels) return;
  const auto send = [&](auto fraction_at) {
    const float to_levels = args.to_levels[segment.item];
    item.residual ? send_levels<true>(item, segment, to_levels, fraction_at)
                  : send_levels<false>(item, segment, to_levels, fraction_at);
  };
  const float* const given = static_cast<const float*>(item.noise);
  given ? send([&](int i) { return given[lesser<int64_t>(i, item.length - 1)]; })
        : send([&](int i) { return fine_fraction<float>(item.key, i); });
}

}  // namespace

void encode_messages(const Context& context, const EncodeArguments& given) {
  const auto uses = [&](Codec codec) {
    return std::any_of(given.items, given.items + given.count,
                       [&](const EncodeItem& item) { return item.codec == codec; });
  };
  const int64_t tiles = given.tiles();
  auto* const sums = reinterpret_cast<double*>(
      context.allocate(tiles * sizeof(double) + given.count * sizeof(float)));
  PassArguments args{given, reinterpret_cast<float*>(sums + tiles), sums, nullptr};
  args.items = upload(context, given.items, given.count);
  const TopKPass top_k = uses(Codec::top_k) ? start_top_k(context, args, tiles) : TopKPass{};
  args.thresholds = top_k.thresholds;
  const Launcher launcher(context, "encode_messages");
  constexpr int kSumBytes = kWarps * sizeof(double);
  launcher.run(correct_kernel, args, tiles, kSumBytes + kFirstBins * sizeof(uint32_t));
  launcher.run(finish_kernel, args, args.count, kSumBytes);
  if (uses(Codec::levels) || uses(Codec::random_k)) launcher.run(send_kernel, args, tiles, 0);
  if (top_k.thresholds) finish_top_k(context, top_k, tiles);
}

}  // namespace cuda_tools::CT_BACKEND
