// The sliding Cholesky factor, in one block of threads and panels of 32 rows. One warp does the
// serial work of a panel's own triangle in shared memory, and all threads then do the rest.
#include "cuda/launch.cuh"

namespace cuda_tools::CT_BACKEND {
namespace {

constexpr int kPanel = kWarpSize;

// Two vectors follow it, ordered by age.
struct Shared {
  double triangle[kPanel][kPanel + 1];
  Elimination turns[kPanel];
  double sums[kPanel];
};

class Sliding {
 public:
  CT_DEVICE Sliding(const FactorArguments& args, char* scratch)
      : args_(args),
        retained_(args.size - 1),
        shared_(*reinterpret_cast<Shared*>(scratch)),
        dropped_(reinterpret_cast<double*>(scratch + sizeof(Shared))),
        vector_(dropped_ + args.size) {}

  CT_DEVICE void run() const {
    for_threads(args_.size, [&](int age) {
      const int slot = args_.slot(age);
      args_.record_dot(slot);
      vector_[age] = args_.dots[slot];
      dropped_[age] = entry(retained_, age);
      entry(retained_, age) = 0;
    });
    double explained = 0;
    for (int first = 0; first < retained_; first += kPanel) {
      const int count = load_triangle(first);
      if (warp_index() == 0) explained += eliminate_triangle(first, count);
      __syncthreads();
      for_triangle(first, count, [](double& global, double held) { global = held; });
      eliminate_rest(first);
    }
    if (warp_index() == 0) {
      const double pivot = args_.last_pivot(warp_sum(explained));
      if (lane_index() == 0) {
        entry(retained_, retained_) = pivot;
        vector_[retained_] = args_.size / pivot / pivot;
      }
    }
    for (int first = round_up(retained_, kPanel) - kPanel; first >= 0; first -= kPanel) {
      substitute_back(first, load_triangle(first));
    }
    __syncthreads();
    for_threads(args_.size, [&](int age) { args_.solution[args_.slot(age)] = vector_[age]; });
  }

 private:
  CT_DEVICE double& entry(int row_age, int column_age) const {
    return args_.factor_row(args_.slot(row_age))[args_.slot(column_age)];
  }

  template <class Visit>
  CT_DEVICE void for_triangle(int first, int count, Visit visit) const {
    const int column = lane_index();
    for_strided<kWarps, kPanel / kWarps>(warp_index(), kPanel, [&](int row) {
      if (row <= column && column < count) {
        visit(entry(first + row, first + column), shared_.triangle[row][column]);
      }
    });
  }

  // Returns the panel's height, between two barriers.
  CT_DEVICE int load_triangle(int first) const {
    const int count = lesser(kPanel, retained_ - first);
    __syncthreads();
    for_triangle(first, count, [](double global, double& held) { held = global; });
    __syncthreads();
    return count;
  }

  // Each lane has one column. Returns the square of its entry in the new column.
  CT_DEVICE double eliminate_triangle(int first, int count) const {
    const int lane = lane_index(), age = first + lesser(lane, count - 1);
    double dropped = dropped_[age], dot = vector_[age];
    for (int row = 0; row < count; ++row) {
      double& held = shared_.triangle[row][lane];
      if (lane == row) shared_.turns[row] = Elimination::at(held, dropped, dot);
      __syncwarp();
      if (lane > row && lane < count) shared_.turns[row].apply(held, dropped, dot);
    }
    if (lane >= count) return 0;
    const double solved = entry(age, retained_) = shared_.turns[lane].solved;
    return solved * solved;
  }

  // Only a whole panel has columns after it.
  CT_DEVICE void eliminate_rest(int first) const {
    for (int age = first + kPanel + thread_index(); age < retained_; age += kThreads) {
      double held[kPanel], dropped = dropped_[age], dot = vector_[age];
#pragma unroll
      for (int row = 0; row < kPanel; ++row) held[row] = entry(first + row, age);
#pragma unroll
      for (int row = 0; row < kPanel; ++row) {
        shared_.turns[row].apply(held[row], dropped, dot);
        entry(first + row, age) = held[row];
      }
      dropped_[age] = dropped, vector_[age] = dot;
    }
  }

  CT_DEVICE void substitute_back(int first, int count) const {
    constexpr int kRows = kPanel / kWarps;
    const int lane = lane_index(), top = warp_index() * kRows;
    double sums[kRows] = {};
    for (int age = first + count + lane; age < args_.size; age += kWarpSize) {
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        sums[r] += entry(first + lesser(top + r, count - 1), age) * vector_[age];
      }
    }
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const double sum = warp_sum(sums[r]);
      if (lane == 0) shared_.sums[top + r] = sum;
    }
    __syncthreads();
    if (warp_index() != 0) return;
    double sum = shared_.sums[lane];
    const double scale = lane < count ? -1 / shared_.triangle[lane][lane] : 0;
    for (int row = count - 1; row >= 0; --row) {
      const double solved = __shfl_sync(kWholeWarp, sum * scale, row);
      if (lane < row) sum += shared_.triangle[lane][row] * solved;
    }
    if (lane < count) vector_[first + lane] = sum * scale;
  }

  const FactorArguments& args_;
  const int retained_;
  Shared& shared_;
  double* const dropped_;
  double* const vector_;  // the dot products, and later the solution
};

__global__ void __launch_bounds__(kThreads, 1)
    slide_factor_kernel(const __grid_constant__ FactorArguments args, Scratch scratch) {
  Sliding(args, scratch.get()).run();
}

}  // namespace

void slide_factor(const Context& context, const FactorArguments& args) {
  Launcher(context, "slide_factor")
      .run(slide_factor_kernel, args, 1, sizeof(Shared) + 2 * args.size * sizeof(double));
}

}  // namespace cuda_tools::CT_BACKEND
