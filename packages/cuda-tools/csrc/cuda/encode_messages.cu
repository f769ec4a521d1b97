// Adding the residual, compressing, and updating the residual, in passes over all tiles that
// alternate with a step for each message. Top-k finds its threshold as three digits, by histograms,
// so that the host never has to ask whether a sample sufficed.
#include <algorithm>

#include "cuda/message_tiles.cuh"

namespace cuda_tools::CT_BACKEND {
namespace {

constexpr int kBins = 2048, kDigits = 3;

CT_INLINE int digit_shift(int digit) { return 20 - 10 * digit; }

struct Progress {
  float to_levels;
  int32_t cut, wanted;  // the threshold's digits so far, and how many that share them are chosen
  uint32_t histogram[kBins];
};

union Tally {
  double sum;
  int32_t counts[2];  // above the threshold, and equal to it
};

struct PassArguments : EncodeArguments {
  Progress* progress;  // for each item
  Tally* tallies;      // for each segment
  int32_t digit;
};

class Histogram {
 public:
  CT_DEVICE explicit Histogram(char* shared) : bins_(reinterpret_cast<uint32_t*>(shared)) {}
  CT_DEVICE void clear() const {
    for_threads<4>(kBins, [&](int bin) { bins_[bin] = 0; });
    __syncthreads();
  }
  CT_DEVICE void count(int bin) const { atomicAdd(bins_ + bin, 1u); }
  CT_DEVICE void add_to(Progress& progress) const {
    __syncthreads();
    for_threads<4>(kBins, [&](int bin) {
      if (bins_[bin]) atomicAdd(progress.histogram + bin, bins_[bin]);
    });
  }

