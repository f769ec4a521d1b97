// Dot products with 8-bit coded rows, through cuda-tools' own decoder and without a decoded copy.
#include <cuda_tools/codec8.h>
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

namespace nb = nanobind;

template <class T, int kDims>
using Array = nb::ndarray<T, nb::ndim<kDims>, nb::c_contig, nb::device::cpu>;

void scores(Array<const int8_t, 2> codes, Array<const float, 1> scales, Array<const float, 1> query,
            Array<float, 1> out) {
  const size_t width = codes.shape(1), block = cuda_tools::kCode8Block;
  if (query.size() != width || out.size() != codes.shape(0) ||
      scales.size() != cuda_tools::divide_up(codes.size(), block)) {
    throw nb::value_error("the codes, scales, query and result do not fit together");
  }
  for (size_t row = 0; row < out.size(); ++row) {
    float sum = 0;
    for (size_t column = 0; column < width; ++column) {
      const cuda_tools::Decoder8<true> decoder(scales((row * width + column) / block));
      sum += decoder.decode<float>(codes(row, column)) * query(column);
    }
    out(row) = sum;
  }
}

NB_MODULE(_scores, module) {
  module.def("scores", scores, nb::arg(), nb::arg(), nb::arg(), nb::arg().noconvert());
}
