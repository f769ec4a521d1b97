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

// Calls body(call, index, count, elements) for each of some square matrices. Each has a
// call of its own, so that their scratch memory does not add up.
template <class Body>
void for_matrices(nb::tuple options, const Tensor& matrices, Body&& body) {
  const int64_t size = matrices.size(-1), area = size * size;
  require(size >= 1 && size <= 1 << 16, "the matrices cannot have ", size, " columns");
  const int64_t count = matrices.length() / area;
  const float* const elements = matrices.array<float>(count * area);
  for (int64_t i = 0; i < count; ++i) {
    body(Call(options, matrices.device()), i, count, elements + i * area);
  }
}

void invert(nb::tuple options, nb::handle symmetric, nb::handle out) {
  const Tensor matrices(symmetric, "the matrices");
  const auto size = static_cast<int32_t>(matrices.size(-1));
  for_matrices(options, matrices, [&](const Call& call, int64_t i, int64_t count, auto matrix) {
    float* const triangles = call.tensor(out, "out").array<float>(count * triangle(size));
    call.run_on_cpu(&Backend::invert,
                    InverseArguments{matrix, triangles + i * triangle(size), size});
  });
}

void eigh(nb::tuple options, nb::handle symmetric, nb::handle values, nb::handle vectors) {
  const Tensor matrices(symmetric, "the matrices");
  const auto size = static_cast<int32_t>(matrices.size(-1));
  for_matrices(options, matrices, [&](const Call& call, int64_t i, int64_t count, auto matrix) {
    const auto part = [&](nb::handle all, const char* name, int64_t length) {
      return call.tensor(all, name).array<float>(count * length) + i * length;
    };
    call.run_on_cpu(&Backend::eigh,
                    EighArguments{matrix, part(values, "values", size),
                                  part(vectors, "vectors", int64_t{size} * size), size});
  });
}

}  // namespace

void bind_symmetric(nb::module_& module) {
  module.def("copy_triangles", copy_triangles);
  module.def("invert", invert);
  module.def("eigh", eigh);
  module.def("patch_gram", patch_gram);
}

}  // namespace cuda_tools
