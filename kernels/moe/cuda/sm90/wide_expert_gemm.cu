// A resident block per SM takes tiles of 128 of an expert's tokens by 256 rows of its weight. One
// warpgroup loads: the copy engine brings the weights, and the tokens too unless they must be
// gathered. Two multiply. L2's bandwidth is the limit, so blocks work in pairs, which share one
// read of the weights wherever an expert has tokens for both. An expert's last tile may run on
// into other rows, whose sums are dropped.

#include "kernels/moe/cuda/sm90/wide_expert_gemm.h"

#include "kernels/common/cuda/warp.cuh"
#include "kernels/moe/cuda/sm90/wide_expert_loader.cuh"

namespace tokenmill::experts {
namespace {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// Tells the compiler that all lanes have this value, so that it can use uniform registers.
__device__ inline int alike(int value) { return __shfl_sync(kAllLanes, value, 0); }

template <class T, class Out, bool kGated, bool kBlockScales>
class WideMultiplier : WideRole {
  static constexpr int kHalfSums = kTiledRows / 2;
  static constexpr int kTileCols = kGated ? kTiledRows : 2 * kTiledRows;

 public:
  __device__ WideMultiplier(const WideArgs& args, WideShared& shared)
      : WideRole(args, shared, kGated), output_(shared_address(shared.out[threadIdx.x / 32])) {}

  __device__ void run() {
    consume();
    output_.drain();
  }

 private:
  __device__ void release(Barrier read) const {
    if (threadIdx.x % 32 < 2) read.arrive_in_block(threadIdx.x % 32);
  }

  __device__ void multiply(float (&sums)[kTiledRows]) {
    const int group_offset = threadIdx.x / 128 * 64 * kSliceBytes;
    Barrier previous{};
#pragma unroll 1
    for (int slice = 0; slice < args_.slices; ++slice, ring_.advance()) {
      if (slice > 0) wait_for_buffer();
      multiply_slice<T>(sums, box_at(0) + group_offset, box_at(1), slice > 0);
      wait_for_slices<1>(sums);
      if (slice > 0) release(previous);
      previous = ring_.read();
    }
    wait_for_slices<0>(sums);
    release(previous);
  }

  // Whether a buffer has landed, in which case wgmma may read it.
  template <bool kMayWait>
  __device__ bool try_buffer(const RingCursor& ring) const {
    int landed = 0;
    if constexpr (kMayWait) {
      asm volatile(
          "{.reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.b32 %0, 1, 0, p;}"
          : "=r"(landed)
          : "r"(ring.filled().address()), "r"(ring.parity)
          : "memory");
    } else {
      asm volatile(
          "{.reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.b32 %0, 1, 0, p;}"
          : "=r"(landed)
          : "r"(ring.filled().address()), "r"(ring.parity)
          : "memory");
    }
    if (!__all_sync(kAllLanes, landed)) return false;
    if (op_.gather) ptx::fence_async_proxy();
    return true;
  }

  __device__ void wait_for_buffer() const {
    while (!try_buffer<true>(ring_)) {
    }
  }

  // Each slice has scales of its own, so its sums need more registers: half the tile's at a time.
  // One warpgroup multiplies while the other scales. Each half is finished under a later product:
  // the first under the tile's last, and the second, under the next tile's first. So until its last
  // slice `tile` is the earlier one.
  __device__ __forceinline__ void multiply_blocks(float (&totals)[2][kHalfSums], WideTile& tile) {
    const int group_offset = alike(threadIdx.x / 128 * 64 * kSliceBytes);
    const int token = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
    bool landed = true;
#pragma unroll 1
    for (int slice = 0; slice < args_.slices; ++slice, ring_.advance()) {
      if (!landed) wait_for_buffer();
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float sums[kHalfSums];
        multiply_slice<T>(sums, box_at(0) + group_offset, box_at(1 + half), false);
        if (half == 1 && slice == 0) finish_second_half(totals[1], tile);
        if (half == 1 && slice + 1 == args_.slices) {
          tile = own_tile();
          finish_first_half(totals[0], tile);
        }
        const float weight_scale = shared_.block_scales[ring_.buffer][half];
        const float scales[2] = {weight_scale * buffer_scales()[token],
                                 weight_scale * buffer_scales()[token + 8]};
        if (half == 1) {
          RingCursor next = ring_;
          next.advance();
          landed = try_buffer<false>(next);
        }
        wait_for_slices<0>(sums);
        if (half == 1) release(ring_.read());
#pragma unroll
        for (int i = 0; i < kHalfSums; ++i) {
          totals[half][i] += sums[i] * scales[i / 2 % 2];
          asm volatile("" : "+f"(totals[half][i]));  // before the next products start
        }
      }
    }
    if constexpr (kGated) join_halves(totals[0], totals[1]);
    if constexpr (kGated) clear(totals[0]);
  }

