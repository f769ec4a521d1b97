// Runs the threads of an emulated block as fibers, in a seeded random order.
#include <cuda_runtime.h>
#include <ucontext.h>

#include <algorithm>
#include <map>
#include <memory>
#include <mutex>
#include <numeric>
#include <random>
#include <vector>

namespace cuda_tools::emulated {
// What `extern __shared__` refers to. Kernels may use only the part that their launch asked for.
uint4 shared_memory[emulation::kSharedMemoryLimit / sizeof(uint4) + 64];
}  // namespace cuda_tools::emulated

inline namespace emulated_cuda {

dim3 threadIdx, blockIdx, gridDim;

const char* cudaGetErrorString(cudaError_t status) {
  const char* const messages[] = {"no error", "invalid launch configuration",
                                  "a write past the end of shared memory",
                                  "threads wait at a barrier that others never reach"};
  return messages[status];
}

namespace emulation {
namespace {

constexpr size_t kStackBytes = 256 << 10;
constexpr size_t kGuardBytes = 1024;

struct Warp {
  std::vector<int> waiting;
  uint32_t words[2][32];  // two sets, as a fast lane may start the next exchange early
  int turn = 0;
};

class BlockRunner {
 public:
  BlockRunner(int threads, const std::function<void()>& body, std::mt19937& random)
      : body_(body),
        random_(random),
        fibers_(threads),
        stacks_(new char[threads * kStackBytes]),
        warps_(threads / 32) {}

  // Returns whether all threads finished.
  bool run() {
    current = this;
    finished_ = 0;
    for (size_t thread = 0; thread < fibers_.size(); ++thread) {
      ucontext_t& fiber = fibers_[thread];
      getcontext(&fiber);
      fiber.uc_stack.ss_sp = &stacks_[thread * kStackBytes];
      fiber.uc_stack.ss_size = kStackBytes;
      makecontext(&fiber, run_thread, 0);
      runnable_.push_back(thread);
    }
    switch_from(host_);
    return finished_ == fibers_.size();
  }

  void block_barrier() { wait_for(at_barrier_, fibers_.size()); }

  const uint32_t* exchange_in_warp(uint32_t word) {
    Warp& warp = warps_[threadIdx.x / 32];
    uint32_t* const words = warp.words[warp.turn];
    words[threadIdx.x % 32] = word;
    if (warp.waiting.size() == 31) warp.turn ^= 1;
    wait_for(warp.waiting, 32);
    return words;
  }

  static inline BlockRunner* current = nullptr;

 private:
  static void run_thread() {
    current->body_();
    ++current->finished_;
    current->switch_from(current->fibers_[threadIdx.x]);
  }

  void wait_for(std::vector<int>& waiting, size_t expected) {
    waiting.push_back(threadIdx.x);
    if (waiting.size() == expected) {
      runnable_.insert(runnable_.end(), waiting.begin(), waiting.end());
      waiting.clear();
    }
    switch_from(fibers_[threadIdx.x]);
  }

  void switch_from(ucontext_t& from) {
    ucontext_t* to = &host_;
    if (!runnable_.empty()) {
      std::swap(runnable_[random_() % runnable_.size()], runnable_.back());
      threadIdx.x = runnable_.back();
      runnable_.pop_back();
      to = &fibers_[threadIdx.x];
    }
    if (to != &from) swapcontext(&from, to);
  }

  const std::function<void()>& body_;
  std::mt19937& random_;
  ucontext_t host_;
  std::vector<ucontext_t> fibers_;
  std::unique_ptr<char[]> stacks_;
  std::vector<Warp> warps_;
  std::vector<int> runnable_, at_barrier_;
  size_t finished_ = 0;
};

std::mutex device_mutex;
std::map<const void*, size_t> raised_limits;

}  // namespace

void block_barrier() { BlockRunner::current->block_barrier(); }

const uint32_t* exchange_in_warp(uint32_t word) {
  return BlockRunner::current->exchange_in_warp(word);
}

cudaError_t allow_shared_memory(const void* kernel, int bytes) {
  if (bytes > kSharedMemoryLimit) return cudaErrorInvalidValue;
  const std::lock_guard lock(device_mutex);
  raised_limits[kernel] = bytes;
  return cudaSuccess;
}

cudaError_t launch(const void* kernel, unsigned blocks, unsigned threads, size_t shared_bytes,
                   const std::function<void()>& body) {
  const std::lock_guard lock(device_mutex);
  if (blocks == 0 || shared_bytes > std::max<size_t>(48 << 10, raised_limits[kernel])) {
    return cudaErrorInvalidValue;
  }
  // Seeded by the launch alone, so that a failing test fails the same way when run by itself.
  std::mt19937 random(blocks * 1000003u + shared_bytes);
  std::vector<unsigned> order(blocks);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), random);
  std::vector<uint32_t> poison((shared_bytes + kGuardBytes) / 4);
  std::generate(poison.begin(), poison.end(), std::ref(random));

  char* const shared = reinterpret_cast<char*>(cuda_tools::emulated::shared_memory);
  const char* const pattern = reinterpret_cast<const char*>(poison.data());
  BlockRunner runner(threads, body, random);
  gridDim.x = blocks;
  for (unsigned block : order) {
    blockIdx.x = block;
    memcpy(shared, pattern, poison.size() * 4);
    if (!runner.run()) return cudaErrorDeadlock;
    if (memcmp(shared + shared_bytes, pattern + shared_bytes, kGuardBytes - 4)) {
      return cudaErrorIllegalAddress;
    }
  }
  return cudaSuccess;
}

}  // namespace emulation
}  // namespace emulated_cuda