 private:
  uint32_t* bins_;
};

__global__ void clear_kernel(const __grid_constant__ PassArguments args, Scratch) {
  Progress& progress = args.progress[blockIdx.x];
  for_threads<4>(kBins, [&](int bin) { progress.histogram[bin] = 0; });
  if (thread_index() == 0) progress.cut = 0, progress.wanted = args.items[blockIdx.x].size;
}

__global__ void __launch_bounds__(kThreads, 6)
    correct_kernel(const __grid_constant__ PassArguments args, Scratch scratch) {
  Segment segment;
  const int64_t which = find_segment(args, segment);
  const EncodeItem item = args.items[which];
  const Histogram histogram(scratch.get());
  if (item.codec == Codec::top_k) histogram.clear();
  const float owed = item.owed(), inverse_factor = 1 / item.factor;
  double sum = 0;
  segment.for_elements(
      [&](int64_t i) {
        return make_float2(item.source[i], item.residual ? item.old_residual[i] : 0);
      },
      [&](int64_t i, float2 pair) {
        float v = item.residual && i < segment.end ? item.corrected(pair.x, pair.y, owed) : pair.x;
        float left = item.codec == Codec::whole ? 0 : v;
        const auto halve = [&](auto tag) {
          using T = decltype(tag);
          v = item.halve<T>(left, inverse_factor);
          if (i < segment.end) reinterpret_cast<T*>(item.payload)[i] = narrow<T>(v);
        };
        if (item.codec == Codec::bfloat16) halve(BFloat16{});
        if (item.codec == Codec::float16) halve(Float16{});
        sum += item.codec == Codec::levels ? double{v} * v : double{fabsf(v)};
        if (item.codec == Codec::sign) {
          const uint32_t signs = __ballot_sync(kWholeWarp, v < 0);
          if (lane_index() == 0) item.payload[1 + i / 32] = signs;
        }
        if (i >= segment.end) return;
        if (item.residual) item.residual[i] = left;
        if (item.codec == Codec::whole) item.payload[i] = bits_of(v);
        if (item.codec == Codec::top_k) histogram.count(magnitude(v) >> digit_shift(0));
      });
  sum = warp_sum(sum);
  if (lane_index() == 0) args.tallies[segment.index].sum = sum < HUGE_VAL ? sum : NAN;
  if (item.codec == Codec::top_k) histogram.add_to(args.progress[which]);
}

__global__ void finish_kernel(const __grid_constant__ PassArguments args, Scratch) {
  if (warp_index() > 0) return;
  const EncodeItem item = args.items[blockIdx.x];
  const Tally* const tallies = args.tallies + (item.end - item.tiles()) * kWarps;
  double sum = 0;
  for_strided<kWarpSize, 8>(lane_index(), item.tiles() * kWarps,
                            [&](int i) { sum += tallies[i].sum; });
  sum = warp_sum(sum);
  if (lane_index() > 0) return;
  args.progress[blockIdx.x].to_levels = item.finish(sum);
  if (item.overflows(sum)) *args.overflow = 1;
}

__global__ void __launch_bounds__(kThreads, 6)
    send_kernel(const __grid_constant__ PassArguments args, Scratch) {
  Segment segment;
  const int64_t which = find_segment(args, segment);
  const EncodeItem item = args.items[which];
  if (item.codec == Codec::random_k) {
    const Positions positions(item, item.key, nullptr, 0);
    segment.for_entries(item, [&](int64_t j) { item.send_entry(j, positions[j]); });
  }
  if (item.codec != Codec::levels) return;
  const float to_levels = args.progress[which].to_levels, scale = bit_cast<float>(item.payload[0]);
  const float* const fractions = static_cast<const float*>(item.noise);
  segment.for_elements(
      [&](int64_t i) { return item.values()[i]; },
      [&](int64_t i, float v) {
        const bool inside = i < segment.end;
        const float fraction =
            fractions && inside ? fractions[i] : fine_fraction<float>(item.key, i);
        const float level = item.level(v, to_levels, fraction);
        if (item.residual && inside) item.residual[i] = v - with_sign_of(v, level * scale);
        const uint32_t code = uint32_t{v < 0} << item.size | static_cast<uint32_t>(level);
        uint32_t own = 0;
        for (int plane = 0; plane <= item.size; ++plane) {
          const uint32_t word = __ballot_sync(kWholeWarp, code >> (item.size - plane) & 1);
          if (plane == lane_index()) own = word;
        }
        if (lane_index() <= item.size) item.payload[item.plane_word(i) + lane_index()] = own;
      });
}

// Takes the next digit from the histogram, and clears that.
__global__ void pick_digit_kernel(const __grid_constant__ PassArguments args, Scratch scratch) {
  constexpr int kOwn = kBins / kThreads;
  if (args.items[blockIdx.x].codec != Codec::top_k) return;
  Progress& progress = args.progress[blockIdx.x];
  const int top = kBins - 1 - thread_index() * kOwn, wanted = progress.wanted;
  int own = 0, total;
  for (int j = 0; j < kOwn; ++j) own += progress.histogram[top - j];
  int above = reinterpret_cast<Collectives*>(scratch.get())->exclusive_sum(own, total);
  for (int bin = top; bin > top - kOwn; --bin) {
    const int count = progress.histogram[bin];
    if (above < wanted && wanted <= above + count) {
      progress.cut |= bin << digit_shift(args.digit), progress.wanted = wanted - above;
    }
    above += count, progress.histogram[bin] = 0;
  }
}

enum class Selecting { digit, count, send };

template <Selecting kPass>
__global__ void __launch_bounds__(kThreads, 6)
    select_kernel(const __grid_constant__ PassArguments args, Scratch scratch) {
  Segment segment;
  const int64_t which = find_segment(args, segment);
  const EncodeItem item = args.items[which];
  if (item.codec != Codec::top_k) return;
  Progress& progress = args.progress[which];
  const int32_t cut = progress.cut, wanted = progress.wanted, shift = digit_shift(args.digit);
  const Histogram histogram(scratch.get());
  int32_t* const counts = args.tallies[segment.index].counts;
  int above = 0, tied = 0;
  if (kPass == Selecting::digit) histogram.clear();
  if (kPass == Selecting::send) above = counts[0], tied = counts[1];
  segment.for_elements([&](int64_t i) { return item.values()[i]; },
                       [&](int64_t i, float v) {
                         const int32_t key = i < segment.end ? magnitude(v) : -1;
                         if constexpr (kPass == Selecting::digit) {
                           if (key >> (shift + 10) == cut >> (shift + 10))
                             histogram.count(key >> shift & 1023);
                         } else if constexpr (kPass == Selecting::count) {
                           above += key > cut, tied += key == cut;
                         } else {
                           const uint32_t aboves = __ballot_sync(kWholeWarp, key > cut);
                           const uint32_t ties = __ballot_sync(kWholeWarp, key == cut),
                                          lower = (1u << lane_index()) - 1;
                           const int earlier_ties = tied + __popc(ties & lower);
                           if (key > cut || (key == cut && earlier_ties < wanted)) {
                             item.send_entry(
                                 above + __popc(aboves & lower) + lesser(earlier_ties, wanted), i);
                           }
                           above += __popc(aboves), tied += __popc(ties);
                         }
                       });
  if (kPass == Selecting::digit) histogram.add_to(progress);
  if (kPass != Selecting::count) return;
  above = __reduce_add_sync(kWholeWarp, above), tied = __reduce_add_sync(kWholeWarp, tied);
  if (lane_index() == 0) counts[0] = above, counts[1] = tied;
}

// Replaces each segment's counts by those of all earlier ones.
__global__ void scan_counts_kernel(const __grid_constant__ PassArguments args, Scratch scratch) {
  const EncodeItem& item = args.items[blockIdx.x];
  if (item.codec != Codec::top_k) return;
  Tally* const tallies = args.tallies + (item.end - item.tiles()) * kWarps;
  const int segments = item.tiles() * kWarps, each = divide_up(segments, kThreads);
  const int first = thread_index() * each, last = lesser(first + each, segments);
  for (int kind = 0; kind < 2; ++kind) {
    int own = 0, total;
    for (int i = first; i < last; ++i) own += tallies[i].counts[kind];
    int earlier = reinterpret_cast<Collectives*>(scratch.get())->exclusive_sum(own, total);
    for (int i = first; i < last; ++i) {
      const int count = tallies[i].counts[kind];
      tallies[i].counts[kind] = earlier, earlier += count;
    }
    __syncthreads();
  }
}

}  // namespace

void encode_messages(const Context& context, const EncodeArguments& given) {
  const auto uses = [&](Codec codec) {
    return std::any_of(given.items, given.items + given.count,
                       [&](const EncodeItem& item) { return item.codec == codec; });
  };
  const int64_t tiles = given.tiles();
  PassArguments args{given,
                     reinterpret_cast<Progress*>(context.allocate(given.count * sizeof(Progress))),
                     reinterpret_cast<Tally*>(context.allocate(tiles * kWarps * sizeof(Tally))), 0};
  args.items = upload(context, given.items, given.count);
  const Launcher launcher(context, "encode_messages");
  if (uses(Codec::top_k)) launcher.run(clear_kernel, args, args.count, 0);
  launcher.run(correct_kernel, args, tiles, 4 * kBins);
  launcher.run(finish_kernel, args, args.count, 0);
  if (uses(Codec::levels) || uses(Codec::random_k)) launcher.run(send_kernel, args, tiles, 0);
  if (!uses(Codec::top_k)) return;
  for (; args.digit < kDigits; ++args.digit) {
    if (args.digit > 0) launcher.run(select_kernel<Selecting::digit>, args, tiles, 4 * kBins);
    launcher.run(pick_digit_kernel, args, args.count, sizeof(Collectives));
  }
  launcher.run(select_kernel<Selecting::count>, args, tiles, 0);
  launcher.run(scan_counts_kernel, args, args.count, sizeof(Collectives));
  launcher.run(select_kernel<Selecting::send>, args, tiles, 0);
}

}  // namespace cuda_tools::CT_BACKEND
