// The sliding Cholesky factor, in panels of 32 ages. Each panel has a warp, which takes in what
// the panels before it post, solves its own triangle, and posts the result.
#include "cuda/launch.cuh"

namespace cuda_tools::CT_BACKEND {
namespace {

constexpr int kPanel = kWarpSize;

// A number that one warp leaves for others. All its bits are set until then.
class Post {
 public:
  CT_DEVICE void put(double x) { bits_ = bit_cast<int64_t>(x == x ? x : double{NAN}); }
  CT_DEVICE int64_t peek() const { return bits_; }

 private:
  volatile int64_t bits_;
};

// The whole warp waits until each lane has its numbers.
template <int kCount>
CT_DEVICE void collect(const Post* posts, double (&numbers)[kCount]) {
  for (bool missing = true; __ballot_sync(kWholeWarp, missing);) {
    missing = false;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int64_t bits = posts[i].peek();
      missing |= bits == -1, numbers[i] = bit_cast<double>(bits);
    }
  }
}

struct PanelArguments : FactorArguments {
  int32_t* ticket;  // starts at -1
  Post* turns;      // the three numbers of each age's Elimination
  Post* solved;     // the solution, by age

  CT_INLINE int panels() const { return divide_up(size, kPanel); }
  CT_INLINE int retained() const { return size - 1; }

  CT_DEVICE double& entry(int row_age, int column_age) const {
    return factor_row(slot(row_age))[slot(column_age)];
  }

