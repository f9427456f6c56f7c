// Hopper's GEMM for few rows, whose time is that of reading the weight once. The weight takes
// wgmma's 64-row side and the rows of x ("tokens") its narrow side. One warp feeds a ring of
// buffers with the copy engine, and fills it with weights while the kernels ahead still run, which
// hides norms and attention. Where tiles are too few for the SMs, a cluster splits the inputs and
// adds its sums in the order of its ranks.

#include <algorithm>

#include "kernels/common/cuda/sm90/hopper.cuh"
#include "kernels/gemm/cuda/gemm_kernels.h"
#include "kernels/gemm/cuda/sm90/few_row_rope.cuh"
#include "kernels/pointwise/cuda/gate.cuh"

namespace tokenmill::linear {
namespace {

constexpr int kMostSkinnyBuffers = 32;
constexpr int kMostRotatedRows = 16;  // so that a thread finishes one row at most
constexpr std::int64_t kWholeSmWeightBytes = 16 << 20;
constexpr std::int64_t kMostPrefetchedBytes = 6 << 20;  // 2 microseconds of an H100's reads

// A tile is two halves of the weight's rows: under kGlu, gate rows and their up rows, and under
// RoPE, rows of a head's first half and their partners.
struct SkinnyShape {
  int tokens;
  int groups;

  TM_PORTABLE constexpr int weight_rows() const { return 64 * groups; }
  TM_PORTABLE constexpr int weight_bytes() const { return weight_rows() * kSliceBytes; }
  TM_PORTABLE constexpr int slice_bytes() const { return weight_bytes() + tokens * kSliceBytes; }
  TM_PORTABLE constexpr int sums_stride() const { return weight_rows() + 4; }
  // After the buffers: the barriers, a scale per token, and a tile of sums. Block scales add a
  // scale per token for each buffer.
  TM_PORTABLE constexpr int fixed_bytes() const {
    return 16 * kMostSkinnyBuffers + 4 * tokens * (1 + sums_stride());
  }
  TM_PORTABLE int tile_cols(const Gemm& op) const {
    return op.epilogue == Epilogue::kGlu ? weight_rows() / 2 : weight_rows();
  }
  TM_PORTABLE int token_tiles(const Gemm& op) const {
    return ceil_div(static_cast<int>(op.x.values.rows), tokens);
  }
  TM_PORTABLE int tiles(const Gemm& op) const {
    return ceil_div(static_cast<int>(op.out.values.cols), tile_cols(op)) * token_tiles(op);
  }
};

TM_PORTABLE int input_slices(const Gemm& op) {
  return ceil_div(static_cast<int>(op.x.values.cols) * size_of(op.x.values.dtype), kSliceBytes);
}

// Evenly spaced pieces of the next GEMM's weight. Each block asks L2 for one when its own last load
// has arrived, which keeps memory busy until a block of that GEMM has taken its place.
struct WeightPieces {
  const std::byte* data = nullptr;
  std::int64_t spacing = 0;  // in bytes
  int bytes = 0;
};

struct SkinnyArgs {
  CUtensorMap weight;
  CUtensorMap x;
  Gemm op;
  SkinnyPlan plan;
  WeightPieces next;
  RopeAndCache rope;  // its `qkv` is absent if there is none
  Gate gate = Gate::of(op.activation);
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

template <class T, int kTokens, int kGroups, bool kRotates>
class SkinnyBlock {
  static constexpr SkinnyShape kShape{kTokens, kGroups};
  static constexpr int kHalfRows = kShape.weight_rows() / 2;
  static constexpr int kWeightBytes = kShape.weight_bytes();
  static constexpr int kSliceStride = kShape.slice_bytes();
  static constexpr int kSumsStride = kShape.sums_stride();
  static constexpr int kConsumers = 128 * kGroups;
  static constexpr bool kFp8 = std::is_same_v<T, Fp8>;
  using Sums = float[kTokens / 2];

  struct Tile {
    int token;
    int col;  // of the output, and the first row of the weight's first half
  };

