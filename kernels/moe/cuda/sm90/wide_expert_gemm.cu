// A resident block per SM takes tiles of 128 of an expert's tokens by 256 rows of its weight. One
// warpgroup loads: the copy engine brings the weights, and the tokens too unless they must be
// gathered. Two multiply. L2's bandwidth is the limit, so blocks work in pairs, which share one
// read of the weights wherever an expert has tokens for both. An expert's last tile may run on
// into other rows, whose sums are dropped.

#include "kernels/moe/cuda/sm90/wide_expert_gemm.h"

#include "kernels/common/cuda/ptx.cuh"
#include "kernels/common/cuda/warp.cuh"
#include "kernels/gemm/cuda/sm90/wide_tile.cuh"
#include "kernels/moe/cuda/sm90/work_queue.cuh"

namespace tokenmill::experts {
namespace {

using namespace linear;

static_assert(Routes::kTallTile == kTiledRows);

struct WideArgs {
  CUtensorMap x;
  CUtensorMap weight;
  CUtensorMap out;
  ExpertGemm op;
  int slices;
  int outputs;  // of an expert
  int col_tiles;
  int tile_items;  // for each entry of the routes' tiles; an item is a tile for both of a pair
  int most_items;
  bool read_once;  // an expert can expect one tile of tokens
  bool plain_silu;
  Gate gate;
};

struct WideShared : TiledShared {
  WorkQueueShared queue;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

template <class T, class Out, bool kGated, bool kBlockScales>
class WideExpertBlock {
  static constexpr int kConsumers = 256;
  static constexpr int kProducers = 128;
  static constexpr int kProducerRegisters = kBlockScales ? 56 : 72;
  static constexpr int kTileCols = kGated ? kTiledRows : 2 * kTiledRows;

  struct Tile {
    int place;
    int tokens;
    int col;         // of the output
    int weight_row;  // the first of the first half
    bool shares_weights;
    int slices;
  };

 public:
  __device__ WideExpertBlock(const WideArgs& args, WideShared& shared)
      : args_(args),
        op_(args.op),
        shared_(shared),
        ring_{shared_address(shared.barriers), kTiledBuffers},
        output_(shared_address(shared.out[threadIdx.x / 32 % 8])),
        queue_(shared.queue, args.op.routes.claims) {}

  __device__ void run() {
    if (threadIdx.x == 0) {
      prefetch_map(args_.x);
      prefetch_map(args_.weight);
      prefetch_map(args_.out);
      queue_.init();
      ring_.init_all(2 * kConsumers / 32, all_copy() ? 1 + kProducers : 1);
    }
    cluster_arrive();
    cluster_wait();
    wait_for_previous_kernel();
    release_next_kernel();
    if (threadIdx.x >= kConsumers) {
      asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kProducerRegisters));
      const bool leader = threadIdx.x == kConsumers && rank() == 0;
      if (all_copy() || threadIdx.x == kConsumers) {
        for_each_tile(leader, [&](const Tile& tile) { produce(tile); });
      }
      asm volatile("cp.async.wait_all;" ::: "memory");
      if (threadIdx.x == kConsumers) queue_.finish(leader);
      // The block must outlive the other's last signals to it.
      for (int i = 0; i < kTiledBuffers && threadIdx.x == kConsumers; ++i, ring_.advance()) {
        ring_.read().wait(ring_.parity ^ 1);
      }
    } else {
      asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"((504 - kProducerRegisters) / 2));
      for_each_tile(false, [&](const Tile& tile) { consume(tile); });
      output_.drain();
    }
  }

 private:
  __device__ static int rank() { return blockIdx.x % 2; }
  __device__ bool all_copy() const { return kBlockScales || op_.gather; }
  // Block scales leave the room for rows' scales free, and it holds each buffer's for its tokens.
  __device__ float* buffer_scales() const {
    static_assert(sizeof(shared_.weight_scales) == kTiledBuffers * kTiledRows * sizeof(float));
    return &shared_.weight_scales[0][0] + ring_.buffer * kTiledRows;
  }
  __device__ int second_half() const {
    return kGated ? static_cast<int>(op_.out.values.cols) : kTiledRows;
  }
  __device__ ExpertTile entry_of(int item) const {
    return item < args_.most_items ? op_.routes.tiles[item / args_.tile_items] : ExpertTile{};
  }

