#include "bindings/formats.h"

namespace cuda_tools {
namespace {

// `rows` is a BlockSparseRows.
SparseRows rows_view(const Call& call, nb::handle rows, const Tensor& dense, nb::handle values) {
  const auto length = field<int64_t>(rows, "length");
  require(dense.length() == length, dense.name(), " has ", dense.length(),
          " elements, but the rows span ", length);
  return RowFormat::of(rows).view(length, call.tensor(rows.attr("offsets"), "offsets"),
                                  call.tensor(values, "values"));
}

void block_topk(nb::tuple options, nb::handle x, nb::handle rows, int64_t row) {
  const Tensor source(x, "x");
  const Call call(options, source.device());
  const SparseRows view = rows_view(call, rows, source, rows.attr("values"));
  const TopKArguments args{source.view(Access::read), view, checked_row(row, view.rows)};
  if (source.length() == 0) return;
  call.run(
      [&](const Backend& backend, const Context& context) { backend.block_topk(context, args); });
}

bool rows_are_sound(nb::tuple options, nb::handle rows) {
  const Tensor offsets(rows.attr("offsets"), "offsets");
  const Call call(options, offsets.device());
  bool sound = true;
  const CheckArguments args{RowFormat::of(rows).view(field<int64_t>(rows, "length"), offsets,
                                                     call.tensor(rows.attr("values"), "values")),
                            &sound};
  if (offsets.length() == 0) return true;
  call.run(
      [&](const Backend& backend, const Context& context) { backend.check_rows(context, args); });
  return sound;
}

void gather_rows(nb::tuple options, nb::handle x, nb::handle rows, nb::handle out) {
  const Tensor source(x, "x");
  const Call call(options, source.device());
  const GatherArguments args{source.view(Access::read), rows_view(call, rows, source, out)};
  require(args.rows.dtype == args.source.dtype, "gathered values must have the dtype of x");
  if (source.length() == 0) return;
  call.run(
      [&](const Backend& backend, const Context& context) { backend.gather_rows(context, args); });
}

void scatter_rows(nb::tuple options, nb::handle rows, nb::handle coefficients, nb::handle out) {
  const Tensor target(out, "out");
  const Call call(options, target.device());
  const SparseRows view = rows_view(call, rows, target, rows.attr("values"));
  const ScatterArguments args{target.view(Access::write), view,
                              call.tensor(coefficients, "coefficients").array<float>(view.rows)};
  if (target.length() == 0) return;
  call.run(
      [&](const Backend& backend, const Context& context) { backend.scatter_rows(context, args); });
}

}  // namespace

void bind_sparse_rows(nb::module_& module) {
  module.def("block_topk", block_topk);
  module.def("rows_are_sound", rows_are_sound);
  module.def("gather_rows", gather_rows);
  module.def("scatter_rows", scatter_rows);
}

}  // namespace cuda_tools
