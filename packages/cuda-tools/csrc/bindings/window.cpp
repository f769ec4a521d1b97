#include "bindings/formats.h"
#include "bindings/item.h"

namespace cuda_tools {
namespace {

// `rows` is a BlockSparseRows or a DenseRows.
SparseRows window_view(const Call& call, nb::handle rows) {
  const auto length = field<int64_t>(rows, "length");
  const RowFormat format = RowFormat::of(rows);
  const Tensor values = call.tensor(rows.attr("values"), "values");
  if (!values.holds<BFloat16>()) values.array<float>(values.length());
  if (nb::hasattr(rows, "offsets")) {
    return format.view(length, call.tensor(rows.attr("offsets"), "offsets"), values);
  }
  require(format.density == 1 && format.block_size == kDenseRowBlock, "the rows have no offsets");
  return format.values_view(length, values);
}

// There is one float64 for each row in use.
int32_t filled_rows(const Tensor& per_row, const SparseRows& rows) {
  require(per_row.length() >= 1 && per_row.length() <= rows.rows, per_row.name(),
          " must have from 1 to ", rows.rows, " elements, not ", per_row.length());
  return static_cast<int32_t>(per_row.length());
}

// Covers a vector with tensors and the gaps between them.
template <class P>
class Cover {
 public:
  explicit Cover(int64_t length) : length_(length) {}

  void add(int64_t begin, const Tensor& tensor, Access access, P piece = {}) {
    require(begin >= end_ && begin <= length_ - tensor.length(), tensor.name(), " has ",
            tensor.length(), " elements from position ", begin, ", but only those from ", end_,
            " to ", length_, " are left");
    piece.view = tensor.view(access);
    extend_to(begin, P{});
    extend_to(begin + tensor.length(), piece);
  }

  Pieces<P> finish() {
    extend_to(length_, P{});
    return {pieces_.data(), static_cast<int64_t>(pieces_.size())};
  }

 private:
  void extend_to(int64_t end, P piece) {
    piece.begin = end_, piece.end = end_ = end;
    if (piece.end > piece.begin) pieces_.push_back(piece);
  }

  std::vector<P> pieces_;
  int64_t length_, end_ = 0;
};

DotsArguments dots_arguments(const Call& call, nb::handle rows, const Tensor& dots) {
  DotsArguments args{};
  args.rows = window_view(call, rows);
  args.filled = filled_rows(dots, args.rows);
  args.dots = dots.array<double>(args.filled);
  return args;
}

void run(const Call& call, const DotsArguments& args) {
  if (args.rows.tiling.length == 0) return;
  call.run(
      [&](const Backend& backend, const Context& context) { backend.window_dots(context, args); });
}

void row_dots(nb::tuple options, nb::handle rows, nb::handle x, nb::handle out) {
  const Tensor dots(out, "dots");
  const Call call(options, dots.device());
  DotsArguments args = dots_arguments(call, rows, dots);
  args.vector = call.tensor(x, "x").array<double>(args.rows.tiling.length);
  run(call, args);
}

// `gradients` holds (position, tensor).
void push_row(nb::tuple options, nb::handle rows, int64_t row, nb::list gradients, nb::handle error,
              nb::handle non_finite, nb::handle out) {
  const Tensor dots(out, "dots");
  const Call call(options, dots.device());
  DotsArguments args = dots_arguments(call, rows, dots);
  const int64_t length = args.rows.tiling.length;
  args.row = checked_row(row, args.filled);
  args.non_finite = call.tensor(non_finite, "non_finite").array<int64_t>(1);
  if (nb::hasattr(rows, "offsets")) {
    const Tensor residual = call.tensor(error, "error");
    with_row_type(args.rows, [&](auto tag) { args.error = residual.array<decltype(tag)>(length); });
  }
  Cover<Piece> cover(length);
  for (nb::handle pair : gradients) {
    cover.add(read<int64_t>(pair[0], "a start"), call.tensor(nb::object(pair[1]), "a gradient"),
              Access::read);
  }
  args.gradients = cover.finish();
  run(call, args);
}

CombineArguments combine_arguments(const Call& call, nb::handle rows, const Tensor& coefficients) {
  CombineArguments args{};
  args.rows = window_view(call, rows);
  args.filled = filled_rows(coefficients, args.rows);
  args.coefficients = coefficients.array<double>(args.filled);
  return args;
}

void run(const Call& call, const CombineArguments& args) {
  if (args.rows.tiling.length == 0) return;
  call.run([&](const Backend& backend, const Context& context) {
    backend.window_combine(context, args);
  });
}

void add_rows(nb::tuple options, nb::handle rows, nb::handle factors, nb::handle out) {
  const Tensor coefficients(factors, "coefficients");
  const Call call(options, coefficients.device());
  CombineArguments args = combine_arguments(call, rows, coefficients);
  args.vector = call.tensor(out, "out").array<double>(args.rows.tiling.length);
  run(call, args);
}

// `moves` holds (position, a DescentSettings, an Item).
void descend_rows(nb::tuple options, nb::handle rows, nb::handle factors, nb::list moves) {
  const Tensor coefficients(factors, "coefficients");
  const Call call(options, coefficients.device());
  CombineArguments args = combine_arguments(call, rows, coefficients);
  const nb::str step_key("step");
  const Key velocity("momentum_buffer");
  Cover<WeightPiece> cover(args.rows.tiling.length);
  for (nb::handle move : moves) {
    const nb::object settings = move[1];
    const Item item(call, nb::object(move[2]), step_key);
    WeightPiece piece{};
    piece.step.lr = read<float>(settings[0], "lr");
    piece.step.decay = read<float>(settings[1], "decay");
    piece.momentum = read<float>(settings[2], "momentum");
    piece.step.stochastic = read<bool>(settings[3], "stochastic_rounding");
    piece.step.key = random_key(read<uint64_t>(settings[4], "seed"), item.stream, item.step);
    if (piece.momentum != 0) {
      piece.velocity = velocity.in(call, item).array<float>(item.target.length());
    }
    cover.add(read<int64_t>(move[0], "a start"), item.target, Access::write, piece);
  }
  args.weights = cover.finish();
  run(call, args);
}

void slide_factor(nb::tuple options, nb::handle gram, nb::handle factor, nb::handle new_dots,
                  int64_t row, double damp, double relative_damp, nb::handle out) {
  const Tensor dots(new_dots, "dots");
  const Call call(options, dots.device());
  const int64_t size = dots.length();
  require(size <= 1 << 20, "a factor cannot have ", size, " rows");
  require(damp > 0 && std::isfinite(damp), "damp must be positive, not ", damp);
  const FactorArguments args{call.tensor(gram, "gram").array<double>(size * size),
                             call.tensor(factor, "factor").array<double>(size * size),
                             dots.array<double>(size),
                             call.tensor(out, "out").array<double>(size),
                             static_cast<int32_t>(size),
                             checked_row(row, size),
                             damp,
                             relative_damp};
  call.run(
      [&](const Backend& backend, const Context& context) { backend.slide_factor(context, args); });
}

}  // namespace

void bind_window(nb::module_& module) {
  module.def("row_dots", row_dots);
  module.def("push_row", push_row, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(),
             nb::arg(), nb::arg());
  module.def("add_rows", add_rows);
  module.def("descend_rows", descend_rows);
  module.def("slide_factor", slide_factor);
}

}  // namespace cuda_tools
