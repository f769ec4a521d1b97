// MicroAdam's step. One block of threads takes each selection block through all stages while it is
// in shared memory.
#include "cuda/batch.cuh"
#include "cuda/codec4.cuh"
#include "cuda/selection.cuh"

namespace cuda_tools::CT_BACKEND {
namespace {

// Where the tiles and lists lie in a block's scratch memory. The error tile comes first.
struct Layout {
  int64_t levels, update, entries, spare, bytes;

  static Layout of(const MicroAdamNeeds& needs) {
    const int64_t tile = Tile::bytes(needs.block_length), entries = needs.entries;
    Partition scratch;
    Layout layout;
    scratch.take(tile);
    layout.levels = needs.error_tiles ? scratch.take(tile) : 0;
    layout.update = needs.error_tiles ? scratch.take(tile) : 0;
    layout.entries = scratch.take(entries * sizeof(uint32_t));
    layout.spare = scratch.take(
        greater<int64_t>(Selector::scratch_bytes(needs.kept), entries * sizeof(float2)));
    layout.bytes = scratch.size();
    return layout;
  }
};

struct Batch : TensorBatch<MicroAdamTensor> {
  Layout layout;
  int64_t* non_finite;
  Pass pass;
  bool usual[kCapacity];
};

// Nearly all blocks have the default sizes and aligned, contiguous tensors. Their code is built
// again with those sizes as constants, which removes most index arithmetic and loop control.
enum class Variant { usual, plain, error_tiles };
constexpr int kUsualLength = 4096, kUsualKept = 41, kUsualQuantSize = 64;

bool has_usual_blocks(const MicroAdamTensor& tensor) {
  return tensor.window.tiling.size == kUsualLength && tensor.window.kept == kUsualKept &&
         tensor.error.quant_size == kUsualQuantSize && tensor.weight.contiguous() &&
         tensor.gradient.contiguous() && is_aligned(tensor.weight.data) &&
         is_aligned(tensor.gradient.data) && is_aligned(tensor.error.codes);
}

template <Variant kVariant>
class BlockStep {
  static constexpr bool kUsual = kVariant == Variant::usual;
  static constexpr bool kErrorTiles = kVariant == Variant::error_tiles;

 public:
  CT_DEVICE BlockStep(const Batch& batch, const MicroAdamTensor& tensor, const CodedVector& error,
                      Block block, char* scratch)
      : batch_(batch),
        tensor_(tensor),
        block_(block),
        pass_(kUsual ? Pass::main : batch.pass),
        coded_(error, block, pass_),
        k_(kUsual ? kUsualKept : tensor.window.kept_in(block)),
        window_start_(tensor.window.start(block)),
        error_{reinterpret_cast<float*>(scratch)},
        levels_{reinterpret_cast<float*>(scratch + batch.layout.levels)},
        update_{reinterpret_cast<float*>(scratch + (kErrorTiles ? batch.layout.update : 0))},
        entries_(reinterpret_cast<uint32_t*>(scratch + batch.layout.entries)),
        spare_(scratch + batch.layout.spare) {}

  CT_DEVICE void run() {
    const bool surveying = pass_ == Pass::survey;
    const Selector selector(error_, block_.length, k_, unused_bits(tensor_.gradient.dtype), spare_);
    prefetch(tensor_.gradient, block_);
    fetch_window();
    selector.pad();
    // One more turn, a careful one, if the first meets a non-finite or huge value.
    for (bool careful = kErrorTiles && tensor_.statistics;; careful = true) {
      careful ? correct_gradient<true>() : correct_gradient<false>();
      __syncthreads();
      if (selector.survey() <= kLargestCodedBits) break;
    }
    if (!surveying) prefetch(tensor_.weight, block_);
    selector.select([&](int rank, int position) { move_to_window(rank, position); });
    __syncthreads();
    coded_.encode<kErrorTiles, kUsual>(error_, levels_, tensor_.rule.shrink);
    if (surveying) return;
    __syncthreads();
    rebuild_update();
    __syncthreads();
    move_weights();
  }

 private:
  // An entry is its position, with its bfloat16 value in the high half.
  static CT_DEVICE uint32_t entry_of(int position, BFloat16 value) {
    return uint32_t{value.bits} << 16 | position;
  }
  static CT_DEVICE int position_of(uint32_t entry) { return entry & 0xFFFFu; }
  static CT_DEVICE float value_of(uint32_t entry) { return bit_cast<float>(entry & kBFloat16Mask); }

  CT_DEVICE int entry_count() const { return tensor_.filled_rows * k_; }

