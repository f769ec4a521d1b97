// A block in float64, which sparse rows address by their offsets.
#pragma once

#include "cpu/doubles.h"

namespace cuda_tools::CT_BACKEND {

// Its capacity is a power of two, so one mask keeps four offsets inside it, however damaged.
class WideTile {
 public:
  static CT_INLINE int64_t bytes(int length) {
    return (capacity(length) + kLanes) * sizeof(double);
  }

  CT_INLINE WideTile(void* memory, int length)
      : data_(static_cast<double*>(memory)),
        length_(length),
        mask_((capacity(length) - 1) * 0x0001000100010001u) {}

  CT_INLINE double* data() const { return data_; }

  // From `source` or, if that is null, with zeros.
  CT_INLINE void fill(const double* source) const {
    const int copied = source ? length_ : 0;
    if (source) memcpy(data_, source, copied * sizeof(double));
    memset(data_ + copied, 0, (capacity(length_) - copied) * sizeof(double));
  }

  // One load for four offsets leaves the load units to the values.
  CT_INLINE uint64_t four(const uint16_t* offsets) const {
    return load_raw<uint64_t>(offsets) & mask_;
  }
  CT_INLINE double& at(uint64_t four, int which) const {
    return data_[four >> 16 * which & 0xFFFF];
  }
  CT_INLINE double& at(uint16_t offset) const { return data_[offset & mask_]; }

 private:
  static CT_INLINE uint64_t capacity(int length) {
    return 1u << (31 - __builtin_clz(2 * length - 1));
  }

  double* data_;
  int length_;
  uint64_t mask_;
};

}  // namespace cuda_tools::CT_BACKEND
