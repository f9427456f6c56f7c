#pragma once

// How every block of a kernel for few rows chooses all rows' experts for itself.

#include "kernels/gemm/cuda/sm90/gemv.cuh"
#include "kernels/moe/cuda/choose.cuh"
#include "kernels/moe/expert_gemv.h"

namespace tokenmill::gemv {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// The held experts that any token chose, in ascending order.
struct ChosenExperts {
  unsigned bitmap[kUsualExperts / 32];
  std::int16_t experts[ExpertGemv::kMostPairs];
  // By token; -1 if it chose others.
  alignas(4) std::int8_t pairs[ExpertGemv::kMostPairs][kMaxGemvRows];
};

class BlockRouter {
 public:
  // It reads only the batch, which is final before any layer starts.
  __device__ BlockRouter(const ExpertGemv& op, ChosenExperts& chosen)
      : op_(op),
        chosen_(chosen),
        cache_index_(warp() < op.batch.rows ? op.batch.cache_index[warp()] : -1) {
    logits_ = held(static_cast<const float*>(op.logits.data) + warp() * op.logits.stride);
    rule_ = op.rule;
    rule_.experts = held(rule_.experts);
    rule_.choices = held(rule_.choices);
    static_assert(sizeof(chosen.pairs) == 4 * kConsumers);
    if (threadIdx.x < kConsumers) reinterpret_cast<int*>(chosen.pairs)[threadIdx.x] = -1;
    if (threadIdx.x < kUsualExperts / 32) chosen.bitmap[threadIdx.x] = 0;
    __syncthreads();
  }

  // Returns how many experts there are. The ring is its scratch, and it ends with a barrier.
  __device__ int route(std::byte* ring) {
    if (cache_index_ >= 0) {
      choice_ = experts::choose(rule_, logits_, op_.bias,
                                reinterpret_cast<float*>(ring) + warp() * kUsualExperts);
      if (op_.expert_scales != nullptr) expert_scale_ = __ldg(op_.expert_scales + choice_.expert);
      if (rule_.kept_groups < rule_.groups) ptx::fence_async_proxy();
      const int own = choice_.expert - op_.first_expert;
      if (lane() < rule_.choices && own >= 0 && own < op_.held_experts) {
        local_ = own;
        atomicOr(&chosen_.bitmap[local_ / 32], 1U << local_ % 32);
      }
    }
    __syncthreads();
    int count = 0;
    int index = 0;
    for (int word = 0; word < ceil_div(op_.held_experts, 32); ++word) {
      const unsigned bits = chosen_.bitmap[word];
      if (word == local_ >> 5) index = count + __popc(bits & ((1U << (local_ & 31)) - 1));
      count += __popc(bits);
    }
    if (local_ >= 0) {
      const int pair = warp() * rule_.choices + lane();
      chosen_.experts[index] = static_cast<std::int16_t>(local_);
      chosen_.pairs[index][warp()] = static_cast<std::int8_t>(pair);
    }
    __syncthreads();
    return count;
  }

  // Lane l has that of choice l of the warp's token. It may have to wait for memory.
  __device__ float weight() const { return choice_.weight * held(expert_scale_); }

  // For a whole warp: what its token's experts add to this column with their biases.
  template <class T>
  __device__ float weighted_bias(const T* biases, int hidden, int col) const {
    const float own = local_ < 0 ? 0 : (rule_.weighs_inputs ? 1 : weight());
    float sum = 0;
#pragma unroll 4
    for (int choice = 0; choice < rule_.choices; ++choice) {
      const int expert = max(__shfl_sync(kAllLanes, local_, choice), 0);
      sum +=
          __shfl_sync(kAllLanes, own, choice) * static_cast<float>(biases[expert * hidden + col]);
    }
    return sum;
  }

  __device__ void write_log() const {
    if (cache_index_ < 0 || !op_.log.present() || lane() >= rule_.choices) return;
    const Batch& batch = op_.batch;
    op_.log.entry<std::int16_t>(batch, batch.spans[batch.row_spans[warp()]], cache_index_)[lane()] =
        static_cast<std::int16_t>(choice_.expert);
  }

 private:
  const ExpertGemv& op_;
  ChosenExperts& chosen_;
  int cache_index_;  // of the warp's token
  RouterRule rule_;
  const float* logits_;
  experts::Choice choice_{};
  int local_ = -1;  // the choice among the held experts, if it is one
  float expert_scale_ = 1;
};

#endif

}  // namespace tokenmill::gemv
