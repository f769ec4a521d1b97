// Between symmetric matrices and their packed triangles.
#include "cpu/blocks.h"

namespace cuda_tools::CT_BACKEND {
namespace {

template <class T>
void copy_rows(const TriangleArguments args, int64_t matrix, int top) {
  const int bottom = lesser(top + args.kSide, args.size);
  const T weight = static_cast<T>(args.weight);
  for (int i = top; i < bottom; ++i) {
    T* const __restrict full = args.matrix_row<T>(matrix, i);
    T* const __restrict packed = args.triangle_row<T>(matrix, i);
    if (args.packs) {
      for (int j = 0; j <= i; ++j) packed[j] += full[j] * weight;
    } else {
      memcpy(full, packed, (i + 1) * sizeof(T));
    }
  }
  for (int j = 0; !args.packs && j < bottom; ++j) {
    T* const mirrored = args.matrix_row<T>(matrix, j);
    int i = greater(top, j + 1);
    for (const T* entry = args.triangle_row<T>(matrix, i) + j; i < bottom; entry += ++i) {
      mirrored[i] = *entry;
    }
  }
}

}  // namespace

void copy_triangles(const Context& context, const TriangleArguments& args) {
  for_runs(context, args.count * args.sides(), 0, [&](int64_t first, int64_t last, char*) {
    for (int64_t i = first; i < last; ++i) {
      (args.is_double ? copy_rows<double> : copy_rows<float>)(args, i / args.sides(),
                                                              i % args.sides() * args.kSide);
    }
  });
}

}  // namespace cuda_tools::CT_BACKEND
