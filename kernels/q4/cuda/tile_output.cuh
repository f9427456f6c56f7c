#pragma once

#include "kernels/q4/cuda/tile.cuh"

namespace tokenmill::q4 {

// A warp's sums for `kPassTokens` tokens. Entry [strip][4 * j + 2 * h + e] is of the lane's row in
// half h, and of token 8 * j + 2 * (lane % 4) + e.
using PassSums = float[kWarpStrips][8];

// The epilogue of a warp's part of a tile.
template <class T>
class TileOutput {
 public:
  // Brings what the constructor reads to L1.
  __device__ static void prefetch(const TileArgs& args, const Tile& tile, int warp) {
    const Q4ExpertGemm& op = args.op;
    const auto outputs = static_cast<int>(op.weight.outputs);
    const int col = (tile.strip + warp * kWarpStrips) * kHalfRows + lane() % 16 +
                    lane() / 16 * args.layout.half();
    const int output = tile.expert * outputs + min(col, outputs - 1);
    const auto line = [](const void* at) { asm volatile("prefetch.global.L1 [%0];" ::"l"(at)); };
    if (op.weight.output_scales != nullptr) line(op.weight.output_scales + output);
    if (op.bias.present()) line(static_cast<const T*>(op.bias.data) + output);
  }

  __device__ TileOutput(const TileArgs& args, const Tile& tile, int warp)
      : args_(args), tile_(tile), strip_(tile.strip + warp * kWarpStrips) {
    const Q4Weight& weight = args.op.weight;
    const auto outputs = static_cast<int>(weight.outputs);
#pragma unroll
    for (int i = 0; i < 2 * kWarpStrips; ++i) {
      const int output = tile.expert * outputs + min(col(i / 2, i % 2) + lane() / 4, outputs - 1);
      if (weight.output_scales != nullptr) scales_[i] = __ldg(weight.output_scales + output);
      if (args.op.bias.present()) {
        biases_[i] = __ldg(static_cast<const std::uint16_t*>(args.op.bias.data) + output);
      }
    }
  }

  __device__ void finish(PassSums& sums, int pass) const {
    const Q4ExpertGemm& op = args_.op;
#pragma unroll
    for (int i = 0; i < 8 * kWarpStrips; ++i) {
      const int row = i / 8 * 2 + i / 2 % 2;
      sums[i / 8][i % 8] = fmaf(sums[i / 8][i % 8], scales_[row] * args_.sum_factor,
                                linear::widen_pair<T>(biases_[row]).x);
    }
    const int token = pass * kPassTokens + lane() % 4 * 2;
    const bool gated = op.epilogue == Epilogue::kGlu;
    if (op.out.dtype == DType::kF32 || op.out.cols % 2 != 0) return store_singly(sums, token);
    std::uint32_t pairs[2][2][kWarpStrips];  // [half, j, strip], each of two tokens
#pragma unroll
    for (int i = 0; i < 4 * kWarpStrips; ++i) {
      pairs[i % 2][i / 2 % 2][i / 4] =
          ptx::pack<T>(sums[i / 4][i % 4 * 2], sums[i / 4][i % 4 * 2 + 1]);
    }
    if (gated) {
#pragma unroll
      for (int i = 0; i < 2 * kWarpStrips; ++i) {
        const float2 gate = linear::widen_pair<T>(pairs[0][i % 2][i / 2]);
        const float2 up = linear::widen_pair<T>(pairs[1][i % 2][i / 2]);
        pairs[0][i % 2][i / 2] = ptx::pack<T>(args_.gate(gate.x, up.x), args_.gate(gate.y, up.y));
      }
    }
    store_half(pairs[0], 0, token);
    if (!gated) store_half(pairs[1], 1, token);
  }

 private:
  using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;

  __device__ int col(int strip, int half) const {
    return (strip_ + strip) * kHalfRows + half * args_.layout.half();
  }
  __device__ bool exists(int strip, int col) const {
    return strip_ + strip < args_.layout.strips && col < args_.op.out.cols;
  }