  __device__ void finish_first_half(float (&sums)[kHalfSums], const WideTile& tile) {
    if constexpr (!kGated) {
      store_half(sums, tile, 0);
    } else if (args_.plain_silu) {
      constexpr auto kGate = std::is_same_v<Out, Fp8> ? swiglu_for_fp8 : swiglu;
#pragma unroll
      for (float& sum : sums) sum = kGate(sum, 1);
    }
  }

  __device__ void join_halves(const float (&gate)[kHalfSums], float (&up)[kHalfSums]) const {
    if (args_.plain_silu) {
#pragma unroll
      for (int i = 0; i < kHalfSums; ++i) up[i] *= gate[i];
    } else {
#pragma unroll
      for (int i = 0; i < kHalfSums; ++i) up[i] = args_.gate(gate[i], up[i]);
    }
  }

  __device__ __forceinline__ void finish_second_half(float (&sums)[kHalfSums],
                                                     const WideTile& tile) {
    if constexpr (std::is_same_v<Out, Fp8>) quantise_groups(sums, tile);
    store_half(sums, tile, kGated ? 0 : kTiledRows);
  }

  __device__ __forceinline__ void store_half(float (&sums)[kHalfSums], WideTile tile,
                                             int first_col) {
    tile.col += first_col;
    store<kTiledRows>(tile, [&](int pair) {
      return narrow_pair<Out>({sums[2 * pair], sums[2 * pair + 1]});
    });
    clear(sums);
  }

  // In assembly, or the zeros would be made early, in registers of their own.
  __device__ static void clear(float (&sums)[kHalfSums]) {
#pragma unroll
    for (float& sum : sums) asm volatile("mov.b32 %0, 0;" : "=f"(sum)::"memory");
  }

  // A tile's outputs are one group of each row, which this scales to FP8's range.
  __device__ __forceinline__ void quantise_groups(float (&sums)[kHalfSums],
                                                  const WideTile& tile) const {
    float largest[2] = {};
#pragma unroll
    for (int i = 0; i < kHalfSums; ++i) {
      largest[i / 2 % 2] = fmaxf(largest[i / 2 % 2], fabsf(sums[i]));
    }
    float factors[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      // Not divisions, whose slow paths are calls, for which no product may be under way.
      const float scale = quad_max(largest[h]) * (1 / kFp8Max);
      const int token = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * h;
      if (token < tile.tokens && threadIdx.x % 4 == 0) {
        const int stride = (static_cast<int>(op_.out.values.rows) + 3) & -4;
        op_.out
            .scales[static_cast<unsigned>(tile.col) / kScaleBlock * stride + tile.place + token] =
            scale;
      }
      factors[h] = scale > 1e-37F ? __fdividef(1, scale) : 0;
    }
#pragma unroll
    for (int i = 0; i < kHalfSums; ++i) sums[i] *= factors[i / 2 % 2];
  }

  // For a warpgroup with no tokens, which leaves the tensor cores to the other.
  __device__ void pass_over_slices(int slices) {
#pragma unroll 1
    for (int slice = 0; slice < slices; ++slice, ring_.advance()) {
      wait_for_buffer();
      release(ring_.read());
    }
  }

  // Calls `body()` when the first buffer of a tile with tokens for this warpgroup has landed.
  template <class Body>
  __device__ void for_each_own_tile(const Body& body) {
#pragma unroll 1
    while (true) {
      wait_for_buffer();
      const int slices = alike(own_tile().slices);
      if (slices == 0) return;
      const bool idle = static_cast<int>(threadIdx.x) / 128 * 64 >= own_tile().tokens;
      alike(idle) != 0 ? pass_over_slices(slices) : body();
    }
  }

  __device__ const WideTile& own_tile() const { return shared_.tiles[ring_.buffer]; }

  __device__ void consume() {
    if constexpr (kBlockScales) {
      float totals[2][kHalfSums] = {};
      WideTile tile{};
      for_each_own_tile([&] { multiply_blocks(totals, tile); });
      finish_second_half(totals[1], tile);
    } else {
      for_each_own_tile([&] { multiply_and_store(own_tile()); });
    }
  }

