#include "bindings/formats.h"

namespace cuda_tools {
namespace {

// Work blocks hold whole quantization blocks where they can, which saves two passes.
Tiling codec_tiling(int64_t length, int64_t block_size) {
  constexpr int64_t kUsual = 4096;
  const bool fits = block_size >= 1 && block_size <= kUsual;
  return Tiling::of(length, static_cast<int32_t>(fits ? kUsual / block_size * block_size : kUsual));
}

// `coded` is a Coded4.
CodecArguments arguments(const Call& call, const Tensor& dense, Access access, nb::handle coded) {
  const auto block_size = field<int64_t>(coded, "block_size");
  const Tiling tiling = codec_tiling(dense.length(), block_size);
  return {dense.view(access),
          coded_view(call.tensor(coded.attr("codes"), "codes"), call.tensor(coded.attr("lo"), "lo"),
                     call.tensor(coded.attr("hi"), "hi"), block_size, tiling),
          tiling};
}

void encode4(nb::tuple options, nb::handle x, nb::handle coded) {
  const Tensor source(x, "x");
  const Call call(options, source.device());
  CodecArguments args = arguments(call, source, Access::read, coded);
  if (source.length() == 0) return;
  EncodingPlan plan;
  plan.add(args.coded, args.tiling);
  call.run([&](const Backend& backend, const Context& context) {
    plan.run(context, [&](Pass pass) { backend.encode4(context, args, pass); });
  });
}

void decode4(nb::tuple options, nb::handle coded, nb::handle out) {
  const Tensor target(out, "out");
  const Call call(options, target.device());
  const CodecArguments args = arguments(call, target, Access::write, coded);
  if (target.length() == 0) return;
  call.run([&](const Backend& backend, const Context& context) { backend.decode4(context, args); });
}

}  // namespace

void bind_codec4(nb::module_& module) {
  module.def("encode4", encode4);
  module.def("decode4", decode4);
}

}  // namespace cuda_tools
