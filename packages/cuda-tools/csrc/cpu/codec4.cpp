#include "cpu/codec4.h"

#include "cpu/prefetch.h"

namespace cuda_tools::CT_BACKEND {

void encode4(const Context& context, const CodecArguments& args, Pass pass) {
  const int64_t bytes = tile_bytes(args.tiling.longest());
  for_blocks(context, args.tiling, 2 * bytes, [&](const Block& block, char* scratch) CT_FLATTEN {
    if (!args.coded.takes_part(pass, block.index)) return;
    if (pass == Pass::merge) return args.coded.merge_edges(args.tiling, block);
    float* const tile = reinterpret_cast<float*>(scratch);
    read_tile(args.dense, block, tile, scratch + bytes,
              [](Floats x) { return clamp_or_poison(x); });
    NoPrefetch none;
    encode_block<false>(args.coded, block, pass, tile, none);
  });
}

void decode4(const Context& context, const CodecArguments& args) {
  const int64_t bytes = tile_bytes(args.tiling.longest());
  for_blocks(context, args.tiling, bytes, [&](const Block& block, char* staging) CT_FLATTEN {
    with_dtype(args.dense.dtype, [&](auto tag) {
      using T = decltype(tag);
      T* const target = block_target<T>(args.dense, block, staging);
      decode_block<T>(args.coded, block, Pass::main,
                      [target](int i, Floats x, auto count) { store(target + i, x, count); });
      close_block(args.dense, block, target);
    });
  });
}

}  // namespace cuda_tools::CT_BACKEND
