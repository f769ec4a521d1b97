// MicroAdam's step. Each block goes through all stages while it is in L1.
#include "cpu/codec4.h"
#include "cpu/prefetch.h"
#include "cpu/selection.h"

namespace cuda_tools::CT_BACKEND {
namespace {

typedef float MomentPair __attribute__((vector_size(8)));

// Where a thread's tiles and lists lie in its scratch memory.
struct Layout {
  int64_t error, levels, update, moments, positions, staging, selection, bytes;

  explicit Layout(const MicroAdamNeeds& needs) {
    const int64_t tile = tile_bytes(needs.block_length), entries = needs.entries + 2 * kLanes;
    Partition scratch;
    error = scratch.take(tile);
    levels = scratch.take(needs.error_tiles ? tile : 0);
    update = scratch.take(needs.error_tiles ? tile : 0);
    moments = scratch.take(entries * sizeof(MomentPair));
    positions = scratch.take(entries * sizeof(int32_t));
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
        moments_(reinterpret_cast<MomentPair*>(scratch + layout.moments) + kLanes),
        positions_(reinterpret_cast<int32_t*>(scratch + layout.positions)),
        staging_(scratch + layout.staging),
        selector_(error_, block.length, k_, unused_bits(tensor.gradient.dtype),
                  scratch + layout.selection),
        prefetch_{
            Stream(tensor.weight, pass == Pass::survey ? Block{} : half_ahead(block), ticks()),
            Stream(tensor.gradient, tensor.window.tiling.block(block.index + 1), ticks())} {}

  // Returns how many gradient elements were not finite.
  int64_t run() {
    const bool surveyed = tensor_.error.straddles && pass_ != Pass::survey;
    if (surveyed || tensor_.statistics) {
      correct_gradient<true>();
    } else {
      correct_gradient<false>();
    }
    prefetch_next_state();
    if (!surveyed) select();
    remove_newest_row();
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
  // About how often the stages between reading the gradient and moving the weights tick.
  int ticks() const {
    const int listed = pass_ == Pass::survey ? 0 : entries();
    return 4 * divide_up(block_.length, 64) + listed / 4 + listed / kLanes;
  }

  // The weights are needed well before the last tick.
  static Block half_ahead(const Block& block) {
    return {block.index, block.begin + block.length / 2, block.length};
  }

  int entries() const { return tensor_.filled_rows * k_; }

  // Without decay, a weight that is not in the window stays as it is.
  bool moves_only_entries() const {
    return !kErrorTiles && tensor_.rule.decay == 1.0f && entries() <= block_.length / 4;
  }

  void prefetch_next_state() const {
    const SparseRows& window = tensor_.window;
    if (block_.index + 1 == window.tiling.count) return;
    const Block next = window.tiling.block(block_.index + 1);
    const int64_t row_bytes = 2 * tensor_.filled_rows * window.kept_in(next);
    const CodedVector& coded = tensor_.error;
    prefetch_range(coded.codes + next.begin / 2, next.length / 2);
    const int64_t bounds = coded.segments(next).first;
    prefetch_range(coded.lo + bounds, 2 * coded.segments_per_block);
    prefetch_range(coded.hi + bounds, 2 * coded.segments_per_block);
    prefetch_range(window.offsets + window.start(next), row_bytes);
    prefetch_range(static_cast<BFloat16*>(window.values) + window.start(next), row_bytes);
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
      const auto correct = [&](int64_t i, Floats decoded, auto count) {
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
    if (selector.survey() > kLargestCodedBits) {
      correct_gradient<true>();
      selector.survey();
    }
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

  // Lists each entry's position and its terms of the two moments, newest row first.
  CT_INLINE void list_entries() const {
    const SparseRows& window = tensor_.window;
    const uint16_t* const offsets = window.offsets + window.start(block_);
    const BFloat16* const values = static_cast<BFloat16*>(window.values) + window.start(block_);
    const int k = k_, entries = this->entries();
    const Ints last = Ints{} + (block_.length - 1);
    int32_t* const positions = positions_;
    float* const terms = reinterpret_cast<float*>(moments_);
    MomentWeights weights = tensor_.rule.newest;
    for (int to = 0, row = tensor_.newest_row; to < entries; to += k) {
      // Whole vectors may run into the next row, whose own turn overwrites the surplus.
      const int from = row * k, length = lesser(round_up(k, kLanes), entries - from);
      for_vectors(0, length, [&](int j, auto count) {
        const Ints position = Ints(widen_shorts(load_raw<Shorts>(offsets + from + j, count)));
        const Floats value = load(values + from + j, count);
        const Floats first = value * weights.first, second = value * weights.second * value;
        store_raw(positions + to + j, lesser(position, last));
        store(terms + 2 * (to + j), interleave<0>(first, second));
        store(terms + 2 * (to + j) + kLanes, interleave<1>(first, second));
      });
      weights.age(tensor_.rule.betas);
      row = tensor_.row_before(row);
    }
    store_raw(positions + entries, Ints{});
  }

  // Calls use(entry, position) for each entry in order.
  template <class Use>
  CT_INLINE void for_entries(Prefetcher& prefetch, Use use) const {
    const int32_t* const positions = positions_;
    for_fetched(
        entries(), [positions](int64_t entry) { return int64_t{positions[entry]}; }, use,
        [&] { prefetch.tick(); });
  }

  // Gives the last entry at each position the whole moments there. So what is written for the
  // entries in order ends up right.
  [[gnu::noinline]] CT_FLATTEN void sum_moments() {
    Prefetcher prefetch = prefetch_;
    MomentPair* const moments = moments_;
    float* const latest = update_;  // 1 + the latest entry seen at each position
    list_entries();
    if constexpr (kErrorTiles) memset(latest, 0, block_.length * sizeof(float));
    moments[-1] = MomentPair{};
    for_entries(prefetch, [&](int64_t entry, int64_t position) {
      moments[entry] += moments[int64_t{bit_cast<int32_t>(latest[position])} - 1];
      latest[position] = bit_cast<float>(static_cast<int32_t>(entry + 1));
    });
    prefetch_ = prefetch;
  }

  // Writes value(the first entry, updates) of each vector of entries to its positions in `target`.
  // Roots are taken only here.
  template <class T, class Value>
  CT_INLINE void write_entries(T* target, Value value) {
    Prefetcher prefetch = prefetch_;
    const MicroAdamRule rule = tensor_.rule;
    const float* const terms = reinterpret_cast<const float*>(moments_);
    T* const values = reinterpret_cast<T*>(moments_);
    for (int64_t entry = 0, end = entries(); entry < end; entry += kLanes) {
      const Floats a = load(terms + 2 * entry), b = load(terms + 2 * entry + kLanes);
      store(values + entry,
            value(entry, update_from_moments(even_lanes(a, b), odd_lanes(a, b), rule)));
      prefetch.tick();
    }
    for_entries(prefetch, [&](int64_t entry, int64_t position) {
      store_raw(target + position, load_raw<T>(values + entry));
    });
    prefetch_ = prefetch;
  }

  [[gnu::noinline]] CT_FLATTEN void spread_update() {
    write_entries(update_, [](int64_t, Floats update) { return update; });
  }

  [[gnu::noinline]] CT_FLATTEN void move_entries() {
    const MicroAdamRule rule = tensor_.rule;
    const int32_t* const positions = positions_;
    const uint32_t start = block_.begin;
    with_weight_format(tensor_, [&](auto tag, auto stochastic) {
      using W = decltype(tag);
      W* const weights = open_block<W>(tensor_.weight, block_, staging_);
      write_entries(weights, [&](int64_t entry, Floats update) {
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
    with_weight_format(tensor_, [&](auto tag, auto stochastic) {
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
  MomentPair* const moments_;
  int32_t* const positions_;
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
