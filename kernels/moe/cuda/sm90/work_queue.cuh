#pragma once

#include "kernels/common/cuda/sm90/hopper.cuh"

namespace tokenmill::experts {

struct WorkQueueShared {
  // More than the items by which a block's first thread can be ahead of its last, plus the lead.
  static constexpr int kSlots = 8;
  std::uint64_t barriers[kSlots];
  int items[kSlots];
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// Hands numbered items of unequal lengths to clusters of two blocks, as each becomes free. A
// cluster starts with three of its own. One thread of it then claims a work item for each that it
// begins, and tells both blocks a turn later, so that nothing waits for memory.
class WorkQueue {
  static constexpr int kSlots = WorkQueueShared::kSlots;

 public:
  // `counters` are two zeros, and are again when the kernel ends.
  __device__ WorkQueue(WorkQueueShared& shared, unsigned* counters)
      : shared_(shared), counters_(counters) {}

  // By one thread, before the cluster first meets.
  __device__ void init() const {
    for (int slot = 0; slot < kSlots; ++slot) barrier(slot).init(1);
  }

  __device__ static int first() { return blockIdx.x / 2; }

  // At the start of each item, gives the next. One thread of the cluster is its `leader`.
  __device__ int next(bool leader) {
    if (leader) {
      tell();
      claimed_ = atomicAdd(counters_, 1U);
    }
    return turn_++ == 0 ? first() + clusters() : heard(turn_ - 2);
  }

  // By one thread of each block, which must outlive the last word to it.
  __device__ void finish(bool leader) const {
    if (turn_ > 0) heard(turn_ - 1);
    if (!leader) return;
    __threadfence();
    if (atomicInc(counters_ + 1, clusters() - 1) == clusters() - 1) counters_[0] = 0;
  }

 private:
  __device__ static int clusters() { return gridDim.x / 2; }
  __device__ linear::Barrier barrier(int slot) const {
    return {linear::shared_address(&shared_.barriers[slot])};
  }

  __device__ void tell() const {
    const int item = turn_ == 0 ? first() + 2 * clusters() : 3 * clusters() + claimed_;
    const int slot = turn_ % kSlots;
#pragma unroll
    for (int rank = 0; rank < 2; ++rank) {
      asm volatile(
          "mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%2], 4;\n"
          "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
              linear::in_block(linear::shared_address(&shared_.items[slot]), rank)),
          "r"(item), "r"(linear::in_block(barrier(slot).address(), rank))
          : "memory");
    }
  }

  __device__ int heard(unsigned turn) const {
    barrier(turn % kSlots).wait(turn / kSlots % 2);
    return shared_.items[turn % kSlots];
  }

  WorkQueueShared& shared_;
  unsigned* counters_;
  unsigned turn_ = 0;
  int claimed_ = 0;
};

#endif

}  // namespace tokenmill::experts
