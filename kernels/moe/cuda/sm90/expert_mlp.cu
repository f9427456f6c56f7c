// Gated experts with so few tokens each that reading their weights is most of the work. A resident
// block per SM claims tiles of 256 rows of a weight: first all of gate_up's, then all of down's. So
// no SM idles between the two. The weights take wgmma's fixed side and the tokens its free one.

#include "kernels/moe/expert_mlp.h"

#include <algorithm>

#include "kernels/common/cuda/sm90/run_map.h"
#include "kernels/moe/cuda/sm90/expert_mlp_loader.cuh"

namespace tokenmill {
namespace experts {
namespace {

// With more tokens for each expert, the wide kernel's tiles are faster.
constexpr int kMostMeanTokens = 72;
// What memory delivers while the norm, the router and the routing run, and about half of L2.
constexpr std::int64_t kEarlyBytes = 24 << 20;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// Each warp has 16 rows of either half of the weights, against all the tokens. Its sums are
// numbered as in `multiply_slice`.
template <class T>
class MlpMultiplier : MlpRole {
  static constexpr bool kBlockScales = std::is_same_v<T, Fp8>;

 public:
  using MlpRole::MlpRole;

  __device__ void run() {
    for_each_tile([&](const MlpTile& tile, const MlpGemm& gemm) {
      const int width = __shfl_sync(kAllLanes, tile.width(), 0);
      if (width == 16) return run_tile<16>(tile, gemm);
      if (width == 32) return run_tile<32>(tile, gemm);
      if (width == 64) return run_tile<64>(tile, gemm);
      run_tile<kMlpTokens>(tile, gemm);
    });
  }

 private:
  __device__ static int lane() { return threadIdx.x % 32; }
  __device__ static int warp() { return threadIdx.x / 32; }

  template <int kTokens>
  __device__ __forceinline__ void run_tile(const MlpTile& tile, const MlpGemm& gemm) {
    float totals[2][kTokens / 2] = {};
    const int slices = __shfl_sync(kAllLanes, gemm.slices, 0);
#pragma unroll 1
    for (int first = 0; first < slices; first += kMlpRunSlices, weights_.parity ^= 1) {
      const int count = min(kMlpRunSlices, slices - first);
      multiply_run<0>(totals[0], count);
      multiply_run<1>(totals[1], count);
    }
    if (tile.gated()) return finish_gate(totals, tile, gemm);
    store(totals[0], tile, gemm, 0);
    store(totals[1], tile, gemm, kMlpHalfRows);
  }

  // The tokens' buffers are released after the second half.
  template <int kHalf, int kCount>
  __device__ __forceinline__ void multiply_run(float (&totals)[kCount], int slices) {
    weights_.buffer = 2 * kHalf + group_;
    weights_.filled().wait(weights_.parity);
    RingCursor tokens = tokens_;
#pragma unroll 1
    for (int slice = 0; slice < slices; ++slice, tokens.advance()) {
      if (kHalf == 0) {
        tokens.filled().wait(tokens.parity);
        ptx::fence_async_proxy();
      }
      if constexpr (kBlockScales) {
        add_scaled(totals, slice, tokens.buffer, kHalf);
      } else {
        multiply(totals, slice, tokens.buffer, true);
        wait_for_slices<0>(totals);
      }
      if (kHalf == 1) release(tokens);
    }
    release(weights_);
    if (kHalf == 1) tokens_ = tokens;
  }

  __device__ static void release(const RingCursor& ring) {
    __syncwarp();
    if (lane() == 0) ring.read().arrive();
  }

  template <int kCount>
  __device__ __forceinline__ void multiply(float (&sums)[kCount], int slice, int buffer,
                                           bool accumulate) const {
    const SharedAddress weights = shared_address(shared_.weights[weights_.buffer][slice]);
    const SharedAddress tokens = shared_address(shared_.tokens[buffer]);
    if constexpr (kCount == 48) {
      multiply_slice<T>(*reinterpret_cast<float(*)[32]>(sums), weights, tokens, accumulate);
      multiply_slice<T>(*reinterpret_cast<float(*)[16]>(sums + 32), weights,
                        tokens + 64 * kSliceBytes, accumulate);
    } else {
      multiply_slice<T>(sums, weights, tokens, accumulate);
    }
  }

