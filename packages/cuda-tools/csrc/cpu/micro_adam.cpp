// MicroAdam's step. Each block goes through all stages while it is in L1.
#include "cpu/codec4.h"
#include "cpu/moments.h"
#include "cpu/selection.h"

namespace cuda_tools::CT_BACKEND {
namespace {

// Where a thread's tiles and lists lie in its scratch memory.
struct Layout {
  int64_t error, levels, update, moments, staging, selection, bytes;

  explicit Layout(const MicroAdamNeeds& needs) {
    const int64_t tile = tile_bytes(needs.block_length);
    Partition scratch;
    error = scratch.take(tile);
    levels = scratch.take(needs.error_tiles ? tile : 0);
    update = scratch.take(needs.error_tiles ? tile : 0);
    moments = scratch.take(WindowMoments::scratch_bytes(needs.entries));
    staging = scratch.take(tile);
    selection = scratch.take(Selector::scratch_bytes(needs.block_length));
    bytes = scratch.size();
  }
};

template <bool kErrorTiles>
class BlockStep {
 public:
  BlockStep(const MicroAdamTensor& tensor, Block block, Pass pass, const Layout& layout,
            char* scratch)
      : tensor_(tensor),
        block_(block),
        pass_(pass),
        k_(tensor.window.kept_in(block)),
        error_(reinterpret_cast<float*>(scratch + layout.error)),
        levels_(reinterpret_cast<float*>(scratch + layout.levels)),
        update_(kErrorTiles ? reinterpret_cast<float*>(scratch + layout.update) : error_),
        moments_(tensor, block, scratch + layout.moments),
        staging_(scratch + layout.staging),
        selector_(error_, block.length, k_, unused_bits(tensor.gradient.dtype),
                  scratch + layout.selection),
        prefetch_{
            Stream(tensor.weight, pass == Pass::survey ? Block{} : half_ahead(block), ticks()),
            Stream(tensor.gradient, tensor.window.tiling.block(block.index + 1), ticks())} {}

  // Returns how many gradient elements were not finite.
  int64_t run() {
    if (!tensor_.statistics) correct_gradient<false>();
    if (tensor_.statistics || selector_.survey() > kLargestCodedBits) {
      correct_gradient<true>();
      selector_.survey();
    }
    if (selects()) select();
    remove_newest_row();
    prefetch_next_error();
    encode();
    if (pass_ == Pass::survey) return 0;
    sum_moments();
    if (moves_only_entries()) {
      move_entries();
    } else {
      spread_update();
      move_weights();
    }
    return non_finite_;
  }

 private:
  // If there is a survey pass, it does that for the later ones.
  bool selects() const { return !tensor_.error.straddles || pass_ == Pass::survey; }

  // About how often the stages between reading the gradient and moving the weights tick.
  int ticks() const {
    const int words = divide_up(block_.length, 64);
    if (pass_ == Pass::survey) return 3 * words;
    return (selects() ? 4 : 2) * words + entries() / 4 + entries() / kLanes;
  }

  // The weights are needed well before the last tick.
  static Block half_ahead(const Block& block) {
    return {block.index, block.begin + block.length / 2, block.length};
  }

  int entries() const { return moments_.entries(); }

  // Without decay, a weight that is not in the window stays as it is.
  bool moves_only_entries() const {
    return !kErrorTiles && tensor_.rule.decay == 1.0f && entries() <= block_.length / 4;
  }

  void prefetch_next_error() const {
    const Tiling& tiling = tensor_.window.tiling;
    if (block_.index + 1 == tiling.count) return;
    const Block next = tiling.block(block_.index + 1);
    const CodedVector& coded = tensor_.error;
    const int64_t bounds = coded.segments(next).first;
    prefetch_range(coded.codes + next.begin / 2, next.length / 2);
    prefetch_range(coded.lo + bounds, 2 * coded.segments_per_block);
    prefetch_range(coded.hi + bounds, 2 * coded.segments_per_block);
  }

  template <bool kCareful>
  [[gnu::noinline]] CT_FLATTEN void correct_gradient() {
    Floats squares{};
    Words non_finite{};
    with_dtype(tensor_.gradient.dtype, [&](auto tag) {
      using G = decltype(tag);
      const G* const gradient = open_block<G>(tensor_.gradient, block_, staging_);
      float* const error = error_;
      GroupMaxima groups = selector_.groups();
      const auto correct = [&](int64_t i, Floats decoded, auto count) CT_INLINED {
        const Floats g = load(gradient + i, count);
        const Floats sum = kCareful ? add_error_carefully<G>(g, decoded, squares, non_finite)
                                    : add_error<G>(g, decoded);
        store(error + i, sum);
        groups.observe(i, first_lanes(sum, count, Floats{}));
      };
      decode_block<ErrorPrecision<G>>(tensor_.error, block_, pass_, correct);
      groups.flush();
    });
    if constexpr (kCareful) {
      gradient_squares_ = squares;
      non_finite_ = reduce(non_finite, kAdd);
    }
  }

