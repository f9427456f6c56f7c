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
  std::uint32_t x_stride;  // in bytes
  int outputs;             // of an expert
  int col_tiles;
  int tile_items;  // for each entry of the routes' tiles; an item is a tile for both of a pair
  int most_items;
  bool read_once;  // an expert can expect one tile of tokens
  bool plain_silu;
  Gate gate;
};

struct alignas(16) WideTile {
  int place;
  int tokens;
  int col;         // of the output
  int weight_row;  // the first of the first half
  int slices;      // none ends the block's work
  bool shares_weights;
};

struct WideShared : TiledShared {
  WorkQueueShared queue;
  WideTile tiles[kTiledBuffers];         // that each buffer belongs to
  float block_scales[kTiledBuffers][2];  // of each half of a buffer's weights
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

template <class T, class Out, bool kGated, bool kBlockScales>
class WideExpertBlock {
  static constexpr int kConsumers = 256;
  static constexpr int kProducers = 128;
  static constexpr int kProducerRegisters = kBlockScales ? 40 : 72;
  static constexpr int kHalfSums = kTiledRows / 2;
  static constexpr int kTileCols = kGated ? kTiledRows : 2 * kTiledRows;

  using Tile = WideTile;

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
    __syncwarp();
    wait_for_previous_kernel();
    release_next_kernel();
    if (alike(threadIdx.x / 128) == kConsumers / 128) {
      asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kProducerRegisters));
      const bool leader = threadIdx.x == kConsumers && rank() == 0;
      if (all_copy() || threadIdx.x == kConsumers) {
        for_each_tile(leader, [&](const Tile& tile) { produce(tile); });
        end_work();
      }
      asm volatile("cp.async.wait_all;" ::: "memory");
      if (threadIdx.x == kConsumers) queue_.finish(leader);
      // The block must outlive the other's last signals to it.
      for (int i = 0; i < kTiledBuffers && threadIdx.x == kConsumers; ++i, ring_.advance()) {
        ring_.read().wait(ring_.parity ^ 1);
      }
    } else {
      asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"((504 - kProducerRegisters) / 2));
      consume();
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
                col, entry.expert * args_.outputs + col, idle && shares ? 1 : args_.slices,
                shares});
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
    std::uint32_t rows[kTiledRows / kRowsPerCopy];
#pragma unroll
    for (int i = 0; i < kTiledRows / kRowsPerCopy; ++i) {
      rows[i] = op_.gather ? row_of(tile, first + i * kRowsPerCopy) : 0;
    }
    const float* scale = op_.x.scales + (kBlockScales ? row_of(tile, threadIdx.x % kProducers) : 0);
    // The last two threads bring the weights' block scales.
    const int half = static_cast<int>(threadIdx.x) - (kConsumers + kProducers - 2);
    const int first_block_scale =
        (tile.weight_row + half * second_half()) / kScaleBlock * round_up(args_.slices, 4);
#pragma unroll 1
    for (int slice = 0; slice < tile.slices; ++slice, ring_.advance()) {
      const Barrier filled = ring_.filled();
      ring_.read().wait(ring_.parity ^ 1);
      if (threadIdx.x == kConsumers) {
        shared_.tiles[ring_.buffer] = tile;
        filled.arrive_expecting((op_.gather ? 2 : 3) * kTiledBoxBytes);
        const auto weights = [&](int which) {
          return Box{args_.weight, slice, tile.weight_row + which * second_half()};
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
        if (half >= 0) {
          ptx::copy_4(shared_address(&shared_.block_scales[ring_.buffer][half]),
                      op_.weight.scales + first_block_scale + slice);
        }
      }
      const int offset = slice * kSliceBytes + 16 * chunk;
      const bool inside = offset < op_.x.values.cols * sizeof(T);
      const auto* from = static_cast<const std::byte*>(op_.x.values.data) + (inside ? offset : 0);
      const SharedAddress to = box_at(0) + first * kSliceBytes + 16 * (chunk ^ (first % 8));
#pragma unroll
      for (int i = 0; i < kTiledRows / kRowsPerCopy && op_.gather; ++i) {
        asm volatile("" : "+r"(rows[i]));  // or whole addresses would be kept
        ptx::copy_16(to + i * kRowsPerCopy * kSliceBytes,
                     from + std::uint64_t{rows[i]} * args_.x_stride,
                     inside && first + i * kRowsPerCopy < tile.tokens);
      }
      if (all_copy()) filled.arrive_after_copies();
    }
  }

  // The last buffer is empty, and is never released.
  __device__ void end_work() const {
    ring_.read().wait(ring_.parity ^ 1);
    if (threadIdx.x == kConsumers) {
      shared_.tiles[ring_.buffer] = {};
      ring_.filled().arrive();
    }
    if (all_copy()) ring_.filled().arrive();
  }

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

  // Tells the compiler that all lanes have this value, so that it can use uniform registers.
  __device__ static int alike(int value) { return __shfl_sync(kAllLanes, value, 0); }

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
  __device__ __forceinline__ void multiply_blocks(float (&totals)[2][kHalfSums], Tile& tile) {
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

  __device__ void finish_first_half(float (&sums)[kHalfSums], const Tile& tile) {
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

  __device__ __forceinline__ void finish_second_half(float (&sums)[kHalfSums], const Tile& tile) {
    if constexpr (std::is_same_v<Out, Fp8>) quantise_groups(sums, tile);
    store_half(sums, tile, kGated ? 0 : kTiledRows);
  }

  __device__ __forceinline__ void store_half(float (&sums)[kHalfSums], Tile tile, int first_col) {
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
                                                  const Tile& tile) const {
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

  __device__ const Tile& own_tile() const { return shared_.tiles[ring_.buffer]; }

  __device__ void consume() {
    if constexpr (kBlockScales) {
      float totals[2][kHalfSums] = {};
      Tile tile{};
      for_each_own_tile([&] { multiply_blocks(totals, tile); });
      finish_second_half(totals[1], tile);
    } else {
      for_each_own_tile([&] { multiply_and_store(own_tile()); });
    }
  }

  __device__ void multiply_and_store(const Tile tile) {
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
  __device__ void finish(const Tile& tile, const Pairs& scaled, float out_factor) {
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
  __device__ __forceinline__ void store(const Tile& tile, const Codes& outputs) {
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

  const WideArgs& args_;
  const ExpertGemm& op_;
  WideShared& shared_;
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
