// A block multiplies some rows of one expert's weight by some of that expert's tokens. The weights
// take the tensor cores' fixed side and the tokens their free one, so few tokens waste little.
// Asynchronous copies gather the tokens, in slices of 128 bytes of each row. Two or three blocks
// share an SM, and one multiplies while another starts or stores.

#include "kernels/common/cuda/ptx.cuh"
#include "kernels/common/cuda/sm90/hopper.cuh"
#include "kernels/moe/cuda/sm90/wide_expert_gemm.h"
#include "kernels/moe/experts.h"
#include "kernels/pointwise/cuda/gate.cuh"

namespace tokenmill {
namespace experts {
namespace {

using linear::Fp8;

// A warp has 16 weight rows against all the tokens. Under kGlu the first half of the block's rows
// are gate's, and the second half up's.
template <class Element, int kTokenCount, bool kBlockScales, bool kHopper>
struct TileShape {
  using T = Element;
  static constexpr int kTokens = kTokenCount;
  static constexpr bool kScalesSlices = kBlockScales;
  static constexpr bool kWgmma = kHopper;
  static constexpr bool kShort = kTokens == Routes::kShortTile;
  static constexpr int kWeights = kShort ? 64 : 128;
  static constexpr int kThreads = 2 * kWeights;
  static constexpr int kBuffers = kShort ? 6 : (kTokens == 64 ? 4 : 3);
  // Before Hopper, an SM has shared memory for only one tall block.
  static constexpr int kBlocksPerSm = kShort ? 3 : (kHopper ? 2 : 1);

  struct Shared {
    union {
      // Chunk c of row r, 16 bytes, is at c ^ (r % 8): wgmma's swizzle, which ldmatrix likes too.
      std::byte buffers[kBuffers][kWeights + kTokens][kSliceBytes];
      float sums[kTokens][kWeights + 4];
    };
    float slice_scales[kScalesSlices ? kBuffers : 1][kTokens];
    float token_scales[kTokens];
  };
};

// The same as `copy_16`, and it has L2 fetch the row's next slice too.
__device__ void copy_weights(std::uint32_t to, const void* from, bool real, bool read_once) {
  asm volatile(
      "cp.async.cg.shared.global.L2::cache_hint.L2::256B [%0], [%1], 16, %2, %3;" ::"r"(to),
      "l"(from), "r"(real ? 16 : 0), "l"(ptx::cache_policy(read_once))
      : "memory");
}

__device__ void copy_scale(float* to, const float* from) {
  ptx::copy_4(ptx::shared_address(to), from);
}

template <class Shape>
class ExpertBlock {
  using T = typename Shape::T;
  static constexpr int kTokens = Shape::kTokens;
  static constexpr int kWeights = Shape::kWeights;
  static constexpr int kBuffers = Shape::kBuffers;
  static constexpr int kRowsPerCopy = Shape::kThreads / 8;  // eight lanes copy a row's slice
  // Element 4 * j + 2 * h + e is the warp's row lane / 4 + 8 * h by token 8 * j + lane % 4 * 2 + e.
  using Sums = float[kTokens / 2];

 public:
  __device__ ExpertBlock(const ExpertGemm& op, typename Shape::Shared& shared)
      : op_(op), shared_(shared), row_bytes_(static_cast<int>(op.x.values.cols * sizeof(T))) {}

  __device__ void run(int col_tiles) {
    if (!find_work(col_tiles)) return;
    find_rows();
    const int slices = ceil_div(row_bytes_, kSliceBytes);
#pragma unroll 1
    for (int slice = 0; slice < kBuffers - 1; ++slice) load(slice, slice);
    const float* weight_scales = nullptr;
    if constexpr (Shape::kScalesSlices) {
      weight_scales =
          op_.weight.scales + scale_index(op_.weight, weight_row(threadIdx.x / 32 * 16), 0);
    }

    Sums totals = {};
    Sums slice_sums = {};
    Sums& sums = Shape::kScalesSlices ? slice_sums : totals;
#pragma unroll 1
    for (int slice = 0, buffer = 0; slice < slices; ++slice) {
      float weight_scale = 1;
      if constexpr (Shape::kScalesSlices) weight_scale = weight_scales[slice];
      ptx::wait_for_copies<kBuffers - 2>();
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
      if constexpr (Shape::kWgmma) ptx::fence_async_proxy();
#endif
      __syncthreads();  // this slice has landed, and every warp has done with the one before
      multiply(sums, buffer,
               [&] { load(slice + kBuffers - 1, (buffer > 0 ? buffer : kBuffers) - 1); });
      if constexpr (Shape::kScalesSlices) add_scaled(totals, sums, buffer, weight_scale);
      buffer = buffer + 1 < kBuffers ? buffer + 1 : 0;
    }
    ptx::wait_for_copies<0>();
    __syncthreads();
    store(totals);
  }