  // An expert's items go through its tokens before they move to its next weights, so that each
  // weight comes from memory once. The next item's entry is read a turn ahead.
  template <class Body>
  __device__ void for_each_tile(bool leader, const Body& body) {
    int next_item = WorkQueue::first();
    ExpertTile next = entry_of(next_item);
#pragma unroll 1
    while (next.places > 0) {
      const ExpertTile entry = next;
      const int index = next_item - entry.first_tile * args_.tile_items;
      next_item = queue_.next(leader);
      next = entry_of(next_item);
      // Two tiles of columns at a time: pairs of token tiles in each, then any odd one in both.
      const int token_tiles = ceil_div(entry.places, kTiledRows);
      const int turn = index % token_tiles;
      const int pairs = token_tiles / 2;
      const bool shares = turn < 2 * pairs;
      const int first_col_tile = index / token_tiles * 2;
      const int second = shares ? static_cast<int>(turn >= pairs) : rank();
      const int col_tile = first_col_tile + second;
      const int skipped = (shares ? 2 * (turn - second * pairs) + rank() : 2 * pairs) * kTiledRows;
      // With no columns left, a block only keeps step with the other, and a pair with its queue.
      const bool idle = col_tile == args_.col_tiles;
      const int col = (idle ? first_col_tile : col_tile) * kTileCols;
      body(Tile{entry.first_place + skipped, idle ? 0 : min(entry.places - skipped, kTiledRows),
                col, entry.expert * args_.outputs + col, shares,
                idle && shares ? 1 : args_.slices});
    }
  }

  __device__ SharedAddress box_at(int box) const {
    return shared_address(shared_.buffers[ring_.buffer][box]);
  }

  // Tokens past the tile's last repeat it, and their sums are dropped.
  __device__ int row_of(const Tile& tile, int token) const {
    const int place = tile.place + min(token, max(tile.tokens - 1, 0));
    return op_.gather ? op_.routes.sources[place] : place;
  }

  __device__ void produce(const Tile& tile) {
    constexpr int kRowsPerCopy = kProducers / 8;  // eight lanes copy a row's slice
    const int first = threadIdx.x % kProducers / 8;
    const int chunk = threadIdx.x % 8;
    const std::byte* rows[kTiledRows / kRowsPerCopy];
#pragma unroll
    for (int i = 0; i < kTiledRows / kRowsPerCopy; ++i) {
      rows[i] = op_.x.values.template at<std::byte>(row_of(tile, first + i * kRowsPerCopy));
    }
    const float* scale = op_.x.scales + (kBlockScales ? row_of(tile, threadIdx.x % kProducers) : 0);
#pragma unroll 1
    for (int slice = 0; slice < tile.slices; ++slice, ring_.advance()) {
      const Barrier filled = ring_.filled();
      ring_.read().wait(ring_.parity ^ 1);
      if (threadIdx.x == kConsumers) {
        filled.arrive_expecting((op_.gather ? 2 : 3) * kTiledBoxBytes);
        const auto weights = [&](int half) {
          return Box{args_.weight, slice, tile.weight_row + half * second_half()};
        };
        if (tile.shares_weights) {
          weights(rank()).load_to_pair(box_at(1 + rank()), filled);
        } else {
          const auto policy = args_.read_once ? CachePolicy::kEvictFirst : CachePolicy::kNormal;
          weights(0).load(box_at(1), filled, policy);
          weights(1).load(box_at(2), filled, policy);
        }
        if (!op_.gather) Box{args_.x, slice, tile.place}.load(box_at(0), filled);
      }
      if constexpr (kBlockScales) {
        ptx::copy_4(shared_address(buffer_scales() + threadIdx.x % kProducers), scale);
        scale += round_up(op_.x.values.rows, 4);
      }
      const int offset = slice * kSliceBytes + 16 * chunk;
      const bool inside = offset < op_.x.values.cols * sizeof(T);
      const SharedAddress to = box_at(0) + first * kSliceBytes + 16 * (chunk ^ (first % 8));
#pragma unroll
      for (int i = 0; i < kTiledRows / kRowsPerCopy && op_.gather; ++i) {
        ptx::copy_16(to + i * kRowsPerCopy * kSliceBytes, rows[i] + (inside ? offset : 0),
                     inside && first + i * kRowsPerCopy < tile.tokens);
      }
      if (all_copy()) filled.arrive_after_copies();
    }
  }

