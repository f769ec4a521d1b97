// Borrowing PyTorch tensors through DLPack's exchange table, with every property checked.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

// Python's headers must precede the standard ones, so those are all here.
#include <cmath>
#include <memory>
#include <sstream>
#include <string>
#include <vector>

#include "common/backend.h"

namespace cuda_tools {

namespace nb = nanobind;

template <class... Parts>
std::string concatenate(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <class... Parts>
void require(bool condition, const Parts&... message) {
  if (!condition) throw nb::value_error(concatenate(message...).c_str());
}

// A setting as a C++ value. nanobind's own error would name neither the setting nor its value.
template <class T>
T read(nb::handle value, const char* name) {
  T result;
  if (nb::try_cast(value, result)) return result;
  throw nb::type_error(concatenate(name, " cannot be ", nb::repr(value).c_str()).c_str());
}

template <class T>
T field(nb::handle settings, const char* name) {
  return read<T>(nb::object(settings.attr(name)), name);
}

struct Device {
  int32_t type, index;

  bool is_cpu() const { return type == nb::device::cpu::value; }
  bool is_cuda() const { return type == nb::device::cuda::value; }
  bool operator==(Device other) const { return type == other.type && index == other.index; }
};

std::ostream& operator<<(std::ostream& out, Device device);

// PyTorch's current stream on a CUDA device.
void* current_stream(Device device);

enum class Access { read, write };

// Valid while the Python object lives and keeps its shape.
class Tensor {
 public:
  Tensor(nb::handle object, const char* name);

  const char* name() const { return name_; }
  Device device() const { return {tensor_.device.device_type, tensor_.device.device_id}; }
  int64_t length() const { return length_; }
  // For a dimension counted from the end, as -1, -2 and so on.
  int64_t size(int dim) const;
  bool same_shape(const Tensor& other) const;
  std::string shape() const;

  template <class T>
  bool holds() const {
    return tensor_.dtype == dtype_of<T>();
  }

  // Raises unless it is float32, bfloat16 or float16.
  DType float_dtype() const;

  DenseView view(Access access) const;

  // Raises unless it is contiguous, with `length` elements of type T.
  template <class T>
  T* array(int64_t length) const {
    return static_cast<T*>(contiguous(dtype_of<T>(), length));
  }

  // The same, for any of the floating-point types.
  void* float_array(int64_t length) const;

 private:
  template <class T>
  static constexpr nb::dlpack::dtype dtype_of() {
    if constexpr (is_bfloat16<T>) {
      return {static_cast<uint8_t>(nb::dlpack::dtype_code::Bfloat), 16, 1};
    } else if constexpr (is_float16<T>) {
      return {static_cast<uint8_t>(nb::dlpack::dtype_code::Float), 16, 1};
    } else {
      return nb::dtype<T>();
    }
  }

  void* data() const { return static_cast<char*>(tensor_.data) + tensor_.byte_offset; }
  void require_alignment() const;
  void* contiguous(nb::dlpack::dtype dtype, int64_t length) const;

  nb::dlpack::dltensor tensor_;
  const char* name_;
  int64_t length_ = 1;
};

}  // namespace cuda_tools