 public:
  __device__ SkinnyBlock(const SkinnyArgs& args, std::byte* shared)
      : args_(args), op_(args.op), plan_(args.plan), buffers_(shared_address(shared)) {
    const SkinnyShape shape{kTokens, kGroups};
    const int ring_bytes = plan_.buffers * plan_.slices * kSliceStride;
    ring_ = {buffers_ + ring_bytes, plan_.buffers};
    token_scales_ = reinterpret_cast<float*>(shared + ring_bytes + 16 * kMostSkinnyBuffers);
    split_shift_ = __ffs(plan_.splits) - 1;
    rank_ = static_cast<int>(blockIdx.x) & (plan_.splits - 1);
    const int steps = ceil_div(input_slices(op_), plan_.slices);
    first_step_ = steps * rank_ >> split_shift_;
    steps_ = (steps * (rank_ + 1) >> split_shift_) - first_step_;
    tile_cols_ = shape.tile_cols(op_);
    token_tiles_ = shape.token_tiles(op_);
    tiles_ = shape.tiles(op_);
  }

  __device__ void run() {
    if (threadIdx.x == kConsumers) {
      prefetch_map(args_.weight);
      prefetch_map(args_.x);
      ring_.init_all(kConsumers / 32);
      waiting() = 1;
    }
    __syncthreads();
    if (!plan_.shares) release_next_kernel();
    // A block's shared memory may be written by others only once it has started.
    if (plan_.splits > 1) cluster_arrive();
    if (threadIdx.x < kConsumers) {
      if (kRotates) rope_.find_line(args_.rope, (rope_slot() << split_shift_) + rank_);
      wait_for_previous_kernel();
      if (plan_.shares) release_next_kernel();
      if (threadIdx.x == 0) waiting() = 0;
      for (int index = first_tile(); index < tiles_; index += plan_.clusters)
        consume(tile_at(index));
      return;
    }
    if (threadIdx.x == kConsumers) produce();
    __syncwarp();
    if (plan_.splits > 1) {
      cluster_wait();
      cluster_arrive();
      cluster_wait();
    }
  }

 private:
  // A place in this block's sequence of loads.
  struct Position {
    int number;  // of the tile
    int step;
    Tile tile;
  };

  __device__ bool gated() const { return !kRotates && op_.epilogue == Epilogue::kGlu; }
  __device__ bool block_scaled() const { return kFp8 && op_.x.scaling == Scaling::kGroup; }
  // This thread's place in the tile of sums, under RoPE.
  __device__ static int rope_slot() { return threadIdx.x / (kHalfRows / 4); }
  __device__ static int rope_col() { return threadIdx.x * 4 % kHalfRows; }
  __device__ int second_half() const {
    if (kRotates) return args_.rope.shape.head_dim / 2;
    return gated() ? static_cast<int>(op_.out.values.cols) : kHalfRows;
  }
  __device__ int first_tile() const { return static_cast<int>(blockIdx.x) >> split_shift_; }
  __device__ Tile tile_at(int index) const {
    if (kRotates) return {0, index * tile_cols_ - index * kHalfRows % second_half()};
    return {index % token_tiles_ * kTokens, index / token_tiles_ * tile_cols_};
  }
  // Whether the kernel ahead still runs. Until it ends, the scales' place is free.
  __device__ volatile int& waiting() const { return *reinterpret_cast<int*>(token_scales_); }
  __device__ float* sums_tile() const { return token_scales_ + kTokens; }
  __device__ float* group_scales(int buffer) const {
    return sums_tile() + kTokens * (kSumsStride + buffer);
  }
  __device__ SharedAddress slice_at(const RingCursor& ring, int slice) const {
    return buffers_ + (ring.buffer * plan_.slices + slice) * kSliceStride;
  }
  __device__ void advance(Position& at) const {
    if (++at.step < steps_) return;
    at.number += plan_.clusters;
    at.step = 0;
    at.tile = tile_at(at.number);
  }
  __device__ Box weight_box(const Position& at, int slice, int half) const {
    return {args_.weight, (first_step_ + at.step) * plan_.slices + slice,
            at.tile.col + half * second_half()};
  }
  __device__ int group_scale_bytes(const Tile& tile) const {
    if (!block_scaled()) return 0;
    return 4 * min(kTokens, round_up(static_cast<int>(op_.x.values.rows), 4) - tile.token);
  }