 private:
  __device__ bool gated() const { return op_.epilogue == Epilogue::kGlu; }
  __device__ int tile_cols() const { return gated() ? kWeights / 2 : kWeights; }

  // An expert's blocks go through its tokens before they move to its next weights, so that each
  // weight comes from memory once.
  __device__ bool find_work(int col_tiles) {
    const int blocks_per_tile = col_tiles * (op_.routes.tile_rows() / kTokens);
    const ExpertTile tile = op_.routes.tiles[blockIdx.x / blocks_per_tile];
    if (tile.places == 0) return false;
    const int index = static_cast<int>(blockIdx.x) - tile.first_tile * blocks_per_tile;
    const int token_tiles = ceil_div(tile.places, kTokens);
    const int skipped = index % token_tiles * kTokens;
    expert_ = tile.expert;
    first_place_ = tile.first_place + skipped;
    tokens_ = min(tile.places - skipped, kTokens);
    first_col_ = index / token_tiles * tile_cols();
    return index / token_tiles < col_tiles;
  }

  // Rows past the expert's last repeat it, and their sums are dropped.
  __device__ std::int64_t weight_row(int row) const {
    const int cols = static_cast<int>(op_.out.values.cols);
    const bool up = row >= tile_cols();
    const int col = min(first_col_ + (up ? row - tile_cols() : row), cols - 1);
    return std::int64_t{expert_} * (gated() ? 2 * cols : cols) + (up ? cols : 0) + col;
  }

  __device__ float bias_of(int row) const {
    return ptx::unpack(static_cast<const std::uint16_t*>(op_.bias.data)[weight_row(row)],
                       op_.bias.dtype)
        .x;
  }

  // Tokens past the last repeat it too.
  __device__ int token_row(int token) const {
    const int place = first_place_ + min(token, tokens_ - 1);
    return op_.gather ? op_.routes.sources[place] : place;
  }

  __device__ void find_rows() {
    const int first = threadIdx.x / 8;
#pragma unroll
    for (int i = 0; i < kWeights / kRowsPerCopy; ++i) {
      weights_[i] = op_.weight.values.template at<std::byte>(weight_row(first + i * kRowsPerCopy));
    }
#pragma unroll
    for (int i = 0; i < kTokens / kRowsPerCopy; ++i) {
      x_[i] = op_.x.values.template at<std::byte>(token_row(first + i * kRowsPerCopy));
    }
    if (std::is_same_v<T, Fp8> && threadIdx.x < kTokens) {
      scaled_row_ = token_row(threadIdx.x);
      if constexpr (!Shape::kScalesSlices) {
        copy_scale(&shared_.token_scales[threadIdx.x],
                   op_.x.scales + (op_.x.scaling == Scaling::kRow ? scaled_row_ : 0));
      }
    }
  }

  // Commits one group of copies, which is empty past the last slice. The tail of that is zeros.
  __device__ void load(int slice, int buffer) const {
    if (slice * kSliceBytes < row_bytes_) {
      const int first = threadIdx.x / 8;
      const int chunk = threadIdx.x % 8;
      const bool inside = slice * kSliceBytes + 16 * chunk < row_bytes_;
      const int offset = inside ? slice * kSliceBytes + 16 * chunk : 0;
      const std::uint32_t to =
          ptx::shared_address(shared_.buffers[buffer][first]) + 16 * (chunk ^ (first % 8));
#pragma unroll
      for (int i = 0; i < kWeights / kRowsPerCopy; ++i) {
        copy_weights(to + i * kRowsPerCopy * kSliceBytes, weights_[i] + offset, inside,
                     Shape::kShort);
      }
#pragma unroll
      for (int i = 0; i < kTokens / kRowsPerCopy; ++i) {
        ptx::copy_16(to + (kWeights + i * kRowsPerCopy) * kSliceBytes, x_[i] + offset,
                     inside && first + i * kRowsPerCopy < tokens_);
      }
      if (Shape::kScalesSlices && threadIdx.x < kTokens) {
        copy_scale(&shared_.slice_scales[buffer][threadIdx.x],
                   op_.x.scales + slice * round_up(op_.x.values.rows, 4) + scaled_row_);
      }
    }
    ptx::commit_copies();
  }

