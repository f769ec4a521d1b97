#include "bindings/formats.h"

namespace cuda_tools {
namespace {

// `coded` is a Coded8.
template <Access kAccess>
void run(nb::tuple options, const Tensor& dense, nb::handle coded, uint32_t key) {
  const Call call(options, dense.device());
  const Tensor codes = call.tensor(coded.attr("codes"), "codes");
  const bool is_signed = codes.holds<int8_t>();
  const Codec8Arguments args{
      dense.view(kAccess),
      coded8_view(codes, call.tensor(coded.attr("scales"), "scales"), is_signed, dense.length()),
      dense.length(), is_signed, key};
  if (dense.length() == 0) return;
  call.run([&](const Backend& backend, const Context& context) {
    (kAccess == Access::read ? backend.encode8 : backend.decode8)(context, args);
  });
}

}  // namespace

void bind_codec8(nb::module_& module) {
  module.def("encode8", [](nb::tuple options, nb::handle x, nb::handle coded, uint32_t key) {
    run<Access::read>(options, Tensor(x, "x"), coded, key);
  });
  module.def("decode8", [](nb::tuple options, nb::handle coded, nb::handle out) {
    run<Access::write>(options, Tensor(out, "out"), coded, 0);
  });
}

}  // namespace cuda_tools
