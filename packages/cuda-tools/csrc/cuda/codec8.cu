#include "cuda/launch.cuh"
#include "cuda/octets.cuh"

namespace cuda_tools::CT_BACKEND {
namespace {

template <class Body>
CT_DEVICE void for_coded_octets(const Codec8Arguments& args, Body&& body) {
  const bool aligned = is_aligned(args.dense) && is_aligned(args.coded.data);
  for_blocks(Tiling::of(args.length, kOctetBlockLength), [&](const Block& block) {
    const bool wide = aligned && block.length % kCode8Block == 0;
    wide ? for_octets<true>(block, body) : for_octets<false>(block, body);
  });
}

template <bool kSigned>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    encode8_kernel(const __grid_constant__ Codec8Arguments args, Scratch) {
  for_coded_octets(args, [&](auto octet) {
    Pack<kOctet> values = DenseOctet(args.dense, octet).values(), inputs;
#pragma unroll
    for (int j = 0; j < kOctet; ++j) {
      values.lane[j] = checked_for_coding<kSigned>(values.lane[j]);
      inputs.lane[j] = encoder_input<kSigned>(values.lane[j]);
    }
    StateOctet<true>::store<kSigned>(args.coded, octet, values, inputs, args.key);
  });
}

template <bool kSigned>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    decode8_kernel(const __grid_constant__ Codec8Arguments args, Scratch) {
  for_coded_octets(args, [&](auto octet) {
    StateOctet<true> coded;
    coded.load(args.coded, octet);
    Pack<kOctet> values;
#pragma unroll
    for (int j = 0; j < kOctet; ++j) values.lane[j] = coded.value<kSigned>(j).times(1);
    store_octet(args.dense, octet, values);
  });
}

}  // namespace

void encode8(const Context& context, const Codec8Arguments& args) {
  Launcher(context, "encode8")
      .run(args.is_signed ? encode8_kernel<true> : encode8_kernel<false>, args,
           divide_up<int64_t>(args.length, kOctetBlockLength), 0);
}

void decode8(const Context& context, const Codec8Arguments& args) {
  Launcher(context, "decode8")
      .run(args.is_signed ? decode8_kernel<true> : decode8_kernel<false>, args,
           divide_up<int64_t>(args.length, kOctetBlockLength), 0);
}

}  // namespace cuda_tools::CT_BACKEND