  // One warpgroup multiplies while the other scales.
  template <int kCount>
  __device__ __forceinline__ void add_scaled(float (&totals)[kCount], int slice, int buffer,
                                             int half) const {
    float sums[kCount];
    multiply(sums, slice, buffer, false);
    const float weight_scale = shared_.weight_scales[buffer][half];
    const auto* scales = reinterpret_cast<const float2*>(shared_.token_scales[buffer]);
    wait_for_slices<0>(sums);
#pragma unroll
    for (int j = 0; j < kCount / 4; ++j) {
      const float2 pair = scales[4 * j + lane() % 4];
#pragma unroll
      for (int i = 4 * j; i < 4 * j + 4; ++i) {
        totals[i] += sums[i] * (weight_scale * (i % 2 == 0 ? pair.x : pair.y));
        asm volatile("" : "+f"(totals[i]));  // before the next products start
      }
    }
  }

  // Turns the sums of eight tokens round: a lane gets four columns of token `lane / 4`, as BF16.
  __device__ static uint2 turned(const float* four) {
    std::uint32_t words[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;"
                   : "=r"(words[h])
                   : "r"(ptx::pack<__nv_bfloat16>(four[2 * h], four[2 * h + 1])));
    }
    const bool odd = lane() % 2 != 0;
    const std::uint32_t other = __shfl_xor_sync(kAllLanes, odd ? words[0] : words[1], 1);
    return odd ? uint2{other, words[1]} : uint2{words[0], other};
  }

  // Where those four go.
  template <class Out>
  __device__ static Out* place_of(const MlpTile& tile, const MlpGemm& gemm, int token) {
    std::byte* row = gemm.out + std::int64_t{tile.group.place + token} * gemm.out_stride;
    return reinterpret_cast<Out*>(row) + tile.col() + 16 * warp() + lane() % 2 * 8 +
           lane() % 4 / 2 * 4;
  }

  template <int kCount>
  __device__ __forceinline__ static void store(const float (&sums)[kCount], const MlpTile& tile,
                                               const MlpGemm& gemm, int first_col) {
#pragma unroll
    for (int j = 0; j < kCount / 4; ++j) {
      const uint2 values = turned(sums + 4 * j);
      const int token = 8 * j + lane() / 4;
      if (token >= tile.group.tokens) continue;
      *reinterpret_cast<uint2*>(place_of<__nv_bfloat16>(tile, gemm, token) + first_col) = values;
    }
  }

  // A tile's outputs are one group of each token, which this scales to FP8's range.
  template <int kCount>
  __device__ __forceinline__ void store_quantised(const float (&sums)[kCount], const MlpTile& tile,
                                                  const MlpGemm& gemm) const {
    auto& largest = shared_.largest[turn_ % 2];
    float4 values[kCount / 4];
#pragma unroll
    for (int j = 0; j < kCount / 4; ++j) {
      const float4 x = values[j] = ptx::widen_4(turned(sums + 4 * j), DType::kBF16);
      const float own =
          quad_max(fmaxf(fmaxf(fabsf(x.x), fabsf(x.y)), fmaxf(fabsf(x.z), fabsf(x.w))));
      if (lane() % 4 == 0) largest[8 * j + lane() / 4][warp()] = own;
    }
    ptx::meet(1, kMlpConsumers);
#pragma unroll
    for (int j = 0; j < kCount / 4; ++j) {
      const int token = 8 * j + lane() / 4;
      const float2 two = reinterpret_cast<const float2*>(largest[token])[lane() % 4];
      const float scale = quad_max(fmaxf(two.x, two.y)) * (1 / kFp8Max);
      if (token >= tile.group.tokens) continue;
      const float factor = scale > 1e-37F ? __fdividef(1, scale) : 0;
      const float4 x = values[j];
      ptx::store_4(place_of<Fp8>(tile, gemm, token), 0, DType::kFp8,
                   {x.x * factor, x.y * factor, x.z * factor, x.w * factor});
      if (warp() == 0 && lane() % 4 == 0) {
        gemm.out_scales[tile.col_tile * gemm.out_scale_stride + tile.group.place + token] = scale;
      }
    }
  }