  __device__ void load_weights(const Position& at, const RingCursor& ring) const {
    const CachePolicy policy = token_tiles_ == 1 ? CachePolicy::kEvictFirst : CachePolicy::kNormal;
    ring.filled().arrive_expecting(plan_.slices * kSliceStride + group_scale_bytes(at.tile));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll 1
      for (int slice = 0; slice < plan_.slices; ++slice) {
        weight_box(at, slice, half)
            .load(slice_at(ring, slice) + half * kWeightBytes / 2, ring.filled(), policy);
      }
    }
  }

  __device__ void load_tokens(const Position& at, const RingCursor& ring) const {
    const int first = (first_step_ + at.step) * plan_.slices;
#pragma unroll 1
    for (int slice = 0; slice < plan_.slices; ++slice) {
      Box{args_.x, first + slice, at.tile.token}.load(slice_at(ring, slice) + kWeightBytes,
                                                      ring.filled());
    }
    if (block_scaled()) {
      ptx::copy_bulk(shared_address(group_scales(ring.buffer)),
                     op_.x.scales + scale_index(op_.x, at.tile.token, first * kScaleBlock),
                     group_scale_bytes(at.tile), ring.filled());
    }
  }

  __device__ void produce() const {
    const Position start{first_tile(), 0, tile_at(first_tile())};
    Position at = start;
    for (RingCursor ring = ring_; ring.parity == 0 && at.number < tiles_; ring.advance()) {
      load_weights(at, ring);
      advance(at);
      pause_while(waiting(), plan_.pause);
    }
    wait_for_previous_kernel();
    at = start;
    RingCursor ring = ring_;
    for (; ring.parity == 0 && at.number < tiles_; ring.advance(), advance(at))
      load_tokens(at, ring);
    for (; at.number < tiles_; ring.advance(), advance(at)) {
      ring.read().wait(ring.parity ^ 1);
      load_weights(at, ring);
      load_tokens(at, ring);
    }
    if (const WeightPieces& next = args_.next; next.bytes > 0) {
      ring.retreat();
      ring.filled().wait(ring.parity);
      ptx::prefetch_bulk(next.data + blockIdx.x * next.spacing, next.bytes);
    }
  }

  // This thread's first row of a tile's weights; its other is 8 further on.
  __device__ static int thread_row() { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4; }
  __device__ static int token_of(int sum) { return sum / 4 * 8 + threadIdx.x % 4 * 2 + sum % 2; }

  __device__ void multiply(Sums& totals, const int (&weight_rows)[2]) {
    const float* block_scales[2] = {};
    if (block_scaled()) {
      block_scales[0] = op_.weight.scales + scale_index(op_.weight, weight_rows[0], 0);
      block_scales[1] = op_.weight.scales + scale_index(op_.weight, weight_rows[1], 0);
    }
    const int group_offset = static_cast<int>(threadIdx.x) / 128 * 64 * kSliceBytes;
    // FP8 tensor cores drop the low bits of a long sum, so as a rule each buffer starts one afresh.
    Sums fresh;
    Sums& sums = kFp8 ? fresh : totals;
    const int end_step = first_step_ + steps_;
    for (int step = first_step_; step < end_step; ++step, ring_.advance()) {
      float scales[2] = {};
      if (block_scaled()) {
        scales[0] = block_scales[0][step];
        scales[1] = block_scales[1][step];
      }
      const bool continues = !kFp8 || (plan_.one_sum && step > first_step_);
      ring_.filled().wait(ring_.parity);
      int slice = 0;
#pragma unroll 1
      do {
        const SharedAddress tile = slice_at(ring_, slice);
        multiply_slice<T>(sums, tile + group_offset, tile + kWeightBytes, continues || slice > 0);
      } while (++slice < plan_.slices);
      wait_for_slices<0>(sums);
      if (block_scaled()) {
        const float* token_scales = group_scales(ring_.buffer);
#pragma unroll
        for (int i = 0; i < kTokens / 2; ++i) {
          totals[i] += sums[i] * (scales[i / 2 % 2] * token_scales[token_of(i)]);
        }
        __syncwarp();
      } else if (kFp8 && (!plan_.one_sum || step + 1 == end_step)) {
#pragma unroll
        for (int i = 0; i < kTokens / 2; ++i) totals[i] += sums[i];
      }
      if (threadIdx.x % 32 == 0) ring_.read().arrive();
    }
  }