  __device__ void multiply_and_store(const WideTile tile) {
    float sums[kTiledRows];
    constexpr bool kFp8 = std::is_same_v<T, Fp8>;
    const auto own_row = [&](int half) {
      return min(tile.weight_row + half * second_half() + static_cast<int>(threadIdx.x) % 128,
                 static_cast<int>(op_.weight.values.rows) - 1);
    };
    float weight_scales[2] = {};
    float token_scales[2] = {};
    float out_scale = 1;
    [[maybe_unused]] std::uint32_t biases[2] = {};  // as stored: converting would wait for them
    if constexpr (kFp8) {
      const int token = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        weight_scales[h] = row_scale(op_.weight, own_row(h));
        const bool per_row = op_.x.scaling == Scaling::kRow;
        token_scales[h] = op_.x.scales[per_row ? row_of(tile, token + 8 * h) : 0];
      }
      out_scale = row_scale(op_.out, 0);
    } else if (op_.bias.present()) {
#pragma unroll
      for (int h = 0; h < 2; ++h)
        biases[h] = static_cast<const std::uint16_t*>(op_.bias.data)[own_row(h)];
    }
    multiply(sums);
    const float out_factor = inverse_scale(out_scale);  // other than 1 only under kGlu
    if constexpr (kFp8) {
      if (args_.plain_silu) weight_scales[1] *= out_factor;
      share_weight_scales(shared_, weight_scales);
    } else if (op_.bias.present()) {
      add_biases(sums, {widen_pair<T>(biases[0]).x, widen_pair<T>(biases[1]).x});
    }
    const auto scaled = [&](int pair) { return scaled_pair<T>(shared_, sums, pair, token_scales); };
    finish(tile, scaled, out_factor);
  }

  // They go round in the place of the scales, which 16-bit weights do not have.
  __device__ void add_biases(float (&sums)[kTiledRows], const float (&biases)[2]) {
    share_weight_scales(shared_, biases);
    const auto* all = reinterpret_cast<const float2*>(shared_.weight_scales[threadIdx.x / 128]);
#pragma unroll
    for (int pair = 0; pair < kTiledRows / 2; ++pair) {
      const float2 bias = all[pair / 2 * 4 + threadIdx.x % 4];
      sums[2 * pair] += bias.x;
      sums[2 * pair + 1] += bias.y;
    }
  }

  // Under plain SiLU, up's sums already include `out_factor`.
  template <class Pairs>
  __device__ void finish(const WideTile& tile, const Pairs& scaled, float out_factor) {
    if constexpr (kGated) {
      if (!args_.plain_silu) {
        return store(tile, [&](int pair) {
          const float2 gate = scaled(pair);
          const float2 up = scaled(pair + kTiledRows / 4);
          return narrow_pair<Out>(
              {args_.gate(gate.x, up.x) * out_factor, args_.gate(gate.y, up.y) * out_factor});
        });
      }
    }
    store(tile, [&](int pair) { return output_codes<Out, kGated>(scaled, pair); });
  }

  template <int kCols = kTileCols, class Codes>
  __device__ __forceinline__ void store(const WideTile& tile, const Codes& outputs) {
    const int first_token = threadIdx.x / 32 * 16;
    const int lane = threadIdx.x % 32;
    const int own_tokens = alike(tile.tokens - first_token);
    if (own_tokens <= 0) return;
    const int token = first_token + lane % kWarpBoxRows;
    constexpr int kBoxCols = kSliceBytes / sizeof(Out);
#pragma unroll
    for (int box = 0; box < kCols / kBoxCols; ++box) {
      output_.buffer<Out>([&](int pair) { return outputs(box * kBoxCols / 4 + pair); });
      // The places after the tile's last are another's.
      if (own_tokens >= kWarpBoxRows) {
        output_.send({args_.out, tile.col / kBoxCols + box, tile.place + first_token}, false);
      } else {
        const int cols = static_cast<int>(op_.out.values.cols) - tile.col - box * kBoxCols;
        const Matrix& out = op_.out.values;
        Out* row = static_cast<Out*>(out.data) + (tile.place + token) * out.stride + tile.col;
        output_.scatter(token < tile.tokens ? reinterpret_cast<std::byte*>(row) : nullptr,
                        box * kSliceBytes, cols * static_cast<int>(sizeof(Out)));
      }
    }
  }

