// Hopper's GEMM for many rows. A resident block per SM takes tiles of 128 rows of x by 256 of the
// weight: one warp feeds a ring of stages, and two warpgroups multiply 64 rows each. The two blocks
// of a cluster take the same weights, and each loads half of them for both. Scales, SwiGLU, RoPE
// and quantisation are applied in registers.

#include <algorithm>

#include "kernels/cuda/linear/gemm_routes.h"
#include "kernels/cuda/linear/wide_tile.cuh"

namespace tokenmill::linear {
namespace {

enum class TiledMode : std::uint8_t { kPlain, kGated, kRope };  // under kRope a half is a head

// A job is two tiles, one for each block of a cluster. Most are two row tiles under one column
// tile; an odd row tile at the end is taken two column tiles at a time, with nothing shared.
struct TiledArgs {
  CUtensorMap x;
  CUtensorMap weight;
  CUtensorMap out;
  Gemm op;
  RopeAndCache rope;
  int slices;
  int col_tiles;
  int row_pairs;
  int jobs;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

template <class T, class Out, TiledMode kMode>
class TiledBlock {
  static constexpr bool kGated = kMode == TiledMode::kGated;
  static constexpr int kBandPairs = 8;
  using Sums = float[kTiledRows];

  struct Tile {
    int row;
    int col;  // of the output, and the first row of the weight's first half
    bool shares_weights;
  };

 public:
  __device__ TiledBlock(const TiledArgs& args, TiledShared& shared)
      : args_(args),
        op_(args.op),
        shared_(shared),
        ring_{shared_address(shared.barriers), kTiledStages},
        output_(shared_address(shared.out[threadIdx.x / 32])) {}

  __device__ void run() {
    if (threadIdx.x == 0) {
      prefetch_map(args_.x);
      prefetch_map(args_.weight);
      prefetch_map(args_.out);
      ring_.init_all(16);  // the warps that multiply, in both blocks
    }
    cluster_arrive();
    cluster_wait();
    wait_for_previous_kernel();
    release_next_kernel();
    if (threadIdx.x >= 256) {
      asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
      if (threadIdx.x == 256) produce();
    } else {
      asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
      for (int job = blockIdx.x / 2; job < args_.jobs; job += gridDim.x / 2) consume(tile_of(job));
      output_.drain();
    }
  }

 private:
  __device__ int second_half() const {
    return kGated ? static_cast<int>(op_.out.values.cols) : kTiledRows;
  }

  // Jobs cross a band of rows before they move to the next columns, so that those running together
  // share both operands in the L2 cache.
  __device__ Tile tile_of(int job) const {
    const int rank = blockIdx.x % 2;
    const int tile_cols = kGated ? kTiledRows : 2 * kTiledRows;
    const int unshared = job - args_.row_pairs * args_.col_tiles;
    if (unshared >= 0) {
      return {2 * args_.row_pairs * kTiledRows, (2 * unshared + rank) * tile_cols, false};
    }
    const int first_pair = job / (kBandPairs * args_.col_tiles) * kBandPairs;
    const int pairs = min(kBandPairs, args_.row_pairs - first_pair);
    const int in_band = job - first_pair * args_.col_tiles;
    return {(2 * (first_pair + in_band % pairs) + rank) * kTiledRows, in_band / pairs * tile_cols,
            true};
  }

  __device__ SharedAddress box_at(int box) const {
    return shared_address(shared_.stages[ring_.stage][box]);
  }