  __device__ void consume(const Tile tile) {
    const int live_tokens = min(kTokens, static_cast<int>(op_.x.values.rows) - tile.token);
    // Whatever the end needs from memory is asked for first.
    int weight_rows[2];
    float weight_scales[2];
    float bias[2] = {};
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int row = thread_row() + 8 * h;
      weight_rows[h] = min(tile.col + row / kHalfRows * second_half() + row % kHalfRows,
                           static_cast<int>(op_.weight.values.rows) - 1);
      weight_scales[h] = kFp8 ? row_scale(op_.weight, weight_rows[h]) : 1;
      if (op_.bias.present() && rank_ == 0) bias[h] = load_value(op_.bias, 0, weight_rows[h]);
    }
    const float token_scale =
        kFp8 && threadIdx.x < live_tokens ? row_scale(op_.x, tile.token + threadIdx.x) : 1;
    const float out_scale = row_scale(op_.out, 0);
    if (kRotates) rope_.load_angles(args_.rope, tile.col + rope_col());

    Sums totals = {};
    multiply(totals, weight_rows);

    if (kFp8 && threadIdx.x < kTokens) token_scales_[threadIdx.x] = token_scale;
    ptx::meet(1, kConsumers);  // also: the last tile's sums have been read
    if (plan_.splits > 1) cluster_wait();
    // Token t is finished by rank t % splits, whose tile of sums is [rank, t / splits, weight row].
    const SharedAddress first_sum = shared_address(
        sums_tile() + rank_ * (kTokens >> split_shift_) * kSumsStride + thread_row());
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i) {
      const int token = token_of(i);
      const int h = i / 2 % 2;
      if (token >= live_tokens) continue;
      const float scale = kFp8 ? weight_scales[h] * token_scales_[token] : 1;
      const SharedAddress to = in_block(first_sum, token & (plan_.splits - 1)) +
                               4 * ((token >> split_shift_) * kSumsStride + 8 * h);
      asm volatile("st.shared::cluster.f32 [%0], %1;" ::"r"(to), "f"(totals[i] * scale + bias[h]));
    }
    if (plan_.splits > 1) {
      cluster_arrive();
      cluster_wait();
    } else {
      ptx::meet(1, kConsumers);
    }
    if (kRotates) return finish_heads();
    finish(tile, live_tokens, inverse_scale(out_scale));
  }

  __device__ void finish_heads() const {
    if (rope_slot() >= kTokens >> split_shift_) return;
    float low[4] = {};
    float high[4] = {};
    add_splits(rope_slot(), rope_col(), low);
    add_splits(rope_slot(), rope_col() + kHalfRows, high);
    rope_.finish(args_.rope, low, high);
  }

  __device__ void add_splits(int slot, int row, float (&values)[4]) const {
#pragma unroll 2
    for (int rank = 0; rank < plan_.splits; ++rank) {
      const float4 part = *reinterpret_cast<const float4*>(
          sums_tile() + (rank * (kTokens >> split_shift_) + slot) * kSumsStride + row);
      values[0] += part.x;
      values[1] += part.y;
      values[2] += part.z;
      values[3] += part.w;
    }
  }

  __device__ void finish(const Tile& tile, int live_tokens, float out_inverse) const {
    const int quad_shift = __ffs(tile_cols_ / 4) - 1;
    const int col = (static_cast<int>(threadIdx.x) * 4) & (tile_cols_ - 1);
#pragma unroll 1
    for (int slot = static_cast<int>(threadIdx.x) >> quad_shift;;
         slot += kConsumers >> quad_shift) {
      const int token = (slot << split_shift_) + rank_;
      if (token >= live_tokens) return;
      float values[4] = {};
      add_splits(slot, col, values);
      if (gated()) {
        float up[4] = {};
        add_splits(slot, col + kHalfRows, up);
#pragma unroll
        for (int i = 0; i < 4; ++i) values[i] = args_.gate(values[i], up[i]) * out_inverse;
      }
      if (op_.epilogue == Epilogue::kAdd) {
        float earlier[4];
        load_values(op_.out.values, tile.token + token, tile.col + col, earlier);
#pragma unroll
        for (int i = 0; i < 4; ++i) values[i] += earlier[i];
      }
      store_values(values, op_.out.values, tile.token + token, tile.col + col);
    }
  }