  template <int kCount>
  __device__ __forceinline__ void finish_gate(float (&totals)[2][kCount], const MlpTile& tile,
                                              const MlpGemm& gemm) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) totals[0][i] = args_.gate(totals[0][i], totals[1][i]);
    if constexpr (kBlockScales) {
      store_quantised(totals[0], tile, gemm);
    } else {
      store(totals[0], tile, gemm, 0);
    }
    __syncwarp();
    if (lane() != 0) return;
    asm volatile(
        "red.release.gpu.global.add.u32 [%0], 1;" ::"l"(&args_.counters->stored[tile.number])
        : "memory");
  }

  int group_ = __shfl_sync(kAllLanes, threadIdx.x / 128, 0);  // in a uniform register
};

#endif

template <class T>
__global__ void __launch_bounds__(kMlpThreads, 1)
    expert_mlp_kernel(const __grid_constant__ MlpArgs args) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) std::byte mlp_shared[];
  auto& shared = *reinterpret_cast<MlpShared*>(mlp_shared);
  const bool loads_weights = threadIdx.x == kMlpConsumers + kMlpTokenLoaders;
  if (loads_weights) {
    MlpRole(args, shared).init();
    for (const MlpGemm& gemm : args.parts) {
      if (gemm.col_tiles > 0) prefetch_map(gemm.weight);
    }
    if (args.early_bytes > 0) {
      ptx::prefetch_bulk(args.first_weights + blockIdx.x * args.early_bytes, args.early_bytes);
    }
  }
  wait_for_previous_kernel();
  release_next_kernel();
  const int first_item = loads_weights ? MlpWeightLoader::claim(args) : 0;
  const int groups = list_groups(args, shared);
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
  if (warp < kMlpConsumers / 32) {
    MlpMultiplier<T>(args, shared).run();
  } else if (warp < (kMlpConsumers + kMlpTokenLoaders) / 32) {
    MlpTokenLoader<std::is_same_v<T, Fp8>>(args, shared).run(groups);
  } else if (loads_weights) {
    MlpWeightLoader(args, shared).run(groups, first_item);
  }
#endif
}

class MlpCounterSpace {
 public:
  explicit MlpCounterSpace(CudaStream& stream)
      : memory_(stream.device().allocate(sizeof(MlpCounters), "the experts' counters")) {
    const std::unique_ptr<Stream> own = stream.device().make_stream();  // `stream` may be capturing
    own->fill(memory_.data(), 0, memory_.bytes());
    own->synchronize();
  }

  MlpCounters* counters() const { return memory_.data<MlpCounters>(); }

 private:
  Buffer memory_;
};

Gemm as_dense(const ExpertGemm& op) {
  return {.x = op.x, .weight = op.weight, .bias = op.bias, .out = op.out, .epilogue = op.epilogue};
}

// It is BF16, or has block scales throughout, and its tiles are whole.
bool suits_mlp(const Gemm& op, int experts) {
  const Matrix& x = op.x.values;
  const bool fp8 = op.x.scaling == Scaling::kGroup && op.weight.scaling == Scaling::kBlock;
  const bool types = fp8 || (x.dtype == DType::kBF16 && op.weight.values.dtype == DType::kBF16);
  const bool out_type = fp8 && op.epilogue == Epilogue::kGlu ? op.out.scaling == Scaling::kGroup
                                                             : op.out.values.dtype == DType::kBF16;
  return types && out_type && !op.bias.present() && x.cols * size_of(x.dtype) % kSliceBytes == 0 &&
         op.weight.values.rows / experts % (2 * kMlpHalfRows) == 0 && has_aligned_rows(x) &&
         has_aligned_rows(op.weight.values) && has_aligned_rows(op.out.values);
}

