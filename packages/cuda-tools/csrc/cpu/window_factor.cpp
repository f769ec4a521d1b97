// The sliding Cholesky factor: one pass down the triangle, and one back.
#include "common/backend.h"
#include "cpu/doubles.h"

namespace cuda_tools::CT_BACKEND {

CT_FLATTEN void slide_factor(const Context& context, const FactorArguments& args) {
  const int size = args.size, row = args.row;
  double* const dropped = args.factor_row(row);
  double* const dots = reinterpret_cast<double*>(context.allocate(size * sizeof(double)));
  double* const solution = args.solution;
  memcpy(dots, args.dots, size * sizeof(double));
  for (int slot = 0; slot < size; ++slot) args.record_dot(slot);
  const auto for_younger = [&](int slot, auto&& visit) {
    visit(slot + 1, slot < row ? row : size);
    if (slot > row) visit(0, row);
  };

  double explained = 0;
  for (int age = 0; age < size - 1; ++age) {
    const int slot = args.slot(age);
    double* const entries = args.factor_row(slot);
    const Elimination turn = Elimination::at(entries[slot], dropped[slot], dots[slot]);
    entries[row] = turn.solved;
    explained += turn.solved * turn.solved;
    for_younger(slot, [&](int begin, int end) {
      for_doubles(begin, end, [&](int i, auto tag) {
        using D = decltype(tag);
        D entry = load_as<D>(entries + i), rest = load_as<D>(dropped + i),
          dot = load_as<D>(dots + i);
        turn.apply(entry, rest, dot);
        store_raw(entries + i, entry), store_raw(dropped + i, rest), store_raw(dots + i, dot);
      });
    });
  }
  memset(dropped, 0, size * sizeof(double));
  const double pivot = dropped[row] = args.last_pivot(explained);

  solution[row] = size / pivot / pivot;
  for (int age = size - 2; age >= 0; --age) {
    const int slot = args.slot(age);
    const double* const entries = args.factor_row(slot);
    double sum = entries[row] * solution[row];
    for_younger(slot, [&](int begin, int end) { sum += dot(entries, solution, begin, end); });
    solution[slot] = -sum / entries[slot];
  }
}

}  // namespace cuda_tools::CT_BACKEND