  __device__ void produce() {
    const int rank = blockIdx.x % 2;
    for (int job = blockIdx.x / 2; job < args_.jobs; job += gridDim.x / 2) {
      const Tile tile = tile_of(job);
      for (int slice = 0; slice < args_.slices; ++slice, ring_.advance()) {
        const auto weights = [&](int half) {
          return Box{args_.weight, slice, tile.col + half * second_half()};
        };
        ring_.read().wait(ring_.parity ^ 1);
        ring_.filled().arrive_expecting(3 * kTiledBoxBytes);
        if (tile.shares_weights) {
          weights(rank).load_to_pair(box_at(1 + rank), ring_.filled());
        } else {
          weights(0).load(box_at(1), ring_.filled());
          weights(1).load(box_at(2), ring_.filled());
        }
        Box{args_.x, slice, tile.row}.load(box_at(0), ring_.filled());
      }
    }
    // The block must outlive the other's last signals to it.
    for (int i = 0; i < kTiledStages; ++i, ring_.advance()) ring_.read().wait(ring_.parity ^ 1);
  }

  __device__ void multiply(Sums& sums) {
    const int lane = threadIdx.x % 32;
    const int group_offset = threadIdx.x / 128 * 64 * kSliceBytes;
    Barrier previous{};
#pragma unroll 1
    for (int slice = 0; slice < args_.slices; ++slice, ring_.advance()) {
      ring_.filled().wait(ring_.parity);
      multiply_slice<T>(sums, box_at(0) + group_offset, box_at(1), slice > 0);
      wait_for_slices<1>(sums);
      if (slice > 0 && lane < 2) previous.arrive_in_block(lane);
      previous = ring_.read();
    }
    wait_for_slices<0>(sums);
    if (lane < 2) previous.arrive_in_block(lane);
  }

  __device__ void consume(const Tile tile) {
    const int warp_row = tile.row + threadIdx.x / 32 * 16;
    float weight_scales[2] = {};
    float token_scales[2] = {};
    float out_scale = 1;
    if constexpr (std::is_same_v<T, Fp8>) {
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const int weight_row = tile.col + h * second_half() + threadIdx.x % 128;
        const int token = warp_row + threadIdx.x % 32 / 4 + 8 * h;
        if (weight_row < op_.weight.values.rows)
          weight_scales[h] = row_scale(op_.weight, weight_row);
        if (token < op_.x.values.rows) token_scales[h] = row_scale(op_.x, token);
      }
      out_scale = row_scale(op_.out, 0);
    }
    RopeRows rope_rows;
    if constexpr (kMode == TiledMode::kRope)
      rope_rows.load(args_.rope, warp_row, tile.col / kTiledRows);
    Sums sums;
    multiply(sums);
    if constexpr (std::is_same_v<T, Fp8>) {
      weight_scales[1] *= inverse_scale(out_scale);  // other than 1 only for SwiGLU's up
      share_weight_scales(shared_, weight_scales);
    }
    const auto scaled = [&](int pair) {  // RoPE's angles leave no registers for scales
      return scaled_pair<T, kMode == TiledMode::kRope>(shared_, sums, pair, token_scales);
    };
    if constexpr (kMode == TiledMode::kRope) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        rope_rows.write_head<Out>(args_.rope, output_, {args_.out, 0, warp_row},
                                  tile.col / kTiledRows + half,
                                  [&](int pair) { return scaled(half * kTiledRows / 4 + pair); });
      }
    } else {
      write(tile.col, warp_row, [&](int pair) { return output_pair<kGated>(scaled, pair); });
    }
  }

  template <class Pairs>
  __device__ void write(int col, int row, const Pairs& pairs) {
    constexpr int kBoxCols = kSliceBytes / sizeof(Out);
#pragma unroll
    for (int box = 0; box < (kGated ? 1 : 2) * kTiledRows / kBoxCols; ++box) {
      output_.stage<Out>([&](int pair) { return pairs(box * kBoxCols / 4 + pair); });
      output_.send({args_.out, col / kBoxCols + box, row},
                   !kGated && op_.epilogue == Epilogue::kAdd);
    }
  }

  const TiledArgs& args_;
  const Gemm& op_;
  TiledShared& shared_;
  RingCursor ring_;
  WarpOutput output_;
};

#endif

template <class T, class Out, TiledMode kMode>
__global__ void __launch_bounds__(384, 1)
    tiled_gemm_kernel(const __grid_constant__ TiledArgs args) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) std::byte tiled_shared[];
  TiledBlock<T, Out, kMode>(args, *reinterpret_cast<TiledShared*>(tiled_shared)).run();