  [[gnu::noinline]] CT_FLATTEN void select() {
    Prefetcher prefetch = prefetch_;
    Selector selector = selector_;
    const int32_t* chosen = selector.select(prefetch);
    write_row<BFloat16>(tensor_.window, block_, tensor_.newest_row, error_, chosen);
    prefetch_ = prefetch;
  }

  void remove_newest_row() const {
    const uint16_t* row = tensor_.window.offsets + tensor_.window.start(block_, tensor_.newest_row);
    float* const error = error_;
    for_fetched(
        k_, [row](int64_t j) { return row[j]; },
        [error](int, int position) { error[position] = 0; });
  }

  [[gnu::noinline]] CT_FLATTEN void encode() {
    Prefetcher prefetch = prefetch_;
    encode_block<kErrorTiles>(tensor_.error, block_, pass_, error_, prefetch, levels_,
                              tensor_.rule.shrink);
    prefetch_ = prefetch;
  }

  [[gnu::noinline]] CT_FLATTEN void sum_moments() {
    if constexpr (kErrorTiles) memset(update_, 0, block_.length * sizeof(float));
    moments_.sum(update_, prefetch_);
  }

  [[gnu::noinline]] CT_FLATTEN void spread_update() {
    moments_.write(update_, prefetch_, [](int64_t, Floats update) { return update; });
  }

  [[gnu::noinline]] CT_FLATTEN void move_entries() {
    const MicroAdamRule rule = tensor_.rule;
    const int32_t* const positions = moments_.positions();
    const uint32_t start = block_.begin;
    with_weight_format(tensor_.weight.dtype, rule.stochastic, [&](auto tag, auto stochastic) {
      using W = decltype(tag);
      W* const weights = open_block<W>(tensor_.weight, block_, staging_);
      moments_.write(weights, prefetch_, [&](int64_t entry, Floats update) {
        const Words places = load_raw<Words>(positions + entry) + start;
        return next_weight<W, stochastic, Floats>(gather(weights, positions + entry), update,
                                                  nullptr, places, rule);
      });
      close_block(tensor_.weight, block_, weights);
    });
  }

  [[gnu::noinline]] CT_FLATTEN void move_weights() {
    const MicroAdamRule rule = tensor_.rule;
    const float *const updates = update_, *const exact = error_, *const levels = levels_;
    const bool tallied = tensor_.statistics;
    const Words start = lane_numbers() + static_cast<uint32_t>(block_.begin);
    Floats sums[kStatistics] = {};
    with_weight_format(tensor_.weight.dtype, rule.stochastic, [&](auto tag, auto stochastic) {
      using W = decltype(tag);
      W* const weights = open_block<W>(tensor_.weight, block_, staging_);
      const auto move = [&](int i, auto count) {
        Floats update = load(updates + i);
        CodedError<Floats> error;
        if constexpr (kErrorTiles) {
          error = {load(exact + i), load(levels + i)};
          update = error.added_to(update, rule);
          if (tallied)
            error.tally(update, first_lanes(splat<Floats>(1), count, Floats{}), rule, sums);
        }
        store(weights + i,
              next_weight<W, stochastic>(load(weights + i, count), update,
                                         kErrorTiles ? &error : nullptr, start + i, rule),
              count);
      };
      for_vectors(0, block_.length, move);
      close_block(tensor_.weight, block_, weights);
    });
    if (kErrorTiles && tallied) {
      sums[kGradientSquares] = gradient_squares_;
      float* const statistics = tensor_.statistics + block_.index * kStatistics;
      for (int which = 0; which < kStatistics; ++which)
        statistics[which] = reduce(sums[which], kAdd);
    }
  }

  const MicroAdamTensor& tensor_;
  const Block block_;
  const Pass pass_;
  const int k_;
  float *const error_, *const levels_, *const update_;
  const WindowMoments moments_;
  char* const staging_;
  Selector selector_;
  Prefetcher prefetch_;
  Floats gradient_squares_{};
  int64_t non_finite_ = 0;
};

int64_t step_block(const MicroAdamTensor& tensor, int64_t index, Pass pass, const Layout& layout,
                   char* scratch) {
  if (!tensor.error.takes_part(pass, index)) return 0;
  const Block block = tensor.window.tiling.block(index);
  if (pass == Pass::merge) {
    tensor.error.merge_edges(tensor.window.tiling, block);
    return 0;
  }
  return tensor.needs_error_tiles() ? BlockStep<true>(tensor, block, pass, layout, scratch).run()
                                    : BlockStep<false>(tensor, block, pass, layout, scratch).run();
}

}  // namespace

void micro_adam(const Context& context, const MicroAdamArguments& args, Pass pass) {
  MicroAdamNeeds needs;
  for (int64_t i = 0; i < args.count; ++i) needs.include(args.tensors[i]);
  const Layout layout(needs);
  const auto blocks_of = [](const MicroAdamTensor& tensor) { return tensor.window.tiling.count; };
  for_tensor_blocks(context, args.tensors, args.count, blocks_of, layout.bytes, args.non_finite,
                    [&](const MicroAdamTensor& tensor, int64_t index, char* scratch) {
                      return step_block(tensor, index, pass, layout, scratch);
                    });
}

}  // namespace cuda_tools::CT_BACKEND