  CT_DEVICE void fetch_window() const {
    const SparseRows& window = tensor_.window;
    const uint16_t* const offsets = window.offsets + window_start_;
    const BFloat16* const values = static_cast<BFloat16*>(window.values) + window_start_;
    struct Entry {
      uint16_t offset;
      BFloat16 value;
    };
    for_packs<1, 4>(
        entry_count(), [&](int entry) { return Entry{offsets[entry], values[entry]}; },
        [&](int i, Entry entry) {
          entries_[i] = entry_of(clamp_offset(entry.offset, block_), entry.value);
        });
  }

  CT_DEVICE void move_to_window(int rank, int position) const {
    const SparseRows& window = tensor_.window;
    const int entry = tensor_.newest_row * k_ + rank;
    const BFloat16 value = narrow<BFloat16>(error_[position]);
    error_[position] = 0.0f;
    entries_[entry] = entry_of(position, value);
    window.offsets[window_start_ + entry] = static_cast<uint16_t>(position);
    static_cast<BFloat16*>(window.values)[window_start_ + entry] = value;
  }

  template <bool kCareful>
  CT_DEVICE void correct_gradient() {
    uint32_t non_finite = 0;
    with_dtype(tensor_.gradient.dtype, [&](auto tag) {
      using G = decltype(tag);
      const auto correct = [&](auto width) {
        constexpr int kWidth = decltype(width)::value;
        struct Inputs {
          Stored<G, kWidth> gradient;
          CodePack<kWidth> codes;
        };
        for_packs<kWidth, kCareful || kWidth == 1 ? 1 : 8 / sizeof(G)>(
            block_.length,
            [&](int i) {
              return Inputs{Stored<G, kWidth>::load(tensor_.gradient, block_.begin + i),
                            coded_.template fetch<kWidth>(i)};
            },
            [&](int i, const Inputs& inputs) {
              Pack<kWidth> pack = inputs.codes.levels();
#pragma unroll
              for (int j = 0; j < kWidth; ++j) {
                float& x = pack.lane[j];
                x = round_to<ErrorPrecision<G>>(x);
                x = kCareful ? add_error_carefully<G>(inputs.gradient[j], x, gradient_squares_,
                                                      non_finite)
                             : add_error<G>(inputs.gradient[j], x);
              }
              error_.store(i, pack);
            });
      };
      const bool packs =
          kUsual || (coded_.has_whole_runs() && allows_packs(tensor_.gradient, block_));
      packs ? correct(Width<8>{}) : correct(Width<1>{});
    });
    if (pass_ != Pass::survey) add_to_counter(batch_.non_finite, non_finite);
  }

  // Fills the update tile. Roots are taken only at the window's entries.
  CT_DEVICE void rebuild_update() const {
    float2* const moments = reinterpret_cast<float2*>(spare_);
    const auto owner = [&](uint32_t entry) {
      return reinterpret_cast<int*>(&update_[position_of(entry)]);
    };
    // Of the entries at one position, any one comes to own its moments. The tile records which.
    for_threads<4>(entry_count(), [&](int entry) {
      atomicExch(owner(entries_[entry]), entry);
      moments[entry] = make_float2(0, 0);
    });
    __syncthreads();
    // Positions within a row are distinct, so a barrier between rows fixes the order of the sums.
    // One warp is enough for short rows, and its barriers are cheaper.
    if (!kUsual || in_lead_warp()) {
      MomentWeights weights = tensor_.rule.newest;
#pragma unroll 1
      for (int age = 0, row = tensor_.newest_row; age < tensor_.filled_rows; ++age) {
        const auto add = [&](int j) {
          const uint32_t entry = entries_[row * k_ + j];
          const float value = value_of(entry);
          float2& sums = moments[*owner(entry)];
          sums =
              make_float2(sums.x + value * weights.first, sums.y + value * weights.second * value);
        };
        kUsual ? for_strided<kWarpSize, 2>(lane_index(), k_, add) : for_threads(k_, add);
        kUsual ? __syncwarp() : __syncthreads();
        weights.age(tensor_.rule.betas);
        row = tensor_.row_before(row);
      }
    }
    if (kUsual) __syncthreads();
    update_.clear(block_.length);
    __syncthreads();
    for_threads(entry_count(), [&](int entry) {
      const float2 sums = moments[entry];
      if (sums.x == 0.0f) return;  // as for every entry that owns nothing
      update_[position_of(entries_[entry])] = update_from_moments(sums.x, sums.y, tensor_.rule);
    });
  }