  // Warps wait only for those with lower numbers, which are thus sure to be running.
  CT_DEVICE int draw_number() const {
    return __shfl_sync(kWholeWarp, lane_index() == 0 ? atomicAdd(ticket, 1) + 1 : 0, 0);
  }
};

// What the rotations of the triangle's earlier rows will have made of the lane's dropped entry. A
// forward substitution gives that without waiting for their roots (Gill et al., 1974).
CT_DEVICE double rotated_at_pivot(const double (&column)[kPanel], double pivot, double dropped) {
  const double inverse = 1 / pivot;
  double squares = 1;
#pragma unroll
  for (int row = 0; row < kPanel - 1; ++row) {
    const double ratio = __shfl_sync(kWholeWarp, dropped * inverse, row);
    dropped = fma(-ratio, column[row], dropped);
    if (row < lane_index()) squares = fma(ratio, ratio, squares);
  }
  return dropped / sqrt(squares);
}

// Each lane has a column.
__global__ void __launch_bounds__(kThreads, 1)
    eliminate_kernel(const __grid_constant__ PanelArguments args, Scratch scratch) {
  Elimination* const turns =
      reinterpret_cast<Elimination*>(scratch.get<true>()) + warp_index() * kPanel;
  const int lane = lane_index(), first = args.draw_number() * kPanel, age = first + lane;
  if (first >= args.size) return;
  if (age < args.size) args.record_dot(args.slot(age));
  const bool inside = age < args.retained();
  double own[kPanel], pivot = 1, dropped = 0, dot = 0;
#pragma unroll
  for (int row = 0; row < kPanel; ++row)
    own[row] = inside && row < lane ? args.entry(first + row, age) : 0;
  if (inside) {
    pivot = args.entry(age, age), dot = args.dots[args.slot(age)];
    dropped = args.entry(args.retained(), age);
    args.entry(args.retained(), age) = 0;
  }

#pragma unroll 1
  for (int top = 0; top < first; top += kPanel) {
    double held[kPanel], posted[3];
#pragma unroll
    for (int row = 0; row < kPanel; ++row) held[row] = inside ? args.entry(top + row, age) : 0;
    collect(args.turns + 3 * (top + lane), posted);
    turns[lane] = {posted[0], posted[1], posted[2]};
    __syncwarp();
#pragma unroll
    for (int row = 0; row < kPanel; ++row) {
      turns[row].apply(held[row], dropped, dot);
      if (inside) args.entry(top + row, age) = held[row];
    }
    __syncwarp();
  }

  const Elimination turn = turns[lane] =
      Elimination::at(pivot, rotated_at_pivot(own, pivot, dropped), 1);
  __syncwarp();
#pragma unroll
  for (int row = 0; row < kPanel - 1; ++row) {
    const double solved = __shfl_sync(kWholeWarp, dot * turn.solved, row);
    const Elimination earlier{turns[row].cosine, turns[row].sine, solved};
    if (row < lane) earlier.apply(own[row], dropped, dot);
  }
  Post* const posts = args.turns + 3 * age;
  posts[0].put(turn.cosine), posts[1].put(turn.sine), posts[2].put(dot * turn.solved);
  if (!inside) return;
  args.entry(age, age) = pivot, args.entry(age, args.retained()) = dot * turn.solved;
#pragma unroll
  for (int row = 0; row < kPanel; ++row) {
    if (row < lane) args.entry(first + row, age) = own[row];
  }
}

CT_DEVICE double newest_pivot(const PanelArguments& args) {
  const double explained = strided_sum<kWarpSize>(lane_index(), args.retained(), [&](int age) {
    const double solved = args.entry(age, args.retained());
    return solved * solved;
  });
  return args.last_pivot(warp_sum(explained));
}

using RowSums = double[kPanel][kPanel + 1];

// Each lane sums over its columns of the later panels, and then has a row of the triangle.
__global__ void __launch_bounds__(kThreads, 1)
    substitute_kernel(const __grid_constant__ PanelArguments args, Scratch scratch) {
  RowSums& by_lane = reinterpret_cast<RowSums*>(scratch.get<true>())[warp_index()];
  const int lane = lane_index(), last = (args.panels() - 1) * kPanel;
  const int first = last - args.draw_number() * kPanel, age = first + lane;
  if (first < 0) return;
  double own[kPanel], sums[kPanel] = {}, sum = 0;
#pragma unroll
  for (int column = 0; column < kPanel; ++column) {
    own[column] = lane < column && first + column < args.size ? args.entry(age, first + column) : 0;
  }
  double pivot = age < args.retained() ? args.entry(age, age) : 1;
  if (first == last) {
    const double newest = newest_pivot(args);
    if (age == args.retained()) args.entry(age, age) = pivot = newest, sum = -args.size / newest;
  }
  const double scale = -1 / pivot;

#pragma unroll 1
  for (int left = last; left > first; left -= kPanel) {
    const int column = lesser(left + lane, args.retained());  // those past the end post zeros
    double held[kPanel], solved[1];
#pragma unroll
    for (int row = 0; row < kPanel; ++row) held[row] = args.entry(first + row, column);
    collect(args.solved + left + lane, solved);
#pragma unroll
    for (int row = 0; row < kPanel; ++row) sums[row] = fma(held[row], solved[0], sums[row]);
  }
#pragma unroll
  for (int row = 0; row < kPanel; ++row) by_lane[row][lane] = sums[row];
  __syncwarp();
#pragma unroll
  for (int other = 0; other < kPanel; ++other) sum += by_lane[lane][other];

#pragma unroll
  for (int column = kPanel - 1; column > 0; --column) {
    sum = fma(own[column], __shfl_sync(kWholeWarp, sum * scale, column), sum);
  }
  args.solved[age].put(sum * scale);
  if (age < args.size) args.solution[args.slot(age)] = sum * scale;
}

}  // namespace

void slide_factor(const Context& context, const FactorArguments& given) {
  const Launcher launcher(context, "slide_factor");
  const int64_t ages = round_up(given.size, kPanel), blocks = divide_up(given.size, kThreads);
  const int64_t bytes = 4 * ages * sizeof(Post) + 2 * sizeof(int32_t);
  Post* const posts = reinterpret_cast<Post*>(context.allocate(bytes));
  launcher.fill(posts, 0xFF, bytes);
  PanelArguments args{given, reinterpret_cast<int32_t*>(posts + 4 * ages), posts, posts + 3 * ages};
  launcher.run(eliminate_kernel, args, blocks, kThreads * sizeof(Elimination));
  ++args.ticket;
  launcher.run(substitute_kernel, args, blocks, kWarps * sizeof(RowSums));
}

}  // namespace cuda_tools::CT_BACKEND