  // Adds a buffer's products to `sums`, or under block scales replaces them. `meanwhile` is called
  // once, as early as it does not hold up the tensor cores.
  template <class Work>
  __device__ void multiply(Sums& sums, int buffer, const Work& meanwhile) const {
    const std::uint32_t weights = ptx::shared_address(shared_.buffers[buffer]);
    const std::uint32_t tokens = weights + kWeights * kSliceBytes;
    if constexpr (Shape::kWgmma) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
      linear::multiply_slice<T>(sums, weights + threadIdx.x / 128 * 64 * kSliceBytes, tokens,
                                !Shape::kScalesSlices);
      meanwhile();
      linear::wait_for_slices<0>(sums);
#endif
    } else {
      meanwhile();
      if constexpr (Shape::kScalesSlices) {
#pragma unroll
        for (float& sum : sums) sum = 0;
      }
      const int lane = threadIdx.x % 32;
      const auto at = [&](std::uint32_t base, int row, int chunk) {
        return base + row * kSliceBytes + 16 * (chunk ^ (lane % 8));
      };
#pragma unroll
      for (int chunk = 0; chunk < 8; chunk += 2) {
        std::uint32_t a[4];
        ptx::load_fragments(a, at(weights, threadIdx.x / 32 * 16 + lane % 16, chunk + lane / 16));
#pragma unroll
        for (int j = 0; j < kTokens / 16; ++j) {
          std::uint32_t b[4];
          ptx::load_fragments(b,
                              at(tokens, 16 * j + lane / 16 * 8 + lane % 8, chunk + lane / 8 % 2));
          multiply_chunks(sums + 8 * j, a, b[0], b[1]);
          multiply_chunks(sums + 8 * j + 4, a, b[2], b[3]);
        }
      }
    }
  }

  // FP8 is widened to FP16, which permutes the terms of each sum alike on both sides.
  __device__ static void multiply_chunks(float* four_sums, const std::uint32_t (&a)[4],
                                         std::uint32_t b0, std::uint32_t b1) {
    auto& sums = *reinterpret_cast<float(*)[4]>(four_sums);
    if constexpr (std::is_same_v<T, Fp8>) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint2 top = ptx::widen_fp8(a[2 * i]);
        const uint2 bottom = ptx::widen_fp8(a[2 * i + 1]);
        const uint2 b = ptx::widen_fp8(i == 0 ? b0 : b1);
        ptx::mma<__half>(sums, {top.x, bottom.x, top.y, bottom.y}, b.x, b.y);
      }
    } else {
      ptx::mma<T>(sums, a, b0, b1);
    }
  }

  __device__ void add_scaled(Sums& totals, const Sums& sums, int buffer, float weight_scale) const {
    const auto* scales = reinterpret_cast<const float2*>(shared_.slice_scales[buffer]);
#pragma unroll
    for (int j = 0; j < kTokens / 8; ++j) {
      const float2 pair = scales[4 * j + threadIdx.x % 4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        totals[4 * j + i] += sums[4 * j + i] * (weight_scale * (i % 2 == 0 ? pair.x : pair.y));
      }
    }
  }

  // Shared memory turns the sums round, so that a thread finishes four columns of some tokens.
  __device__ void store(const Sums& sums) const {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i) {
      shared_.sums[i / 4 * 8 + lane % 4 * 2 + i % 2]
                  [threadIdx.x / 32 * 16 + lane / 4 + i % 4 / 2 * 8] = sums[i];
    }
    __syncthreads();

    constexpr bool kScaled = std::is_same_v<T, Fp8> && !Shape::kScalesSlices;
    const int threads_across = tile_cols() / 4;
    const int col = static_cast<int>(threadIdx.x) % threads_across * 4;
    if (first_col_ + col >= op_.out.values.cols) return;
    const int up_col = gated() ? col + kWeights / 2 : col;
    float scales[4];
    float up_scales[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      scales[i] = kScaled ? linear::row_scale(op_.weight, weight_row(col + i)) : 1;
      up_scales[i] = kScaled ? linear::row_scale(op_.weight, weight_row(up_col + i)) : 1;
    }
    float biases[4] = {};
    float up_biases[4] = {};
    if (op_.bias.present()) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        biases[i] = bias_of(col + i);
        up_biases[i] = bias_of(up_col + i);
      }
    }
    const linear::Gate gate = linear::Gate::of(op_.activation);
    const float out_factor = inverse_scale(linear::row_scale(op_.out, 0));
