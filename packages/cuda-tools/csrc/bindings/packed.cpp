#include "bindings/call.h"

namespace cuda_tools {
namespace {

constexpr int64_t kLongestVector = 1 << 30, kLargestBlock = 1 << 20, kHighestRank = 1 << 16;

// A PackedSymmetric, and the rows of U.
class Matrix {
 public:
  Matrix(const Call& call, nb::handle packed, nb::handle low_rank) {
    const auto length = field<int64_t>(packed, "length");
    require(length >= 0 && length <= kLongestVector, "a packed matrix cannot have ", length,
            " rows");
    int64_t end = 0, entries = 0;
    for (nb::handle block : nb::object(packed.attr("blocks"))) {
      const auto start = read<int64_t>(block[0], "a block's start"),
                 size = read<int64_t>(block[1], "a block's size");
      require(size >= 1 && size <= kLargestBlock, "a block must have from 1 to ", kLargestBlock,
              " rows, not ", size);
      require(start >= end && start <= length - size, "a block has ", size, " rows from ", start,
              ", but only those from ", end, " to ", length, " are left");
      blocks_.push_back({nullptr, start, static_cast<int32_t>(size)});
      end = start + size, entries += triangle(size);
    }
    double* values = call.tensor(packed.attr("values"), "values").array<double>(entries);
    for (PackedBlock& block : blocks_) block.values = values, values += triangle(block.size);
    const Tensor rows = call.tensor(low_rank, "low_rank");
    const int64_t rank = lesser(rows.length() / greater<int64_t>(length, 1), kHighestRank);
    view = {blocks_.data(), static_cast<int64_t>(blocks_.size()), rows.array<double>(rank * length),
            static_cast<int32_t>(rank), length};
  }

  PackedMatrix view;

 private:
  std::vector<PackedBlock> blocks_;
};

void packed_matvec(nb::tuple options, nb::handle packed, nb::handle x, nb::handle low_rank,
                   nb::handle out) {
  const Tensor vector(x, "x");
  const Call call(options, vector.device());
  const Matrix matrix(call, packed, low_rank);
  const MatvecArguments args{matrix.view, vector.array<double>(matrix.view.length),
                             call.tensor(out, "out").array<double>(matrix.view.length)};
  if (matrix.view.count == 0) return;
  call.run([&](const Backend& backend, const Context& context) {
    backend.packed_matvec(context, args);
  });
}

void packed_downdate(nb::tuple options, nb::handle packed, nb::handle low_rank) {
  const Call call(options, Tensor(low_rank, "low_rank").device());
  const Matrix matrix(call, packed, low_rank);
  if (matrix.view.count == 0) return;
  call.run([&](const Backend& backend, const Context& context) {
    backend.packed_downdate(context, matrix.view);
  });
}

void kalman_update(nb::tuple options, nb::handle measurement, nb::handle product,
                   nb::handle new_row, nb::handle scalars, nb::handle skipped, nb::tuple settings) {
  const Tensor y(product, "product");
  const Call call(options, y.device());
  const int64_t length = y.length();
  require(length <= kLongestVector, "a filter cannot have ", length, " weights");
  const KalmanArguments args{call.tensor(measurement, "measurement").array<double>(length + 1),
                             y.array<double>(length),
                             call.tensor(new_row, "new_row").array<double>(length),
                             call.tensor(scalars, "scalars").array<double>(2),
                             call.tensor(skipped, "skipped").array<int64_t>(1),
                             length,
                             read<double>(settings[0], "blocks"),
                             read<double>(settings[1], "nue"),
                             read<double>(settings[2], "most_growth")};
  call.run([&](const Backend& backend, const Context& context) {
    backend.kalman_update(context, args);
  });
}

}  // namespace

void bind_packed(nb::module_& module) {
  module.def("packed_matvec", packed_matvec);
  module.def("packed_downdate", packed_downdate);
  module.def("kalman_update", kalman_update);
}

}  // namespace cuda_tools
