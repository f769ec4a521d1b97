// The operations that every back end implements, and what a call brings with it.
#pragma once

#include "messages.h"
#include "micro_adam.h"
#include "packed.h"
#include "patch_gram.h"
#include "window.h"

namespace cuda_tools {

// Where a call runs. Scratch memory comes from PyTorch and lives until the call returns, which on a
// GPU means until the stream has passed it.
struct Context {
  int threads;
  int device;
  void* stream;
  void* owner;
  void* (*allocator)(void* owner, int64_t bytes);

  CT_INLINE char* allocate(int64_t bytes) const {
    return static_cast<char*>(allocator(owner, bytes));
  }
};

struct TopKArguments {
  DenseView source;
  SparseRows rows;
  int32_t row;
};

// Clears `*sound` unless each row has ascending offsets within its block, or is all zeros.
// The flag is on the host, so this waits for a GPU.
struct CheckArguments {
  SparseRows rows;
  bool* sound;
};

struct WholeTensor {
  DenseView view;
  int64_t length;
};

struct FiniteArguments {
  const WholeTensor* wholes;  // none is empty
  int64_t count;
  int64_t* found;  // grows if an element is NaN or infinite
};

// The gathered values go to `rows.values`, which has the source's dtype.
struct GatherArguments {
  DenseView source;
  SparseRows rows;
};

struct ScatterArguments {
  DenseView target;
  SparseRows rows;
  const float* coefficients;
};

struct CodecArguments {
  DenseView dense;
  CodedVector coded;
  Tiling tiling;
};

struct MicroAdamArguments {
  const MicroAdamTensor* tensors;  // none is empty
  int64_t count;
  int64_t* non_finite;  // a counter on the tensors' device
};

// Only the matrix's lower triangle is read. The values ascend, and the vectors are columns.
struct EighArguments {
  const float* matrix;
  float *values, *vectors;
  int32_t size;
};

// Only the matrix's upper triangle is read. The result is packed.
struct InverseArguments {
  const float* matrix;
  float* triangle;
  int32_t size;
};

#define CT_OPERATIONS(X)                                      \
  X(block_topk, const Context&, const TopKArguments&)         \
  X(check_rows, const Context&, const CheckArguments&)        \
  X(gather_rows, const Context&, const GatherArguments&)      \
  X(scatter_rows, const Context&, const ScatterArguments&)    \
  X(encode4, const Context&, const CodecArguments&, Pass)     \
  X(decode4, const Context&, const CodecArguments&)           \
  X(encode8, const Context&, const Codec8Arguments&)          \
  X(decode8, const Context&, const Codec8Arguments&)          \
  X(rule_step, const Context&, const RuleArguments&)          \
  X(window_dots, const Context&, const DotsArguments&)        \
  X(window_combine, const Context&, const CombineArguments&)  \
  X(slide_factor, const Context&, const FactorArguments&)     \
  X(packed_matvec, const Context&, const MatvecArguments&)    \
  X(packed_downdate, const Context&, const PackedMatrix&)     \
  X(kalman_update, const Context&, const KalmanArguments&)    \
  X(copy_triangles, const Context&, const TriangleArguments&) \
  X(encode_messages, const Context&, const EncodeArguments&)  \
  X(decode_messages, const Context&, const DecodeArguments&)  \
  X(micro_adam, const Context&, const MicroAdamArguments&, Pass)

// These are null on a GPU, where PyTorch, cuBLAS and cuSOLVER serve.
#define CT_CPU_OPERATIONS(X)                                 \
  X(find_non_finite, const Context&, const FiniteArguments&) \
  X(patch_gram, const Context&, const PatchGramArguments&)   \
  X(invert, const Context&, const InverseArguments&)         \
  X(eigh, const Context&, const EighArguments&)

struct Backend {
#define CT_MEMBER(name, ...) void (*name)(__VA_ARGS__);
  CT_OPERATIONS(CT_MEMBER)
  CT_CPU_OPERATIONS(CT_MEMBER)
#undef CT_MEMBER
};

// Kernel sources are compiled once per back end, with CT_BACKEND naming its namespace.
#ifdef CT_BACKEND
namespace CT_BACKEND {
#define CT_DECLARATION(name, ...) void name(__VA_ARGS__);
CT_OPERATIONS(CT_DECLARATION)
CT_CPU_OPERATIONS(CT_DECLARATION)
#undef CT_DECLARATION
}  // namespace CT_BACKEND
#endif

// Hands out consecutive, aligned parts of a worker's scratch memory, as offsets.
class Partition {
 public:
  CT_INLINE int64_t take(int64_t bytes) {
    const int64_t offset = size_;
    size_ += round_up<int64_t>(bytes, 64);
    return offset;
  }
  CT_INLINE int64_t size() const { return size_; }

 private:
  int64_t size_ = 0;
};

// The most that any of a call's tensors asks of a worker's scratch memory.
struct MicroAdamNeeds {
  int32_t block_length = 0;
  int32_t kept = 0;
  int32_t entries = 0;
  bool error_tiles = false;

  CT_INLINE void include(const MicroAdamTensor& tensor) {
    block_length = greater(block_length, tensor.window.tiling.longest());
    kept = greater(kept, tensor.window.kept);
    entries = greater(entries, tensor.window.kept * tensor.filled_rows);
    error_tiles |= tensor.needs_error_tiles();
  }
};

}  // namespace cuda_tools