#pragma unroll 1
    for (int token = static_cast<int>(threadIdx.x) / threads_across; token < tokens_;
         token += Shape::kThreads / threads_across) {
      const float token_scale = kScaled ? shared_.token_scales[token] : 1;
      float values[4];
      linear::unpack(linear::read_packed<4>(&shared_.sums[token][col]), values);
#pragma unroll
      for (int i = 0; i < 4; ++i) values[i] = fmaf(values[i], scales[i] * token_scale, biases[i]);
      if (gated()) {
        float up[4];
        linear::unpack(linear::read_packed<4>(&shared_.sums[token][up_col]), up);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          values[i] =
              gate(values[i], fmaf(up[i] * up_scales[i], token_scale, up_biases[i])) * out_factor;
        }
      }
      linear::store_values(values, op_.out.values, first_place_ + token, first_col_ + col);
    }
  }

  const ExpertGemm& op_;
  typename Shape::Shared& shared_;
  int row_bytes_;
  int expert_ = 0;
  int first_place_ = 0;
  int tokens_ = 0;
  int first_col_ = 0;
  int scaled_row_ = 0;  // of x, whose scales this thread copies
  const std::byte* weights_[kWeights / kRowsPerCopy];
  const std::byte* x_[kTokens / kRowsPerCopy];
};

template <class Shape>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kBlocksPerSm)
    expert_gemm_kernel(const __grid_constant__ ExpertGemm op, int col_tiles) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  constexpr bool kBuilt = true;
#else
  constexpr bool kBuilt = !Shape::kWgmma;
#endif
  if constexpr (kBuilt) {
    extern __shared__ __align__(1024) std::byte expert_shared[];
    wait_for_previous_kernel();
    release_next_kernel();
    ExpertBlock<Shape>(op, *reinterpret_cast<typename Shape::Shared*>(expert_shared))
        .run(col_tiles);
  }
}

template <class Shape>
void launch_tiles(const ExpertGemm& op, CudaStream& stream) {
  const auto col_tiles = static_cast<int>(ceil_div(op.outputs(), Shape::kWeights));
  const std::int64_t blocks =
      std::int64_t{op.routes.most_tiles()} * col_tiles * (op.routes.tile_rows() / Shape::kTokens);
  require(blocks < 1 << 30, "expert_gemm: {} rows are too many for one step", op.routes.rows);
  launch(expert_gemm_kernel<Shape>,
         {.blocks = dim3(blocks),
          .threads = Shape::kThreads,
          .shared = sizeof(typename Shape::Shared),
          .pdl = true},
         stream, op, col_tiles);
}

// Short tiles wait for memory. They use Hopper's wgmma to get the bits of tall ones, or under block
// scales, whose sums are short enough for FP8's tensor cores.
// Block scales need a second set of sums, which leaves registers for half as many tokens.
template <class T, bool kBlockScales>
void launch_for_routes(const ExpertGemm& op, CudaStream& stream) {
  if (op.routes.tile_rows() == Routes::kShortTile) {
    if (stream.deterministic() || (kBlockScales && stream.gpu().wgmma)) {
      return launch_tiles<TileShape<T, Routes::kShortTile, kBlockScales, true>>(op, stream);
    }
    return launch_tiles<TileShape<T, Routes::kShortTile, kBlockScales, false>>(op, stream);
  }
  if (stream.gpu().wgmma) {
    return launch_tiles<TileShape<T, kBlockScales ? 64 : 128, kBlockScales, true>>(op, stream);
  }
  launch_tiles<TileShape<T, 64, kBlockScales, false>>(op, stream);
}

}  // namespace
}  // namespace experts

bool can_fuse_cuda(const ExpertGemm& op, CudaStream& stream) {
  return stream.gpu().wgmma && !stream.deterministic() && experts::suits_wide_gemm(op);
}

void run_cuda(const ExpertGemm& op, CudaStream& stream) {
  using namespace experts;
  validate(op);
  require_aligned_rows(op.x.values, ExpertGemm::kName);
  require_aligned_rows(op.weight.values, ExpertGemm::kName);
  if (op.bias.present()) require_half_type(op.bias.dtype, ExpertGemm::kName);
  if (can_fuse_cuda(op, stream)) return run_wide_gemm(op, stream);
  require(op.out.scaling != Scaling::kGroup,
          "expert_gemm: no kernel for this shape writes group scales");
  if (op.weight.scaling == Scaling::kBlock) return launch_for_routes<Fp8, true>(op, stream);
  with_operand_type(op.weight.values.dtype, ExpertGemm::kName,
                    [&]<class T>(T) { launch_for_routes<T, false>(op, stream); });
}

}  // namespace tokenmill
