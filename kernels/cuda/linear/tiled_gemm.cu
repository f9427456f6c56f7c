// Hopper's GEMM for many rows. A resident block per SM takes tiles of 128 rows of x by 256 of the
// weight: one warp feeds a ring of stages, and two warpgroups multiply 64 rows each. The two blocks
// of a cluster take the same weights, and each loads half of them for both. Scales, SwiGLU and
// quantisation are applied in registers.

#include <algorithm>

#include "kernels/cuda/linear/gemm_routes.h"
#include "kernels/cuda/linear/hopper.cuh"

namespace tokenmill::linear {
namespace {

constexpr int kTiledRows = 128;  // of x, and of each half of the weights: gate and up under SwiGLU
constexpr int kTiledStages = 4;
constexpr int kTiledBoxBytes = kTiledRows * kSliceBytes;
constexpr int kTiledOutBytes = 16 * kSliceBytes;

struct TiledShared {
  std::byte stages[kTiledStages][3][kTiledBoxBytes];  // x, then the two halves
  std::byte out[8][2][kTiledOutBytes];                // two boxes for each warp
  float weight_scales[2][2 * kTiledRows];             // for each warpgroup
  std::uint64_t barriers[kTiledStages][2];
};

// A job is two tiles, one for each block of a cluster. Most are two row tiles under one column
// tile; an odd row tile at the end is taken two column tiles at a time, with nothing shared.
struct TiledArgs {
  CUtensorMap x;
  CUtensorMap weight;
  CUtensorMap out;
  Gemm op;
  int slices;
  int col_tiles;
  int row_pairs;
  int jobs;
  TiledTuning tuning;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

template <class T, class Out, bool kGated>
class TiledBlock {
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
        ring_{shared_address(shared.barriers), kTiledStages} {}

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
      asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
      if (threadIdx.x == 256) produce();
    } else {
      asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
      if (threadIdx.x >= 128 && args_.tuning.skew > 0) {
        ring_.filled().wait(0);
        const long long start = clock64();
        while (clock64() - start < args_.tuning.skew) {
        }
      }
      for (int job = blockIdx.x / 2; job < args_.jobs; job += gridDim.x / 2) consume(tile_of(job));
      if (threadIdx.x % 32 == 0) asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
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
    const int band_pairs = args_.tuning.band;
    const int first_pair = job / (band_pairs * args_.col_tiles) * band_pairs;
    const int pairs = min(band_pairs, args_.row_pairs - first_pair);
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
    Sums sums;
    multiply(sums);
    if constexpr (std::is_same_v<T, Fp8>) {
      weight_scales[1] *= inverse_scale(out_scale);  // other than 1 only for SwiGLU's up
      share_weight_scales(weight_scales);
    }
    const auto result = [&](int pair) {
      const float2 first = scaled_pair(sums, pair, token_scales);
      if constexpr (!kGated) return first;
      const float2 up = scaled_pair(sums, (pair + kTiledRows / 4) % (kTiledRows / 2), token_scales);
      return float2{swiglu(first.x, up.x), swiglu(first.y, up.y)};
    };
    const auto codes = [&](int pair) {
      const float2 values = result(pair);
      return narrow_pair<Out>(values.x, values.y);
    };
    if constexpr (std::is_same_v<Out, Fp8>) {
      store_fp8(codes, warp_row, tile.col);
    } else {
      store_halves(codes, warp_row, tile.col);
    }
  }

  __device__ void share_weight_scales(const float (&weight_scales)[2]) const {
    const int group = threadIdx.x / 128;
    float* all = shared_.weight_scales[group];
    sync_threads(1 + group, 128);
    all[threadIdx.x % 128] = weight_scales[0];
    all[kTiledRows + threadIdx.x % 128] = weight_scales[1];
    sync_threads(1 + group, 128);
  }

  // Sums 2 * pair and 2 * pair + 1, which are two outputs of one token.
  __device__ float2 scaled_pair(const Sums& sums, int pair, const float (&token_scales)[2]) const {
    if constexpr (!std::is_same_v<T, Fp8>) return {sums[2 * pair], sums[2 * pair + 1]};
    const auto* all = reinterpret_cast<const float2*>(shared_.weight_scales[threadIdx.x / 128]);
    const float2 scales = all[pair / 2 * 4 + threadIdx.x % 4];
    return {sums[2 * pair] * token_scales[pair % 2] * scales.x,
            sums[2 * pair + 1] * token_scales[pair % 2] * scales.y};
  }