  CT_DEVICE void move_weights() const {
    const MicroAdamRule& rule = tensor_.rule;
    const bool tallied = kErrorTiles && tensor_.statistics;
    float sums[kStatistics] = {gradient_squares_};
    with_weight_format(tensor_.weight.dtype, rule.stochastic, [&](auto tag, auto stochastic) {
      using W = decltype(tag);
      with_pack_width<W, kUsual>(tensor_.weight, block_, [&](auto width) {
        constexpr int kWidth = decltype(width)::value;
        using Weights = Stored<W, kWidth>;
        for_packs<kWidth, kWidth == 1   ? 1
                          : kErrorTiles ? 2
                                        : 4>(
            block_.length, [&](int i) { return Weights::load(tensor_.weight, block_.begin + i); },
            [&](int i, const Weights& weights) {
              Pack<kWidth> pack = update_.load<kWidth>(i), exact, levels;
              if constexpr (kErrorTiles) {
                exact = error_.load<kWidth>(i), levels = levels_.load<kWidth>(i);
              }
#pragma unroll
              for (int j = 0; j < kWidth; ++j) {
                float update = pack.lane[j];
                CodedError<float> error;
                if constexpr (kErrorTiles) {
                  error = {exact.lane[j], levels.lane[j]};
                  update = error.added_to(update, rule);
                  if (tallied) error.tally(update, 1.0f, rule, sums);
                }
                pack.lane[j] = next_weight<W, decltype(stochastic)::value>(
                    weights[j], update, kErrorTiles ? &error : nullptr,
                    static_cast<uint32_t>(block_.begin) + i + j, rule);
              }
              Weights::store(tensor_.weight, block_.begin + i, pack);
            });
      });
    });
    if (tallied) report(sums);
  }

  CT_DEVICE void report(const float (&sums)[kStatistics]) const {
#pragma unroll
    for (int which = 0; which < kStatistics; ++which) {
      const float total = reinterpret_cast<Collectives*>(spare_)->sum(sums[which]);
      if (thread_index() == 0) tensor_.statistics[block_.index * kStatistics + which] = total;
      __syncthreads();
    }
  }

  const Batch& batch_;
  const MicroAdamTensor& tensor_;
  const Block block_;
  const Pass pass_;
  const CodedBlock coded_;
  const int k_;
  const int64_t window_start_;
  const Tile error_, levels_, update_;
  uint32_t* const entries_;
  char* const spare_;  // the selector's, then the moments, then the statistics' reduction
  float gradient_squares_ = 0.0f;
};

// The plain kernel serves steps without error tiles whose scratch fits in shared memory.
template <bool kPlain>
__global__ void __launch_bounds__(kThreads, kPlain ? kResidentBlocks : 3)
    micro_adam_kernel(const __grid_constant__ Batch batch, Scratch scratch) {
  batch.for_blocks([&](int which, int64_t index) {
    const MicroAdamTensor& tensor = batch.tensors[which];
    const Tiling& tiling = tensor.window.tiling;
    const Block block = tiling.block(index);
    char* const memory = scratch.get<kPlain>();
    if (kPlain && batch.usual[which] && block.length == kUsualLength) {
      const CodedVector& error = tensor.error;
      const auto known = CodedVector::of(error.codes, error.lo, error.hi, kUsualQuantSize,
                                         Tiling::of(kUsualLength, kUsualLength));
      const Block whole{block.index, block.index * kUsualLength, kUsualLength};
      BlockStep<Variant::usual>(batch, tensor, known, whole, memory).run();
    } else if (!tensor.error.takes_part(batch.pass, block.index)) {
      return;
    } else if (batch.pass != Pass::merge) {
      constexpr Variant kVariant = kPlain ? Variant::plain : Variant::error_tiles;
      BlockStep<kVariant>(batch, tensor, tensor.error, block, memory).run();
    } else if (thread_index() == 0) {
      tensor.error.merge_edges(tiling, block);
    }
    __syncthreads();
  });
}

}  // namespace

void micro_adam(const Context& context, const MicroAdamArguments& args, Pass pass) {
  const Launcher launcher(context, "micro_adam");
  Batch batch;
  batch.non_finite = args.non_finite;
  batch.pass = pass;
  for (int64_t next = 0; next < args.count; batch.count = 0) {
    MicroAdamNeeds needs;
    for (; next < args.count && !batch.full(); ++next) {
      const MicroAdamTensor& tensor = args.tensors[next];
      needs.include(tensor);
      batch.usual[batch.count] = pass == Pass::main && has_usual_blocks(tensor);
      batch.add(tensor, tensor.window.tiling.count);
    }
    needs.error_tiles |= !launcher.fits_shared_memory(Layout::of(needs).bytes);
    batch.layout = Layout::of(needs);
    launcher.run(needs.error_tiles ? micro_adam_kernel<false> : micro_adam_kernel<true>, batch,
                 batch.blocks(), batch.layout.bytes);
  }
}

}  // namespace cuda_tools::CT_BACKEND