  // Neighbouring rows swap a strip, so that 8 lanes write 32 bytes of a token.
  __device__ void store_half(const std::uint32_t (&pairs)[2][kWarpStrips], int half,
                             int token) const {
    const Matrix& out = args_.op.out;
    const int strip = lane() / 4 % 2;
    const int first = col(strip, half) + lane() / 8 * 2;
    const int tokens = exists(strip, first) ? tile_.tokens - token : 0;
    T* to = static_cast<T*>(out.data) + (tile_.row + token) * out.stride + first;
    const bool adds = args_.op.epilogue == Epilogue::kAdd;
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const std::uint32_t own = strip == 0 ? pairs[j][0] : pairs[j][1];
      const std::uint32_t other =
          __shfl_xor_sync(kAllLanes, strip == 0 ? pairs[j][1] : pairs[j][0], 4);
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        const std::uint32_t word =
            __byte_perm(own, other, (strip == 0 ? 0x5410 : 0x1054) + e * 0x2222);
        if (8 * j + e < tokens) put(word, to + (8 * j + e) * out.stride, adds);
      }
    }
  }

  __device__ static void put(std::uint32_t word, T* to, bool adds) {
    if (adds) {
#if __CUDA_ARCH__ >= 900  // which need not wait for the old value
      if constexpr (std::is_same_v<T, __half>) {
        asm volatile("red.global.add.noftz.f16x2 [%0], %1;" ::"l"(to), "r"(word));
      } else {
        asm volatile("red.global.add.noftz.bf16x2 [%0], %1;" ::"l"(to), "r"(word));
      }
#else
      Pair& sum = *reinterpret_cast<Pair*>(to);
      sum = __hadd2(sum, reinterpret_cast<const Pair&>(word));
#endif
    } else {
      *reinterpret_cast<std::uint32_t*>(to) = word;
    }
  }

  __device__ void store_singly(const PassSums& sums, int first_token) const {
    const Matrix& out = args_.op.out;
#pragma unroll 1
    for (int i = 0; i < 8 * kWarpStrips; ++i) {
      float sum = 0;
#pragma unroll
      for (int j = 0; j < 8 * kWarpStrips; ++j) sum = i == j ? sums[j / 8][j % 8] : sum;
      const int token = first_token + i / 4 % 2 * 8 + i % 2;
      const int own = col(i / 8, i / 2 % 2) + lane() / 4;
      if (token >= tile_.tokens || !exists(i / 8, own)) continue;
      const std::int64_t index = (tile_.row + token) * out.stride + own;
      if (out.dtype == DType::kF32) {
        static_cast<float*>(out.data)[index] = sum;
      } else {
        T& to = static_cast<T*>(out.data)[index];
        to = args_.op.epilogue == Epilogue::kAdd ? __hadd(to, T(sum)) : T(sum);
      }
    }
  }

  const TileArgs& args_;
  Tile tile_;
  int strip_;                                     // the warp's first
  float scales_[2 * kWarpStrips] = {1, 1, 1, 1};  // these two are [strip, half]
  std::uint32_t biases_[2 * kWarpStrips] = {};
};

// A warp's part of a tile whose inputs several blocks share. Each leaves its sums in memory. They
// take turns at the passes, and add the sums in the order of the inputs.
class SplitTile {
 public:
  __device__ SplitTile(const TileArgs& args, const Schedule::Sharers& sharers, const Tile& tile,
                       int warp)
      : args_(args), sharers_(sharers), tokens_(tile.tokens), warp_(warp) {}

  __device__ void put(const PassSums& sums, int pass) const {
    float4* to = place(static_cast<int>(blockIdx.x) - sharers_.first, pass);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* four = &sums[i / 2][i % 2 * 4];
      if (is_live(pass, i)) __stcg(to + 32 * i, {four[0], four[1], four[2], four[3]});
    }
  }

  // After the last `put`.
  __device__ void publish() const {
    __syncwarp();
    if (lane() != 0) return;
    asm volatile("red.release.gpu.global.inc.u32 [%0], %1;" ::"l"(arrivals()), "r"(last_arrival())
                 : "memory");
  }

  // Calls `finish(sums, pass)` for this block's passes. It reads `kAtOnce` blocks' sums at a time.
  template <int kAtOnce, class Finish>
  __device__ void add_up(const Finish& finish) const {
    const int count = sharers_.count;
    const int first_pass = (static_cast<int>(blockIdx.x) - sharers_.first + warp_) % count;
    if (first_pass >= passes()) return;
    for (unsigned seen = 0; seen < count;) {
      asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(arrivals()) : "memory");
    }
    __syncwarp();
    if (lane() == 0) atomicInc(arrivals(), last_arrival());
#pragma unroll 1
    for (int pass = first_pass; pass < passes(); pass += count) {
      PassSums sums = {};
#pragma unroll 1
      for (int first = 0; first < count; first += kAtOnce) add<kAtOnce>(sums, first, pass);
      finish(sums, pass);
    }
  }

 private:
  __device__ int passes() const { return ceil_div(tokens_, kPassTokens); }
  __device__ bool is_live(int pass, int four) const {
    return pass * kPassTokens + four % 2 * 8 + lane() % 4 * 2 < tokens_;
  }
  // Writers count up, and then readers, of which the last brings the count back to 0.
  __device__ unsigned* arrivals() const {
    return args_.arrivals + sharers_.tile * kTileWarps + warp_;
  }
  __device__ unsigned last_arrival() const {
    return sharers_.count + min(sharers_.count, passes()) - 1;
  }
  __device__ float4* place(int sharer, int pass) const {
    const int piece = 2 * (sharers_.first + sharer) + (sharer == 0 ? sharers_.first_piece : 0);
    const int most_passes = args_.plan.tokens / kPassTokens;
    return args_.partial_sums + ((piece * kTileWarps + warp_) * most_passes + pass) * 4 * 32 +
           lane();
  }

  template <int kAtOnce>
  __device__ void add(PassSums& sums, int first, int pass) const {
    float4 parts[kAtOnce][4] = {};
#pragma unroll
    for (int i = 0; i < 4 * kAtOnce; ++i) {
      if (first + i / 4 < sharers_.count && is_live(pass, i % 4)) {
        parts[i / 4][i % 4] = __ldcg(place(first + i / 4, pass) + 32 * (i % 4));
      }
    }
#pragma unroll
    for (int i = 0; i < 4 * kAtOnce; ++i) {
      const float4& part = parts[i / 4][i % 4];
      float* four = &sums[i / 2 % 2][i % 2 * 4];
      four[0] += part.x;
      four[1] += part.y;
      four[2] += part.z;
      four[3] += part.w;
    }
  }

  const TileArgs& args_;
  Schedule::Sharers sharers_;
  int tokens_;
  int warp_;
};

}  // namespace tokenmill::q4