  __device__ void release(Barrier read) const {
    if (threadIdx.x % 32 < 2) read.arrive_in_block(threadIdx.x % 32);
  }

  __device__ void multiply(float (&sums)[kTiledRows]) {
    const int group_offset = threadIdx.x / 128 * 64 * kSliceBytes;
    Barrier previous{};
#pragma unroll 1
    for (int slice = 0; slice < args_.slices; ++slice, ring_.advance()) {
      ring_.filled().wait(ring_.parity);
      if (op_.gather) ptx::fence_async_proxy();
      multiply_slice<T>(sums, box_at(0) + group_offset, box_at(1), slice > 0);
      wait_for_slices<1>(sums);
      if (slice > 0) release(previous);
      previous = ring_.read();
    }
    wait_for_slices<0>(sums);
    release(previous);
  }

  // Each slice has scales of its own, so its sums need more registers: half the tile's at a time.
  // One warpgroup multiplies while the other scales.
  __device__ void multiply_blocks(float (&totals)[kTiledRows], const Tile& tile) {
    const int group_offset = threadIdx.x / 128 * 64 * kSliceBytes;
    const int token = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
    const int scale_stride = round_up(args_.slices, 4);
    const float* scales = op_.weight.scales + tile.weight_row / kScaleBlock * scale_stride;
    const int second_scales = second_half() / kScaleBlock * scale_stride;
#pragma unroll
    for (float& total : totals) total = 0;
#pragma unroll 1
    for (int slice = 0; slice < args_.slices; ++slice, ring_.advance()) {
      const float weight_scales[2] = {__ldg(scales + slice), __ldg(scales + second_scales + slice)};
      ring_.filled().wait(ring_.parity);
      if (op_.gather) ptx::fence_async_proxy();
      const float token_scales[2] = {buffer_scales()[token], buffer_scales()[token + 8]};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float sums[kTiledRows / 2];
        multiply_slice<T>(sums, box_at(0) + group_offset, box_at(1 + half), false);
        wait_for_slices<0>(sums);
        if (half == 1) release(ring_.read());
#pragma unroll
        for (int i = 0; i < kTiledRows / 2; ++i) {
          float& total = totals[half * kTiledRows / 2 + i];
          total += sums[i] * (weight_scales[half] * token_scales[i / 2 % 2]);
          asm volatile("" : "+f"(total));  // before the next products start
        }
      }
    }
  }

  // A tile's outputs are one group of each row. They replace gate's sums, scaled to FP8's range.
  __device__ void quantise_groups(float (&sums)[kTiledRows], const Tile& tile) const {
    constexpr int kUp = kTiledRows / 2;
    if (args_.plain_silu) {
#pragma unroll
      for (int i = 0; i < kUp; ++i) sums[i] = swiglu(sums[i], sums[kUp + i]);
    } else {
#pragma unroll
      for (int i = 0; i < kUp; ++i) sums[i] = args_.gate(sums[i], sums[kUp + i]);
    }
    float largest[2] = {};
#pragma unroll
    for (int i = 0; i < kTiledRows / 2; ++i) {
      largest[i / 2 % 2] = fmaxf(largest[i / 2 % 2], fabsf(sums[i]));
    }
    float factors[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float scale = quad_max(largest[h]) / kFp8Max;
      const int token = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * h;
      if (token < tile.tokens && threadIdx.x % 4 == 0) {
        op_.out.scales[tile.col / kScaleBlock * round_up(op_.out.values.rows, 4) + tile.place +
                       token] = scale;
      }
      factors[h] = inverse_scale(scale);
    }
#pragma unroll
    for (int i = 0; i < kTiledRows / 2; ++i) sums[i] *= factors[i / 2 % 2];
  }