#endif
}

template <class T>
auto tiled_kernel_for(const Gemm& op, bool rotates) {
  using enum TiledMode;
  const auto writing = [&]<class Out>(Out) {
    if (rotates) return tiled_gemm_kernel<T, Out, kRope>;
    return op.epilogue == Epilogue::kSwiGlu ? tiled_gemm_kernel<T, Out, kGated>
                                            : tiled_gemm_kernel<T, Out, kPlain>;
  };
  if constexpr (std::is_same_v<T, Fp8>) {
    if (op.out.values.dtype == DType::kFp8) return tiled_gemm_kernel<T, Fp8, kGated>;
    return op.out.values.dtype == DType::kF16 ? writing(__half{}) : writing(__nv_bfloat16{});
  } else {
    return writing(T{});
  }
}

int tiled_row_tiles(const Gemm& op) {
  return static_cast<int>(ceil_div(op.x.values.rows, kTiledRows));
}
int tiled_col_tiles(const Gemm& op) {
  return static_cast<int>(ceil_div(op.weight.values.rows, 2 * kTiledRows));
}
int tiled_jobs(const Gemm& op) {
  return tiled_row_tiles(op) / 2 * tiled_col_tiles(op) +
         tiled_row_tiles(op) % 2 * ceil_div(tiled_col_tiles(op), 2);
}

// `rope` has no `qkv` unless it is to be done.
void launch_tiled(const Gemm& op, const RopeAndCache& rope, CudaStream& stream) {
  const Matrix& x = op.x.values;
  const auto out_map = op.epilogue == Epilogue::kAdd ? typed_slice_map : slice_map;
  const TiledArgs args{.x = slice_map(x, kTiledRows),
                       .weight = slice_map(op.weight.values, kTiledRows),
                       .out = out_map(op.out.values, kWarpBoxRows),
                       .op = op,
                       .rope = rope,
                       .slices = static_cast<int>(ceil_div(x.cols * size_of(x.dtype), kSliceBytes)),
                       .col_tiles = tiled_col_tiles(op),
                       .row_pairs = tiled_row_tiles(op) / 2,
                       .jobs = tiled_jobs(op)};
  const int clusters = std::min(args.jobs, stream.gpu().sm_count / 2);
  with_operand_type(x.dtype, [&]<class T>(T) {
    launch(tiled_kernel_for<T>(op, rope.qkv.present()),
           {.blocks = dim3(2 * clusters),
            .threads = 384,
            .shared = sizeof(TiledShared),
            .cluster = 2,
            .dependent = true},
           stream, args);
  });
}

}  // namespace

bool suits_tiled_gemm(const Gemm& op) {
  const Matrix& out = op.out.values;
  const bool fp8 = op.x.values.dtype == DType::kFp8;
  return !op.bias.present() && op.x.scaling != Scaling::kGroup &&
         (fp8 ? out.dtype != DType::kF32 : out.dtype == op.x.values.dtype) &&
         out.cols * size_of(out.dtype) % 16 == 0;
}

bool suits_tiled_gemm(const GemmAndRope& op) {
  return suits_tiled_gemm(op.gemm) && op.rope.shape.head_dim == kTiledRows &&
         op.rope.angles.cols == kTiledRows && !op.rope.query_norm.present() &&
         !op.rope.key_norm.present();
}

double tiled_gemm_occupancy(const Gemm& op, const GpuTraits& gpu) {
  return static_cast<double>(tiled_jobs(op)) / round_up(tiled_jobs(op), gpu.sm_count / 2);
}

void run_tiled_gemm(const Gemm& op, CudaStream& stream) { launch_tiled(op, {}, stream); }
void run_tiled_gemm(const GemmAndRope& op, CudaStream& stream) {
  launch_tiled(op.gemm, op.rope, stream);
}

}  // namespace tokenmill::linear
