// Between symmetric matrices and their packed triangles. Mirrored squares pass through shared
// memory, so that both halves are written along rows.
#include "cuda/launch.cuh"

namespace cuda_tools::CT_BACKEND {
namespace {

constexpr int kSide = TriangleArguments::kSide;

template <class T>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    copy_triangles_kernel(const __grid_constant__ TriangleArguments args, Scratch scratch) {
  auto* const square = reinterpret_cast<T(*)[kSide + 1]>(scratch.get());
  const int64_t sides = args.sides();
  const int lane = lane_index();
  for (int64_t index = blockIdx.x; index < args.count * sides * sides; index += gridDim.x) {
    const int64_t matrix = index / (sides * sides);
    const int top = index / sides % sides * kSide, left = index % sides * kSide;
    if (left > top) continue;
    for_strided<kWarps, kSide / kWarps>(warp_index(), kSide, [&](int row) {
      const int i = top + row, j = left + lane;
      if (i >= args.size || j > i) return;
      T &full = args.matrix_row<T>(matrix, i)[j], &packed = args.triangle_row<T>(matrix, i)[j];
      if (args.packs) {
        packed += full * static_cast<T>(args.weight);
      } else {
        full = square[row][lane] = packed;
      }
    });
    if (args.packs) continue;
    __syncthreads();
    for_strided<kWarps, kSide / kWarps>(warp_index(), kSide, [&](int column) {
      const int i = top + lane, j = left + column;
      if (i < args.size && j < i) args.matrix_row<T>(matrix, j)[i] = square[lane][column];
    });
    __syncthreads();
  }
}

}  // namespace

void copy_triangles(const Context& context, const TriangleArguments& args) {
  Launcher(context, "copy_triangles")
      .run(args.is_double ? copy_triangles_kernel<double> : copy_triangles_kernel<float>, args,
           args.count * args.sides() * args.sides(), kSide * (kSide + 1) * sizeof(double));
}

}  // namespace cuda_tools::CT_BACKEND
