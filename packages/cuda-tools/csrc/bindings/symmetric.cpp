#include "bindings/call.h"

namespace cuda_tools {
namespace {

void copy_triangles(nb::tuple options, nb::handle full, nb::handle packed, bool packs,
                    double weight) {
  const Tensor matrices(full, "the matrices");
  const Call call(options, matrices.device());
  const Tensor triangles = call.tensor(packed, "the triangles");
  const int64_t size = matrices.size(-1);
  require(matrices.size(-2) == size, "the matrices must be square, not ", matrices.shape());
  if (matrices.length() == 0) return;
  const int64_t count = matrices.length() / (size * size);
  const auto data = [&](const Tensor& tensor, int64_t length) -> void* {
    if (matrices.holds<double>()) return tensor.array<double>(length);
    return tensor.array<float>(length);
  };
  const TriangleArguments args{data(matrices, matrices.length()),
                               data(triangles, count * triangle(size)),
                               matrices.holds<double>(),
                               packs,
                               count,
                               static_cast<int32_t>(size),
                               weight};
  call.run([&](const Backend& backend, const Context& context) {
    backend.copy_triangles(context, args);
  });
}

// `patches` is a Patches.
PatchAxis axis_of(const Tensor& images, nb::handle patches, int which) {
  const auto pair = [&](const char* name) {
    return read<int64_t>(patches.attr(name)[which], name);
  };
  const int64_t numbers[] = {images.size(which - 2), pair("kernel"), pair("stride"),
                             pair("dilation"),       pair("before"), pair("after")};
  for (int i = 0; i < 6; ++i) {
    require(numbers[i] >= (i < 4) && numbers[i] <= (i == 1 ? kMostTaps : 1 << 24),
            "a length, kernel, stride, dilation or padding cannot be ", numbers[i]);
  }
  const auto at = [&](int i) { return static_cast<int32_t>(numbers[i]); };
  const PatchAxis axis{at(0), at(1), at(2), at(3), at(4), at(5)};
  require(axis.padded() > (axis.taps - 1) * axis.dilation, "the kernel exceeds the padded images");
  return axis;
}

void patch_gram(nb::tuple options, nb::handle x, nb::handle patches, nb::handle out, float scale,
                float weight) {
  const Tensor images(x, "the images");
  const Call call(options, images.device());
  if (images.length() == 0) return;
  const DenseView view = images.view(Access::read);
  const PatchAxis rows = axis_of(images, patches, 0), columns = axis_of(images, patches, 1);
  const int64_t channels = images.size(-3), area = int64_t{rows.length} * columns.length;
  const int64_t size = channels * rows.taps * columns.taps,
                count = images.length() / (channels * area);
  require(size <= 1 << 20, "a patch cannot have ", size, " elements");
  require(double(count) * rows.padded() * columns.padded() * channels < 1e15,
          "the padding is too large");
  const bool channels_last =
      view.dims >= 2 && view.sizes[0] == area && view.strides[0] == channels &&
      view.sizes[1] == channels && view.strides[1] == 1 &&
      (view.dims == 2 || (view.dims == 3 && view.strides[2] == area * channels));
  require(view.contiguous() || channels_last, "the images must be contiguous or channels-last");
  const PatchGramArguments args{view.data,
                                view.dtype,
                                channels_last || area == 1,
                                count,
                                static_cast<int32_t>(channels),
                                rows,
                                columns,
                                scale,
                                weight,
                                call.tensor(out, "out").array<float>(triangle(size))};
  call.run_on_cpu(&Backend::patch_gram, args);
}

int64_t side_of(const Tensor& matrix) {
  const int64_t size = matrix.size(-1);
  require(size >= 1 && size <= 1 << 16, "the matrix cannot have ", size, " columns");
  return size;
}

void invert(nb::tuple options, nb::handle symmetric, nb::handle out) {
  const Tensor matrix(symmetric, "the matrix");
  const Call call(options, matrix.device());
  const int64_t size = side_of(matrix);
  const InverseArguments args{matrix.array<float>(size * size),
                              call.tensor(out, "out").array<float>(triangle(size)),
                              static_cast<int32_t>(size)};
  call.run_on_cpu(&Backend::invert, args);
}

void eigh(nb::tuple options, nb::handle symmetric, nb::handle values, nb::handle vectors) {
  const Tensor matrix(symmetric, "the matrix");
  const Call call(options, matrix.device());
  const int64_t size = side_of(matrix);
  const EighArguments args{
      matrix.array<float>(size * size), call.tensor(values, "values").array<float>(size),
      call.tensor(vectors, "vectors").array<float>(size * size), static_cast<int32_t>(size)};
  call.run_on_cpu(&Backend::eigh, args);
}

}  // namespace

void bind_symmetric(nb::module_& module) {
  module.def("copy_triangles", copy_triangles);
  module.def("invert", invert);
  module.def("eigh", eigh);
  module.def("patch_gram", patch_gram);
}

}  // namespace cuda_tools