  // For a warpgroup with no tokens, which leaves the tensor cores to the other.
  __device__ void pass_over_slices(int slices) {
#pragma unroll 1
    for (int slice = 0; slice < slices; ++slice, ring_.advance()) {
      ring_.filled().wait(ring_.parity);
      __syncwarp();
      release(ring_.read());
    }
  }

  __device__ void consume(const Tile& tile) {
    // Through a shuffle, so that the compiler knows that the warp takes one side.
    const bool idle = static_cast<int>(threadIdx.x) / 128 * 64 >= tile.tokens;
    if (__shfl_sync(kAllLanes, idle, 0)) return pass_over_slices(tile.slices);
    float sums[kTiledRows];
    if constexpr (kBlockScales) {
      constexpr bool kQuantises = std::is_same_v<Out, Fp8>;
      multiply_blocks(sums, tile);
      if constexpr (kQuantises) quantise_groups(sums, tile);
      const auto plain = [&](int pair) { return float2{sums[2 * pair], sums[2 * pair + 1]}; };
      finish<(kGated && !kQuantises)>(tile, plain, 1);
    } else {
      multiply_and_store(sums, tile);
    }
  }

  __device__ void multiply_and_store(float (&sums)[kTiledRows], const Tile& tile) {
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
    finish<kGated>(tile, scaled, out_factor);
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
  template <bool kGates, class Pairs>
  __device__ void finish(const Tile& tile, const Pairs& scaled, float out_factor) {
    if constexpr (kGates) {
      if (!args_.plain_silu) {
        return store(tile, [&](int pair) {
          const float2 gate = scaled(pair);
          const float2 up = scaled(pair + kTiledRows / 4);
          return narrow_pair<Out>(
              {args_.gate(gate.x, up.x) * out_factor, args_.gate(gate.y, up.y) * out_factor});
        });
      }
    }
    store(tile, [&](int pair) { return output_codes<Out, kGates>(scaled, pair); });
  }

  template <class Codes>
  __device__ void store(const Tile& tile, const Codes& outputs) {
    const int first_token = threadIdx.x / 32 * 16;
    const int lane = threadIdx.x % 32;
    if (first_token >= tile.tokens) return;
    const int token = first_token + lane % kWarpBoxRows;
    std::byte* row = token < tile.tokens
                         ? op_.out.values.template at<std::byte>(tile.place + token, tile.col)
                         : nullptr;
    constexpr int kBoxCols = kSliceBytes / sizeof(Out);
#pragma unroll
    for (int box = 0; box < kTileCols / kBoxCols; ++box) {
      output_.buffer<Out>([&](int pair) { return outputs(box * kBoxCols / 4 + pair); });
      // The places after the tile's last are another's.
      if (first_token + kWarpBoxRows <= tile.tokens) {
        output_.send({args_.out, tile.col / kBoxCols + box, tile.place + first_token}, false);
      } else {
        const int cols = static_cast<int>(op_.out.values.cols) - tile.col - box * kBoxCols;
        output_.scatter(row, box * kSliceBytes, cols * static_cast<int>(sizeof(Out)));
      }
    }
  }

  const WideArgs& args_;
  const ExpertGemm& op_;
  TiledShared& shared_;
  RingCursor ring_;
  WarpOutput output_;
  WorkQueue queue_;
};

#endif

template <class T, class Out, bool kGated, bool kBlockScales = false>
__global__ void __launch_bounds__(384, 1)
    wide_expert_kernel(const __grid_constant__ WideArgs args) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) std::byte wide_shared[];
  WideExpertBlock<T, Out, kGated, kBlockScales>(args, *reinterpret_cast<WideShared*>(wide_shared))
      .run();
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
