// Looking for NaNs and infinities in many tensors at once.
#include "cpu/blocks.h"

namespace cuda_tools::CT_BACKEND {
namespace {

constexpr int kBlockLength = 4096;

CT_FLATTEN int64_t holds_non_finite(const WholeTensor& whole, int64_t index, char* staging) {
  const Block block = Tiling::of(whole.length, kBlockLength).block(index);
  Ints most{};
  with_dtype(whole.view.dtype, [&](auto tag) {
    const auto* const values = open_block<decltype(tag)>(whole.view, block, staging);
    for_vectors(0, block.length, [&](int i, auto count) {
      most = greater(most, magnitude(load(values + i, count)));
    });
  });
  return reduce(most, kGreater) >= kInfinityBits;
}

}  // namespace

void find_non_finite(const Context& context, const FiniteArguments& args) {
  const auto blocks_of = [](const WholeTensor& whole) {
    return divide_up<int64_t>(whole.length, kBlockLength);
  };
  for_tensor_blocks(context, args.wholes, args.count, blocks_of, 4 * kBlockLength, args.found,
                    holds_non_finite);
}

}  // namespace cuda_tools::CT_BACKEND