MlpGemm mlp_gemm(const Gemm& op, int experts) {
  const Matrix& x = op.x.values;
  const Matrix& out = op.out.values;
  const auto outputs = static_cast<int>(op.weight.values.rows / experts);
  return {.weight = run_map(op.weight.values, kMlpBoxRows),
          .weight_scales = op.weight.scales,
          .x = x.at<std::byte>(0),
          .x_scales = op.x.scales,
          .out = out.at<std::byte>(0),
          .out_scales = op.out.scales,
          .x_stride = static_cast<std::uint32_t>(x.stride * size_of(x.dtype)),
          .out_stride = static_cast<std::uint32_t>(out.stride * size_of(out.dtype)),
          .x_scale_stride = static_cast<int>(round_up(x.rows, 4)),
          .out_scale_stride = static_cast<int>(round_up(out.rows, 4)),
          .slices = static_cast<int>(x.cols * size_of(x.dtype) / kSliceBytes),
          .outputs = outputs,
          .col_tiles = outputs / (2 * kMlpHalfRows)};
}

}  // namespace
}  // namespace experts

bool can_fuse_cuda(const ExpertMlp& op, CudaStream& stream) {
  using namespace experts;
  const Routes& routes = op.gate_up.routes;
  const int held = routes.held_experts;
  const int most_groups = held + (routes.pairs() + routes.rows) / kMlpTokens + 1;
  return stream.gpu().wgmma && !stream.deterministic() && op.gate_up.gather && !op.down.gather &&
         op.gate_up.epilogue == Epilogue::kGlu && op.gate_up.activation.is_sigmoidal() &&
         routes.pairs() <= kMostMeanTokens * routes.experts && most_groups <= kMostTokenGroups &&
         suits_mlp(as_dense(op.gate_up), held) && suits_mlp(as_dense(op.down), held) &&
         (!op.shared.present() ||
          (suits_mlp(op.shared_gate_up(), 1) && suits_mlp(op.shared_down(), 1)));
}

void run_cuda(const ExpertMlp& op, CudaStream& stream) {
  using namespace experts;
  validate(op.gate_up);
  validate(op.down);
  require(can_fuse_cuda(op, stream), "expert_mlp: no kernel has this shape or these formats");
  const Routes& routes = op.gate_up.routes;
  const int blocks = stream.gpu().sms;
  const Matrix& first = (op.shared.present() ? op.shared.gate_up : op.gate_up.weight).values;
  const std::int64_t early = std::min(kEarlyBytes, first.bytes());
  MlpArgs args{.routes = routes,
               .counters = stream.attachment<MlpCounterSpace>().counters(),
               .gate = Gate::of(op.gate_up.activation),
               .first_weights = first.at<std::byte>(0),
               .early_bytes = static_cast<int>(early / blocks / 256 * 256)};
  args.parts[kRoutedGateUp] = mlp_gemm(as_dense(op.gate_up), routes.held_experts);
  args.parts[kRoutedDown] = mlp_gemm(as_dense(op.down), routes.held_experts);
  if (op.shared.present()) {
    args.parts[kSharedGateUp] = mlp_gemm(op.shared_gate_up(), 1);
    args.parts[kSharedDown] = mlp_gemm(op.shared_down(), 1);
    args.shared_groups = ceil_div(routes.rows, kMlpTokens);
  }
  launch(first.dtype == DType::kFp8 ? expert_mlp_kernel<Fp8> : expert_mlp_kernel<__nv_bfloat16>,
         {.blocks = dim3(blocks), .threads = kMlpThreads, .shared = sizeof(MlpShared), .pdl = true},
         stream, args);
}

}  // namespace tokenmill