  WarpOutput output_;
};

#endif

template <class T, class Out, bool kGated, bool kBlockScales = false>
__global__ void __launch_bounds__(384, 1)
    wide_expert_kernel(const __grid_constant__ WideArgs args) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) std::byte wide_shared[];
  auto& shared = *reinterpret_cast<WideShared*>(wide_shared);
  constexpr int kProducerRegisters = kBlockScales ? 40 : 72;
  WideLoader<T, kGated, kBlockScales> loader(args, shared);
  if (threadIdx.x == 0) loader.init();
  cluster_arrive();
  cluster_wait();
  __syncwarp();
  wait_for_previous_kernel();
  release_next_kernel();
  if (alike(threadIdx.x / 128) == kWideConsumers / 128) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kProducerRegisters));
    loader.run();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"((504 - kProducerRegisters) / 2));
    WideMultiplier<T, Out, kGated, kBlockScales>(args, shared).run();
  }
#endif
}

auto wide_kernel_for(const ExpertGemm& op) {
  using Wide = __nv_bfloat16;
  const bool gated = op.epilogue == Epilogue::kGlu;
  if (op.weight.scaling == Scaling::kBlock) {
    if (op.out.scaling == Scaling::kGroup) return wide_expert_kernel<Fp8, Fp8, true, true>;
    return gated ? wide_expert_kernel<Fp8, Wide, true, true>
                 : wide_expert_kernel<Fp8, Wide, false, true>;
  }
  if (op.out.values.dtype == DType::kFp8) return wide_expert_kernel<Fp8, Fp8, true>;
  if (op.x.values.dtype == DType::kFp8) {
    return gated ? wide_expert_kernel<Fp8, Wide, true> : wide_expert_kernel<Fp8, Wide, false>;
  }
  return gated ? wide_expert_kernel<Wide, Wide, true> : wide_expert_kernel<Wide, Wide, false>;
}

}  // namespace

bool suits_wide_gemm(const ExpertGemm& op) {
  const Matrix& out = op.out.values;
  const bool fp8 = op.x.values.dtype == DType::kFp8;
  const bool types = out.dtype == DType::kBF16 ? fp8 || op.x.values.dtype == DType::kBF16
                                               : fp8 && out.dtype == DType::kFp8;
  // Tiles are at least seven eighths full. Block scales are read for whole ones.
  const std::int64_t tiled = round_up(op.outputs(), 2 * kTiledRows);
  const bool fills =
      op.weight.scaling == Scaling::kBlock ? op.outputs() == tiled : 8 * op.outputs() >= 7 * tiled;
  return types && fills && !(fp8 && op.bias.present()) &&
         op.routes.tile_rows() == Routes::kTallTile &&
         (op.weight.scaling != Scaling::kBlock || op.out.scaling != Scaling::kTensor) &&
         out.cols * size_of(out.dtype) % 16 == 0 && has_aligned_rows(out);
}

void run_wide_gemm(const ExpertGemm& op, CudaStream& stream) {
  const Matrix& x = op.x.values;
  const auto col_tiles = static_cast<int>(ceil_div(op.outputs(), 2 * kTiledRows));
  const int tile_items = ceil_div(col_tiles, 2);
  const WideArgs args{.x = slice_map(x, kTiledRows),
                      .weight = slice_map(op.weight.values, kTiledRows),
                      .out = slice_map(op.out.values, kWarpBoxRows),
                      .op = op,
                      .slices = static_cast<int>(ceil_div(x.cols * size_of(x.dtype), kSliceBytes)),
                      .x_stride = static_cast<std::uint32_t>(x.stride * size_of(x.dtype)),
                      .outputs = static_cast<int>(op.outputs()),
                      .col_tiles = col_tiles,
                      .tile_items = tile_items,
                      .most_items = op.routes.most_tiles() * tile_items,
                      .read_once = op.routes.pairs() <= 96 * op.routes.experts,
                      .plain_silu = op.activation.is_plain_silu(),
                      .gate = Gate::of(op.activation)};
  launch(wide_kernel_for(op),
         {.blocks = dim3(2 * std::min(args.most_items, stream.gpu().sms / 2)),
          .threads = 384,
          .shared = sizeof(WideShared),
          .cluster = 2,
          .pdl = true},
         stream, args);
}

}  // namespace tokenmill::experts
