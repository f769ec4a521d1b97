#include "cuda/codec4.cuh"
#include "cuda/launch.cuh"

namespace cuda_tools::CT_BACKEND {
namespace {

struct EncodeArguments : CodecArguments {
  Pass pass;
};

__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    encode4_kernel(const __grid_constant__ EncodeArguments args, Scratch scratch) {
  const Tile tile{reinterpret_cast<float*>(scratch.get<true>())};
  for_blocks(args.tiling, [&](const Block& block) {
    if (!args.coded.takes_part(args.pass, block.index)) return;
    if (args.pass == Pass::merge) {
      if (thread_index() == 0) args.coded.merge_edges(args.tiling, block);
      return;
    }
    read_tile(args.dense, block, tile, [](float x) { return clamp_or_poison(x); });
    __syncthreads();
    CodedBlock(args.coded, block, args.pass).encode<false>(tile);
  });
}

__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    decode4_kernel(const __grid_constant__ CodecArguments args, Scratch scratch) {
  const Tile tile{reinterpret_cast<float*>(scratch.get<true>())};
  for_blocks(args.tiling, [&](const Block& block) {
    const CodedBlock coded(args.coded, block, Pass::main);
    const auto decode = [&](auto width) {
      constexpr int kWidth = decltype(width)::value;
      for_packs<kWidth, 4>(
          block.length, [&](int i) { return coded.fetch<kWidth>(i); },
          [&](int i, const CodePack<kWidth>& codes) {
            Pack<kWidth> levels = codes.levels();
            if (args.dense.dtype == DType::float16) {
#pragma unroll
              for (float& level : levels.lane) level = within_float16(level);
            }
            tile.store(i, levels);
          });
    };
    coded.has_whole_runs() ? decode(Width<8>{}) : decode(Width<1>{});
    __syncthreads();
    write_tile(args.dense, block, tile);
  });
}

}  // namespace

void encode4(const Context& context, const CodecArguments& args, Pass pass) {
  Launcher(context, "encode4")
      .run(encode4_kernel, EncodeArguments{args, pass}, args.tiling.count,
           Tile::bytes(args.tiling.longest()));
}

void decode4(const Context& context, const CodecArguments& args) {
  Launcher(context, "decode4")
      .run(decode4_kernel, args, args.tiling.count, Tile::bytes(args.tiling.longest()));
}

}  // namespace cuda_tools::CT_BACKEND
