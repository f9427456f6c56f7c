#pragma once

#include "kernels/gemm/cuda/sm90/gemv.cuh"

namespace tokenmill::gemv {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// Brings x, of type `T`, to shared memory as `MathType<Stored>`, normalised, in chunks of 8.
template <class T, class Stored>
class InputRows {
 public:
  // May come before the wait for the previous kernel.
  __device__ InputRows(const GemvInput& x, const Layout& layout, std::uint32_t shared) {
    const int token = warp() >> layout.warp_shift;
    const int threads = 32 << layout.warp_shift;
    const int first = threadIdx.x & (threads - 1);
    const int chunks = static_cast<int>(x.values.cols) / 8;
    const int token_warp = lane() % kWarps;
    step_ = held(threads);
    count_ =
        held(token < layout.tokens ? (chunks - first + threads - 1) >> (5 + layout.warp_shift) : 0);
    from_ = held(reinterpret_cast<const uint4*>(static_cast<const T*>(x.values.data) +
                                                token * x.values.stride) +
                 first);
    to_ = held(shared + layout.x_at + token * layout.x_stride + 16 * first);
    mean_factor_ =
        held(token_warp >> layout.warp_shift == token ? 1 / static_cast<float>(8 * chunks) : 0);
    epsilon_ = held(x.norm.present() ? x.epsilon : -1);
    // The norm's weights wait in the places of the values that they will multiply.
    const uint4* gains = static_cast<const uint4*>(x.norm.data) + first;
#pragma unroll 1
    for (int i = 0; i < count_ && epsilon_ >= 0; ++i)
      ptx::copy_16(to_ + 16 * i * step_, gains + i * step_);
  }

  // It ends with a barrier.
  __device__ void load() const {
    uint4 words[kChunks];
#pragma unroll
    for (int i = 0; i < kChunks; ++i) words[i] = i < count_ ? __ldcg(from_ + i * step_) : uint4{};
    if (epsilon_ >= 0) {
      const float scale = inverse_rms(words);
      asm volatile("cp.async.wait_all;" ::: "memory");
      write<true>(words, [&](std::uint32_t word, std::uint32_t gain) {
        const float2 pair = linear::widen_pair<T>(word);
        const float2 gains = linear::widen_pair<T>(gain);
        return narrow(pair.x * scale * gains.x, pair.y * scale * gains.y);
      });
    } else {
      write<false>(words, [&](std::uint32_t word, std::uint32_t /*gain*/) {
        const float2 pair = linear::widen_pair<T>(word);
        return std::is_same_v<T, MathType<Stored>> ? word : narrow(pair.x, pair.y);
      });
    }
    meet_consumers();
  }

  // What this lane multiplies. Lanes past the last token repeat it, and their sums are dropped.
  static __device__ std::uint32_t own_row(const Layout& layout, std::uint32_t shared) {
    return held(shared + layout.x_at + min(lane() / 4, layout.tokens - 1) * layout.x_stride);
  }

 private:
  static constexpr int kChunks = kMaxGemvInputs / (8 * kConsumers);

  static __device__ std::uint32_t narrow(float low, float high) {
    if constexpr (std::is_same_v<T, MathType<Stored>>) return ptx::pack<T>(low, high);
    return ptx::pack_finite_fp16(low, high);
  }

  template <bool kGains, class Convert>
  __device__ void write(const uint4 (&words)[kChunks], const Convert& convert) const {
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      if (i >= count_) break;
      const uint4 gains = kGains ? ptx::load_shared(to_ + 16 * i * step_) : uint4{};
      ptx::store_shared(to_ + 16 * i * step_,
                        uint4{convert(words[i].x, gains.x), convert(words[i].y, gains.y),
                              convert(words[i].z, gains.z), convert(words[i].w, gains.w)});
    }
  }

  __device__ float inverse_rms(const uint4 (&words)[kChunks]) const {
    __shared__ float warp_squares[kWarps];
    float2 squares{};
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      if (i >= count_) break;
#pragma unroll
      for (const std::uint32_t word : {words[i].x, words[i].y, words[i].z, words[i].w}) {
        const float2 pair = linear::widen_pair<T>(word);
        squares = {squares.x + pair.x * pair.x, squares.y + pair.y * pair.y};
      }
    }
    warp_squares[warp()] = lane_sum(squares.x + squares.y);
    meet_consumers();
    const float own = mean_factor_ > 0 ? warp_squares[lane() % kWarps] * mean_factor_ : 0;
    return rsqrtf(lane_sum<kWarps>(own) + epsilon_);
  }

  const uint4* from_;
  std::uint32_t to_;
  int step_;  // in chunks
  int count_;
  float mean_factor_;  // 0 unless the warp that this lane reads has the same token
  float epsilon_;      // negative without a norm
};

#endif

}  // namespace tokenmill::gemv