  const SkinnyArgs& args_;
  const Gemm& op_;
  const SkinnyPlan& plan_;
  SharedAddress buffers_;
  RingCursor ring_;
  float* token_scales_;
  int split_shift_;
  int rank_;
  int first_step_;
  int steps_;  // buffers per tile, in this block
  int tile_cols_;
  int token_tiles_;
  int tiles_;
  RopeColumns rope_;
};

#endif

template <class T, int kTokens, int kGroups, bool kRotates = false>
__global__ void __launch_bounds__(128 * kGroups + 32, kGroups == 1 ? 2 : 1)
    skinny_gemm_kernel(const __grid_constant__ SkinnyArgs args) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) std::byte skinny_shared[];
  SkinnyBlock<T, kTokens, kGroups, kRotates>(args, skinny_shared).run();
#endif
}

template <class T>
auto skinny_kernel_for(const SkinnyPlan& plan, bool rotates) {
  if (rotates && plan.tokens == 8) return skinny_gemm_kernel<T, 8, 1, true>;
  if (rotates) return skinny_gemm_kernel<T, kMostRotatedRows, 1, true>;
  if (plan.tokens == 8) return skinny_gemm_kernel<T, 8, 1>;
  if (plan.tokens == 16) return skinny_gemm_kernel<T, 16, 1>;
  if (plan.tokens == 32) return skinny_gemm_kernel<T, 32, 1>;
  if (plan.tokens == 64 && plan.groups == 1) return skinny_gemm_kernel<T, 64, 1>;
  if (plan.tokens == 64) return skinny_gemm_kernel<T, 64, 2>;
  return skinny_gemm_kernel<T, 128, 2>;
}

int skinny_buffer_bytes(const SkinnyPlan& plan) {
  return plan.slices * SkinnyShape{plan.tokens, plan.groups}.slice_bytes();
}

WeightPieces pieces_of(const Matrix& weight, const SkinnyPlan& plan) {
  const int blocks = plan.clusters * plan.splits;
  const auto per_block = [&](std::int64_t bytes) { return bytes / blocks / 256 * 256; };
  if (!plan.prefetches) return {};
  return {static_cast<const std::byte*>(weight.data), per_block(weight.bytes()),
          static_cast<int>(per_block(std::min(weight.bytes() / 8, kMostPrefetchedBytes)))};
}

void launch_skinny(const Gemm& op, const RopeAndCache& rope, const SkinnyPlan& plan,
                   CudaStream& stream) {
  const SkinnyShape shape{plan.tokens, plan.groups};
  const SkinnyArgs args{slice_map(op.weight.values, shape.weight_rows() / 2),
                        slice_map(op.x.values, plan.tokens),
                        op,
                        plan,
                        pieces_of(op.next_weight, plan),
                        rope};
  const int scale_bytes = op.x.scaling == Scaling::kGroup ? 4 * plan.tokens : 0;
  with_operand_type(op.x.values.dtype, Gemm::kName, [&]<class T>(T) {
    launch(
        skinny_kernel_for<T>(plan, rope.qkv.present()),
        {.blocks = dim3(plan.clusters * plan.splits),
         .threads = 128 * plan.groups + 32,
         .shared = plan.buffers * (skinny_buffer_bytes(plan) + scale_bytes) + shape.fixed_bytes(),
         .cluster = plan.splits,
         .pdl = true},
        stream, args);
  });
}

}  // namespace