  // `fill(buffer)` writes the warp's 16 rows of one slice, swizzled, for the copy engine to store.
  template <class Fill>
  __device__ void store_box(int slice, int row, const Fill& fill) {
    const SharedAddress buffer = shared_address(shared_.out[threadIdx.x / 32][out_buffer_]);
    out_buffer_ ^= 1;
    if (threadIdx.x % 32 == 0) asm volatile("cp.async.bulk.wait_group.read 1;" ::: "memory");
    __syncwarp();
    fill(buffer);
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncwarp();
    if (threadIdx.x % 32 == 0) Box{args_.out, slice, row}.store(buffer);
  }

  template <class Codes>
  __device__ void store_halves(const Codes& codes, int row, int col) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int box = 0; box < (kGated ? 2 : 4); ++box) {
      store_box(col / 64 + box, row, [&](SharedAddress buffer) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int pair = 16 * box + 4 * i;
          const int unit = (2 * i + lane / 16) ^ (lane % 8);
          asm volatile(
              "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                  buffer + lane % 16 * kSliceBytes + 16 * unit),
              "r"(codes(pair)), "r"(codes(pair + 1)), "r"(codes(pair + 2)), "r"(codes(pair + 3)));
        }
      });
    }
  }

  template <class Codes>
  __device__ void store_fp8(const Codes& codes, int row, int col) {
    const int lane = threadIdx.x % 32;
    store_box(col / kSliceBytes, row, [&](SharedAddress buffer) {
#pragma unroll
      for (int i = 0; i < kTiledRows / 4; ++i) {
        const int j = i / 2;
        const int unit = (j / 2) ^ (lane / 4);
        const SharedAddress to =
            buffer + (lane / 4 + i % 2 * 8) * kSliceBytes + 16 * unit + j % 2 * 8 + lane % 4 * 2;
        asm volatile("st.shared.b16 [%0], %1;" ::"r"(to),
                     "h"(codes(i)));
      }
    });
  }

  const TiledArgs& args_;
  const Gemm& op_;
  TiledShared& shared_;
  RingCursor ring_;
  int out_buffer_ = 0;
};

#endif

template <class T, class Out, bool kGated>
__global__ void __launch_bounds__(384, 1)
    tiled_gemm_kernel(const __grid_constant__ TiledArgs args) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) std::byte tiled_shared[];
  TiledBlock<T, Out, kGated>(args, *reinterpret_cast<TiledShared*>(tiled_shared)).run();
#endif
}

template <class T>
auto tiled_kernel_for(const Gemm& op) {
  const bool gated = op.epilogue == Epilogue::kSwiGlu;
  const auto writing = [&]<class Out>(Out) {
    return gated ? tiled_gemm_kernel<T, Out, true> : tiled_gemm_kernel<T, Out, false>;
  };
  if constexpr (std::is_same_v<T, Fp8>) {
    if (op.out.values.dtype == DType::kFp8) return tiled_gemm_kernel<T, Fp8, true>;
    return op.out.values.dtype == DType::kF16 ? writing(__half{}) : writing(__nv_bfloat16{});
  } else {
    return writing(T{});
  }
}

}  // namespace

bool suits_tiled_gemm(const Gemm& op) {
  const Matrix& out = op.out.values;
  const bool fp8 = op.x.values.dtype == DType::kFp8;
  return !op.bias.present() && op.x.scaling != Scaling::kGroup &&
         (fp8 ? out.dtype != DType::kF32 : out.dtype == op.x.values.dtype) &&
         out.cols * size_of(out.dtype) % 16 == 0;
}

void run_tiled_gemm(const Gemm& op, CudaStream& stream, TiledTuning tuning) {
  const Matrix& x = op.x.values;
  const int row_tiles = static_cast<int>(ceil_div(x.rows, kTiledRows));
  const int col_tiles = static_cast<int>(ceil_div(op.weight.values.rows, 2 * kTiledRows));
  const TiledArgs args{.x = slice_map(x, kTiledRows, tuning.promotion),
                       .weight = slice_map(op.weight.values, kTiledRows, tuning.promotion),
                       .out = slice_map(op.out.values, 16),
                       .op = op,
                       .slices = static_cast<int>(ceil_div(x.cols * size_of(x.dtype), kSliceBytes)),
                       .col_tiles = col_tiles,
                       .row_pairs = row_tiles / 2,
                       .jobs = row_tiles / 2 * col_tiles + row_tiles % 2 * ceil_div(col_tiles, 2),
                       .tuning = tuning};
  int clusters = std::min(args.jobs, stream.gpu().sm_count / 2);
  if (tuning.balance) clusters = ceil_div(args.jobs, ceil_div(args.jobs, clusters));
  with_operand_type(x.dtype, [&]<class T>(T) {
    launch(tiled_kernel_for<T>(op),
           {.blocks = dim3(2 * clusters),
            .threads = 384,
            .shared = sizeof(TiledShared),
            .cluster = 2,
            .dependent = true},
           stream, args);
  });
}

}  // namespace tokenmill::linear
