#include "cpu/codec8.h"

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
          return encoder_input<kSigned>(x);
        });
        const CodedBlock8<kSigned> coded(args.coded, block.begin);
        const float factor = coded.start_encoding(most);
        RandomVectors random(args.key, block.begin);
        for_vectors(0, block.length, [&](int i, auto count) {
          coded.write(i, count,
                      code_of<kSigned>(load(tile + i), factor, random.next().fraction<Floats>()));
        });
      });
}

void decode8(const Context& context, const Codec8Arguments& args) {
  for_coded_blocks(
      context, args, [&](auto is_signed, const Block& block, float* tile, char* staging) {
        const CodedBlock8<is_signed> coded(args.coded, block.begin);
        const auto decoder = coded.decoder();
        for_vectors(0, block.length,
                    [&](int i, auto count) { store(tile + i, coded.read(decoder, i, count)); });
        write_tile(args.dense, block, tile, staging);
      });
}

}  // namespace cuda_tools::CT_BACKEND
