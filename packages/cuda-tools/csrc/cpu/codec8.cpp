#include "common/codec8.h"

#include "cpu/blocks.h"
#include "cpu/simd_codes.h"

namespace cuda_tools::CT_BACKEND {
namespace {

// Calls body(is_signed, block, tile, staging) for each block of the code.
template <class Body>
void for_coded_blocks(const Context& context, const Codec8Arguments& args, Body&& body) {
  const int64_t bytes = tile_bytes(kCode8Block);
  for_blocks(context, Tiling::of(args.length, kCode8Block), 2 * bytes,
             [&](const Block& block, char* scratch) CT_FLATTEN {
               float* const tile = reinterpret_cast<float*>(scratch);
               args.is_signed ? body(std::true_type{}, block, tile, scratch + bytes)
                              : body(std::false_type{}, block, tile, scratch + bytes);
             });
}

}  // namespace

void encode8(const Context& context, const Codec8Arguments& args) {
  for_coded_blocks(
      context, args, [&](auto is_signed, const Block& block, float* tile, char* staging) {
        constexpr bool kSigned = is_signed;
        Ints most{};
        read_tile(args.dense, block, tile, staging, [&](Floats x) {
          x = checked_for_coding<kSigned>(x);
          most = greater(most, magnitude(x));
          return encoder_input<kSigned>(x == x ? x : Floats{});
        });
        const auto scale = Scale8<float>::of<kSigned>(bit_cast<float>(reduce(most, kGreater)));
        args.coded.scales[block.begin / kCode8Block] = scale.scale;
        RandomVectors random(args.key, block.begin);
        for (int i = 0; i < block.length; i += kQuad) {
          Words codes[4];
#pragma GCC unroll 4
          for (int j = 0; j < 4; ++j) {
            const Floats uniform = fraction_of<Floats>(random.next().sixteen());
            codes[j] = code_of<kSigned>(load(tile + i + j * kLanes), scale, uniform);
          }
          store_saturated(reinterpret_cast<Code8<kSigned>*>(staging + i), codes);
        }
        memcpy(static_cast<char*>(args.coded.data) + block.begin, staging, block.length);
      });
}

void decode8(const Context& context, const Codec8Arguments& args) {
  for_coded_blocks(
      context, args, [&](auto is_signed, const Block& block, float* tile, char* staging) {
        const Decoder8<is_signed> decoder(args.coded.scales[block.begin / kCode8Block]);
        memcpy(staging, static_cast<char*>(args.coded.data) + block.begin, block.length);
        for (int i = 0; i < block.length; i += kLanes) {
          store(tile + i, decoder.decode(bytes_as_floats<Code8<is_signed>>(staging + i)));
        }
        write_tile(args.dense, block, tile, staging);
      });
}

}  // namespace cuda_tools::CT_BACKEND
