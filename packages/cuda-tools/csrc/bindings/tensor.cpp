#include "bindings/tensor.h"

#include <algorithm>

namespace cuda_tools {
namespace {

// DLPack 1.x's DLPackExchangeAPI, with the entries that are not used here left untyped.
struct ExchangeTable {
  uint32_t major_version, minor_version;
  void* older_table;
  void* unused[3];
  int (*borrow_tensor)(void* object, nb::dlpack::dltensor* out);
  int (*current_stream)(int32_t device_type, int32_t device_index, void** out);
};

struct Torch {
  nb::handle tensor_type;
  const ExchangeTable* table;
};

const Torch& torch() {
  static const Torch found = [] {
    const nb::handle type = nb::module_::import_("torch").attr("Tensor");
    const auto capsule = nb::cast<nb::capsule>(type.attr("__dlpack_c_exchange_api__"));
    const auto* table = static_cast<const ExchangeTable*>(capsule.data("dlpack_exchange_api"));
    require(table->major_version == 1, "this PyTorch speaks DLPack ", table->major_version,
            ", and cuda-tools needs version 1");
    return Torch{type, table};
  }();
  return found;
}

std::string name_of(nb::dlpack::dtype dtype) {
  const char* const kinds[] = {"int", "uint", "float", "opaque", "bfloat", "complex", "bool"};
  return concatenate(dtype.code < 7 ? kinds[dtype.code] : "float", int{dtype.bits});
}

// Conservative: each stride must clear all that the smaller ones span.
bool may_overlap_itself(const DenseView& view) {
  std::pair<int64_t, int64_t> dims[kMaxDims];
  for (int dim = 0; dim < view.dims; ++dim) dims[dim] = {view.strides[dim], view.sizes[dim]};
  std::partial_sort(dims, dims + view.dims, dims + view.dims);
  int64_t span = 0;
  for (int dim = 0; dim < view.dims; ++dim) {
    if (dims[dim].first <= span) return true;
    span += dims[dim].first * (dims[dim].second - 1);
  }
  return false;
}

}  // namespace

std::ostream& operator<<(std::ostream& out, Device device) {
  if (device.is_cpu()) return out << "cpu";
  return device.is_cuda() ? out << "cuda:" << device.index : out << "DLPack device " << device.type;
}

void* current_stream(Device device) {
  void* stream = nullptr;
  if (torch().table->current_stream(device.type, device.index, &stream)) throw nb::python_error();
  return stream;
}

Tensor::Tensor(nb::handle object, const char* name) : name_(name) {
  if (!PyObject_TypeCheck(object.ptr(),
                          reinterpret_cast<PyTypeObject*>(torch().tensor_type.ptr()))) {
    throw nb::type_error(
        concatenate(name, " must be a tensor, not ", nb::inst_name(object).c_str()).c_str());
  }
  if (torch().table->borrow_tensor(object.ptr(), &tensor_)) {
    nb::python_error cause;
    nb::raise_from(cause, PyExc_ValueError, "%s must be a dense CPU or CUDA tensor", name);
  }
  for (int dim = 0; dim < tensor_.ndim; ++dim) length_ *= tensor_.shape[dim];
  if (length_ == 0) return;
  require(tensor_.data != nullptr, name,
          " has no memory of its own; for a DTensor, pass its local shard");
  // Weights mapped from a safetensors file can start at any byte. CPU kernels take them as they
  // are.
  if (!device().is_cpu()) require_alignment();
}

void Tensor::require_alignment() const {
  const uintptr_t low_bits = divide_up<int>(tensor_.dtype.bits, 8) - 1;
  require((reinterpret_cast<uintptr_t>(data()) & low_bits) == 0, name_,
          " is not aligned to its element size; clone it");
}

int64_t Tensor::size(int dim) const {
  require(tensor_.ndim >= -dim, name_, " must have at least ", -dim, " dimensions");
  return tensor_.shape[tensor_.ndim + dim];
}

bool Tensor::same_shape(const Tensor& other) const {
  return std::equal(tensor_.shape, tensor_.shape + tensor_.ndim, other.tensor_.shape,
                    other.tensor_.shape + other.tensor_.ndim);
}

std::string Tensor::shape() const {
  std::string text;
  for (int dim = 0; dim < tensor_.ndim; ++dim)
    text += concatenate(dim ? ", " : "", tensor_.shape[dim]);
  return "[" + text + "]";
}

DType Tensor::float_dtype() const {
  if (tensor_.dtype == dtype_of<float>()) return DType::float32;
  if (tensor_.dtype == dtype_of<BFloat16>()) return DType::bfloat16;
  if (tensor_.dtype == dtype_of<Float16>()) return DType::float16;
  throw nb::type_error(
      concatenate(name_, " must be float32, bfloat16 or float16, not ", name_of(tensor_.dtype))
          .c_str());
}

DenseView Tensor::view(Access access) const {
  DenseView view{data(), float_dtype(), 0, {}, {}};
  if (length_ == 0) return view;
  for (int dim = tensor_.ndim - 1; dim >= 0; --dim) {
    const int64_t size = tensor_.shape[dim], stride = tensor_.strides[dim];
    const int inner = view.dims - 1;
    if (size == 1) continue;
    if (inner >= 0 && stride == view.sizes[inner] * view.strides[inner]) {
      view.sizes[inner] *= size;
    } else {
      require(view.dims < kMaxDims, name_, " has more than ", kMaxDims,
              " dimensions that are out of memory order; make it contiguous");
      view.sizes[view.dims] = size;
      view.strides[view.dims++] = stride;
    }
  }
  if (view.dims == 1 && view.strides[0] == 1) view.dims = 0;
  require(access == Access::read || !may_overlap_itself(view), name_,
          " has elements that share memory, so it cannot be written; clone it");
  return view;
}

void* Tensor::float_array(int64_t length) const {
  float_dtype();
  return contiguous(tensor_.dtype, length);
}

void* Tensor::contiguous(nb::dlpack::dtype dtype, int64_t length) const {
  if (tensor_.dtype != dtype) {
    throw nb::type_error(
        concatenate(name_, " must be ", name_of(dtype), ", not ", name_of(tensor_.dtype)).c_str());
  }
  require(length_ == length, name_, " must have ", length, " elements, not ", length_);
  require_alignment();
  int64_t expected = 1;
  for (int dim = tensor_.ndim - 1; dim >= 0 && length > 0; expected *= tensor_.shape[dim--]) {
    require(tensor_.shape[dim] == 1 || tensor_.strides[dim] == expected, name_,
            " must be contiguous");
  }
  return data();
}

}  // namespace cuda_tools
