#pragma once

#include "kernels/sampling/cuda/block.cuh"

namespace tokenmill::sampling {

// A row of clean logits as a block reads it. The raw row is never copied: a bitmap in shared memory
// marks the tokens whose value is in the lane's scratch row instead, so that bias, penalties and
// bans cost only what they touch.
struct Row {
  const float* raw = nullptr;
  int vocab = 0;
  const std::uint32_t* edited = nullptr;
  const float* edits = nullptr;
  const std::uint32_t* allowed = nullptr;

  __device__ float operator[](int token) const {
    if (allowed != nullptr && (allowed[token / 32] >> token % 32 & 1) == 0) return kBanned;
    const bool is_edited = edited != nullptr && (edited[token / 32] >> token % 32 & 1) != 0;
    return clean(is_edited ? edits[token] : raw[token]);
  }

  // Calls `visit(logit, token)` on this thread's share, in ascending order, with `kLoads` 16-byte
  // loads in flight. The whole block calls `between()` after each round of them.
  template <int kLoads = 4, class Visit, class Between>
  __device__ void each(const Visit& visit, const Between& between) const {
    const int quads = vocab / 4;
#pragma unroll 1
    for (int first = 0; first < quads; first += kLoads * kThreads) {
      float4 loaded[kLoads];
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const int quad = min(first + i * kThreads + static_cast<int>(threadIdx.x), quads - 1);
        loaded[i] = reinterpret_cast<const float4*>(raw)[quad];
      }
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const int quad = first + i * kThreads + static_cast<int>(threadIdx.x);
        if (quad >= quads) continue;
        float4 logits = loaded[i];
        if (edited != nullptr) {
          const std::uint32_t bits = nibble(edited, quad);
          if (bits != 0) logits = blend(logits, reinterpret_cast<const float4*>(edits)[quad], bits);
        }
        if (allowed != nullptr) {
          logits = blend({kBanned, kBanned, kBanned, kBanned}, logits, nibble(allowed, quad));
        }
        visit(clean(logits.x), 4 * quad);
        visit(clean(logits.y), 4 * quad + 1);
        visit(clean(logits.z), 4 * quad + 2);
        visit(clean(logits.w), 4 * quad + 3);
      }
      between();
    }
    const int last = 4 * quads + static_cast<int>(threadIdx.x);
    if (last < vocab) visit((*this)[last], last);
  }
  template <int kLoads = 4, class Visit>
  __device__ void each(const Visit& visit) const {
    each<kLoads>(visit, [] {});
  }

 private:
  __device__ static std::uint32_t nibble(const std::uint32_t* bitmap, unsigned quad) {
    return bitmap[quad / 8] >> quad % 8 * 4 & 15;
  }
  __device__ static float4 blend(float4 clear, float4 set, std::uint32_t bits) {
    return {bits & 1 ? set.x : clear.x, bits & 2 ? set.y : clear.y, bits & 4 ? set.z : clear.z,
            bits & 8 ? set.w : clear.w};
  }
};

// Fills the bitmap `edited` and the marked words of `scratch`. A word first tallies its token's
// occurrences; the one thread that marks the token then turns the tally into the logit.
__device__ inline void apply_edits(const Row& row, const RowContext& context, std::uint32_t* edited,
                                   std::int32_t* scratch) {
  constexpr int kSeen = 1 << 30;
  const int thread = static_cast<int>(threadIdx.x);
  const auto mark = [&](int token) {
    const std::uint32_t bit = 1U << token % 32;
    return (atomicOr(&edited[token / 32], bit) & bit) == 0;
  };
  const auto settle = [&](int token, float logit) {
    const int tally = scratch[token];
    if (tally != 0) logit = penalised(clean(logit), tally & ~kSeen, context.settings);
    scratch[token] = __float_as_int(logit);
  };

  for (int word = thread; word < ceil_div(row.vocab, 32); word += kThreads) edited[word] = 0;
  context.each_bias(thread, kThreads, [&](int token, float /*bias*/) { scratch[token] = 0; });
  __syncthreads();
  context.each_penalised(thread, kThreads, [&](int token, bool) { scratch[token] = kSeen; });
  __syncthreads();
  context.each_penalised(thread, kThreads, [&](int token, bool counted) {
    if (counted) atomicAdd(&scratch[token], 1);
  });
  __syncthreads();
  context.each_bias(thread, kThreads, [&](int token, float bias) {
    if (mark(token)) settle(token, clean(row.raw[token]) + bias);
  });
  __syncthreads();
  context.each_penalised(thread, kThreads, [&](int token, bool) {
    if (mark(token)) settle(token, row.raw[token]);
  });
  __syncthreads();
  context.each_ban(thread, kThreads, [&](int token) {
    mark(token);
    scratch[token] = __float_as_int(kBanned);
  });
  __syncthreads();
}

// The tokens still in the running: the whole row, or the few that `gather` put in shared memory,
// in no fixed order.
struct Field {
  Row row;
  int gathered = -1;

  // Narrows the field to the logits that reach `least`, unless there are too many.
  __device__ void gather(float least, Shared& shared) {
    if (threadIdx.x == 0) shared.count = 0;
    __syncthreads();
    row.each([&](float logit, int token) {
      if (logit < least) return;
      const int place = atomicAdd(&shared.count, 1);
      if (place < kMaxCandidates) shared.candidates[place] = pick_of(logit, token);
    });
    __syncthreads();
    gathered = shared.count <= kMaxCandidates ? shared.count : -1;
    __syncthreads();
  }

  template <int kLoads = 4, class Visit, class Between>
  __device__ void each(const Shared& shared, const Visit& visit, const Between& between) const {
    if (gathered < 0) return row.each<kLoads>(visit, between);
#pragma unroll 1
    for (int i = static_cast<int>(threadIdx.x); i < gathered; i += kThreads) {
      visit(picked_logit(shared.candidates[i]), picked_token(shared.candidates[i]));
    }
  }
  template <int kLoads = 4, class Visit>
  __device__ void each(const Shared& shared, const Visit& visit) const {
    each<kLoads>(shared, visit, [] {});
  }
};

}  // namespace tokenmill::sampling