SkinnyPlan plan_skinny_gemm(const Gemm& op, const CudaStream& stream, bool shares) {
  const DeviceProfile& gpu = stream.gpu();
  const bool deterministic = stream.deterministic();
  SkinnyPlan plan{.tokens = 8, .splits = 1, .shares = shares};
  while (plan.tokens < std::min<std::int64_t>(op.x.values.rows, 128)) plan.tokens *= 2;
  // Where splits are barred or too few, only narrower tiles can spread a small weight over the SMs.
  while ((deterministic || op.x.values.rows > 64) && plan.tokens > 32 &&
         2 * SkinnyShape{plan.tokens, plan.tokens > 64 ? 2 : 1}.tiles(op) <= gpu.sms) {
    plan.tokens /= 2;
  }
  const bool many_tiles = SkinnyShape{plan.tokens, 1}.tiles(op) > gpu.sms;
  plan.groups = plan.tokens > 64 || (plan.tokens == 64 && many_tiles) ? 2 : 1;
  // Blocks that could share an SM get placed unevenly, which costs a large weight more than its
  // earlier start gains.
  // But tiles that are just too many to split in two would leave a third of the SMs or more unused,
  // so those are split in four, and three blocks share an SM.
  const int narrow_tiles = SkinnyShape{plan.tokens, 1}.tiles(op);
  const bool crowded = !deterministic && plan.tokens <= 16 && 2 * narrow_tiles > gpu.sms &&
                       3 * narrow_tiles <= 2 * gpu.sms;
  const bool whole_sm =
      plan.tokens >= 64 || (op.weight.values.bytes() >= kWholeSmWeightBytes && !crowded);
  const bool block_scaled = op.x.scaling == Scaling::kGroup;
  plan.one_sum = deterministic && !block_scaled;
  plan.slices = block_scaled ? 1 : (whole_sm && plan.groups == 1 ? 4 : 2);
  const SkinnyShape shape{plan.tokens, plan.groups};

  const int tiles = shape.tiles(op);
  const int steps = ceil_div(input_slices(op), plan.slices);
  // Clusters of four whole SMs would leave some SMs of each GPC unused, and need a second round.
  const int most_splits = deterministic ? 1 : (whole_sm ? 2 : 8);
  const int most_blocks = whole_sm ? gpu.sms : gpu.sms * 3 / (crowded ? 1 : 2);
  while (plan.splits < most_splits && 2 * plan.splits * tiles <= most_blocks &&
         4 * plan.splits <= steps) {
    plan.splits *= 2;
  }
  // The fewest blocks that need no extra round, so that all of them end together.
  plan.clusters = ceil_div(tiles, ceil_div(tiles, gpu.sms));

  plan.prefetches = whole_sm;  // smaller blocks start beside those of the GEMM ahead

  // A small weight with split inputs is as a rule attention's output. Its blocks leave room for one
  // of attention's, or those that had to wait for an SM would end last.
  const bool beside_attention = plan.tokens <= 16 && plan.splits > 1 && steps <= 16;
  int budget = (crowded ? 74 : 110) * 1024;
  if (whole_sm) budget = beside_attention ? 120 * 1024 : gpu.shared_bytes;
  if (whole_sm && beside_attention && !block_scaled) plan.pause = 2400;  // for buffers of 32 KiB
  plan.buffers = std::min(kMostSkinnyBuffers,
                          (budget - shape.fixed_bytes()) /
                              (skinny_buffer_bytes(plan) + (block_scaled ? 4 * plan.tokens : 0)));
  return plan;
}

void run_skinny_gemm(const Gemm& op, const SkinnyPlan& plan, CudaStream& stream) {
  launch_skinny(op, {}, plan, stream);
}

bool suits_skinny_gemm(const GemmAndRope& op) {
  const RopeAndCache& rope = op.rope;
  return op.gemm.x.values.rows <= kMostRotatedRows && rope.qkv.dtype != DType::kF32 &&
         rope.shape.head_dim % 64 == 0 && rope.angles.cols == rope.shape.head_dim &&
         !rope.query_norm.present() && !rope.key_norm.present();
}

void run_skinny_gemm(const GemmAndRope& op, CudaStream& stream) {
  launch_skinny(op.gemm, op.rope, plan_skinny_gemm(op.gemm, stream), stream);
}

}  // namespace tokenmill::linear
