// Checked views of the compressed formats.
#pragma once

#include "bindings/call.h"

namespace cuda_tools {

struct RowFormat {
  int64_t rows;
  double density;
  int64_t block_size;

  // `rows` is a BlockSparseRows or a DenseRows.
  static RowFormat of(nb::handle rows) {
    return {field<int64_t>(rows, "count"), field<double>(rows, "density"),
            field<int64_t>(rows, "block_size")};
  }

  SparseRows view(int64_t length, const Tensor& offsets, const Tensor& values) const {
    SparseRows view = values_view(length, values);
    view.offsets = reinterpret_cast<uint16_t*>(offsets.array<int16_t>(values.length()));
    return view;
  }

  SparseRows values_view(int64_t length, const Tensor& values) const {
    require(length >= 0 && length < int64_t{1} << 48, "rows cannot span ", length, " elements");
    require(block_size >= 1 && block_size <= kMaxBlockSize, "the block size must be from 1 to ",
            kMaxBlockSize, ", not ", block_size);
    require(density > 0 && density <= 1, "the density must be in (0, 1], not ", density);
    const Tiling tiling = Tiling::of(length, static_cast<int32_t>(block_size));
    const auto kept_in = [&](int64_t block) {
      return length ? static_cast<int32_t>(std::ceil(tiling.block(block).length * density)) : 0;
    };
    const int32_t kept = kept_in(0), kept_last = kept_in(tiling.count - 1);
    const int64_t most_rows =
        (1 << 30) / greater(kept, 1);  // kernels count a block's entries in int
    require(rows >= 1 && rows <= most_rows, "the number of rows must be from 1 to ", most_rows,
            ", not ", rows);
    int64_t entries;
    require(!__builtin_mul_overflow(rows, (tiling.count - 1) * kept + kept_last, &entries), rows,
            " rows cannot span ", length, " elements");
    return {nullptr,
            values.float_array(entries),
            values.float_dtype(),
            static_cast<int32_t>(rows),
            kept,
            kept_last,
            tiling};
  }
};

inline int32_t checked_row(int64_t row, int64_t count) {
  if (row < 0 || row >= count) {
    throw nb::index_error(concatenate("there is no row ", row, " among ", count).c_str());
  }
  return static_cast<int32_t>(row);
}

inline CodedVector coded_view(const Tensor& codes, const Tensor& lo, const Tensor& hi,
                              int64_t block_size, const Tiling& tiling) {
  require(block_size >= 2 && block_size % 2 == 0 && block_size <= int64_t{1} << 60,
          "the quantization block size must be even and from 2 to 2**60, not ", block_size);
  const int64_t blocks = divide_up(tiling.length, block_size);
  return CodedVector::of(codes.array<uint8_t>(divide_up<int64_t>(tiling.length, 2)),
                         lo.array<BFloat16>(blocks), hi.array<BFloat16>(blocks), block_size,
                         tiling);
}

inline StateView coded8_view(const Tensor& codes, const Tensor& scales, bool is_signed,
                             int64_t length) {
  void* const data =
      is_signed ? static_cast<void*>(codes.array<int8_t>(length)) : codes.array<uint8_t>(length);
  return {data, scales.array<float>(divide_up<int64_t>(length, kCode8Block))};
}

// The passes that encoding some vectors takes, and the memory through which they communicate.
class EncodingPlan {
 public:
  void add(CodedVector& coded, const Tiling& tiling) {
    shares_bytes_ |= coded.shares_bytes;
    if (!coded.straddles) return;
    straddling_.emplace_back(&coded, edges_);
    edges_ += tiling.count;
  }

  template <class RunPass>
  void run(const Context& context, RunPass&& run_pass) const {
    if (edges_ > 0) {
      auto* const edges = reinterpret_cast<Edges*>(context.allocate(edges_ * sizeof(Edges)));
      for (const auto& [coded, first] : straddling_) coded->edges = edges + first;
      run_pass(Pass::survey);
      run_pass(Pass::merge);
    }
    run_pass(Pass::main);
    if (shares_bytes_) run_pass(Pass::odd_blocks);
  }

 private:
  std::vector<std::pair<CodedVector*, int64_t>> straddling_;
  int64_t edges_ = 0;
  bool shares_bytes_ = false;
};

}  // namespace cuda_tools
