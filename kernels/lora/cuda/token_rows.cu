// These run once in a step, as ordinary launches: each starts when all before it has ended.

#include "kernels/lora/token_rows.h"

#include "kernels/common/cuda/launch.cuh"
#include "kernels/common/cuda/ptx.cuh"

namespace tokenmill {
namespace {

constexpr int kOwnRowThreads = 256;
constexpr int kOwnRowWarps = kOwnRowThreads / 32;
constexpr int kOwnRowBlocksPerSm = 3;
constexpr int kOwnRowLoads = 4;  // that a thread has in flight, per operand

// A block per row, here and in the next.
__global__ void replace_embeddings_kernel(const __grid_constant__ ReplaceEmbeddings op) {
  const auto* own = reinterpret_cast<const std::uint16_t*>(op.source(static_cast<int>(blockIdx.x)));
  if (own == nullptr) return;
  auto* out = op.out.at<std::uint16_t>(blockIdx.x);
  for (int col = static_cast<int>(threadIdx.x); col < op.out.cols; col += kOwnRowThreads) {
    out[col] = own[col];
  }
}

__global__ void ban_absent_tokens_kernel(const __grid_constant__ BanAbsentTokens op) {
  float* logits = op.logits.at<float>(blockIdx.x);
  const int first = op.vocab_of(static_cast<int>(blockIdx.x)) + static_cast<int>(threadIdx.x);
  for (int token = first; token < op.logits.cols; token += kOwnRowThreads)
    logits[token] = -INFINITY;
}

// The block's warps take 32 inputs each in turn. Lane l holds eight of them, of the tile's rows
// l / 4 and l / 4 + 8 and of the group's row l / 4. Which eight does not matter to a sum.
template <class T>
__device__ void multiply_row_group(const ReplaceLogits& op, const AdapterTile& tile,
                                   const RowGroup& group) {
  __shared__ float partial[kOwnRowWarps][AdapterTile::kRows][kRankGroup];
  const int thread = static_cast<int>(threadIdx.x);
  const int warp = thread / 32;
  const int row = thread % 32 / 4;
  const int quarter = thread % 4;
  const int width = static_cast<int>(op.x.cols);
  const T* own = op.tables.at<T>(group.values) + row * width;
  const T* upper = static_cast<const T*>(op.x.data) + (tile.first_row + row) * op.x.stride;
  const T* lower = upper + 8 * op.x.stride;
  const auto load = [&](uint4(&to)[kOwnRowLoads], const T* from, int first, bool exists) {
#pragma unroll
    for (int i = 0; i < kOwnRowLoads; ++i) {
      const int col = first + i * kOwnRowThreads + quarter * 8;
      to[i] = exists && col < width ? __ldcg(reinterpret_cast<const uint4*>(from + col))
                                    : make_uint4(0, 0, 0, 0);
    }
  };
  float sums[4] = {};
  for (int first = warp * 32; first < width; first += kOwnRowLoads * kOwnRowThreads) {
    uint4 w[kOwnRowLoads];
    uint4 u[kOwnRowLoads];
    uint4 l[kOwnRowLoads];
    load(w, own, first, true);
    load(u, upper, first, row < tile.rows);
    load(l, lower, first, row + 8 < tile.rows);
#pragma unroll
    for (int i = 0; i < kOwnRowLoads; ++i) {
      ptx::mma<T>(sums, {u[i].x, l[i].x, u[i].y, l[i].y}, w[i].x, w[i].y);
      ptx::mma<T>(sums, {u[i].z, l[i].z, u[i].w, l[i].w}, w[i].z, w[i].w);
    }
  }
  __syncthreads();  // the last group's sums have been read
#pragma unroll
  for (int i = 0; i < 4; ++i) partial[warp][row + i / 2 * 8][2 * quarter + i % 2] = sums[i];
  __syncthreads();

  const int out_row = thread / kRankGroup;
  const int member = thread % kRankGroup;
  if (out_row >= tile.rows || group.tokens[member] == RowGroup::kNoToken) return;
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kOwnRowWarps; ++i) sum += partial[i][out_row][member];
  *op.out.at<float>(tile.first_row + out_row, group.tokens[member]) = sum + group.biases[member];
}

// Blocks take the groups of all tiles in turn. Most adapters have none, so a block looks at many
// tiles at once, with a thread for each.
template <class T>
__global__ void __launch_bounds__(kOwnRowThreads, kOwnRowBlocksPerSm)
    replace_logits_kernel(const __grid_constant__ ReplaceLogits op) {
  __shared__ int counts[kOwnRowThreads];
  int next = static_cast<int>(blockIdx.x);  // this block's, counted from the tile's first group
  for (int first = 0; first < op.tile_count; first += kOwnRowThreads) {
    const int index = first + static_cast<int>(threadIdx.x);
    const bool exists = index < op.tile_count && op.tiles[index].rows > 0;
    const int count = exists ? op.tables.entry(op.tiles[index].slot, op.target).row_groups : 0;
    __syncthreads();  // the last counts have been read
    counts[threadIdx.x] = count;
    if (__syncthreads_or(count) == 0) continue;
    for (int i = 0; i < min(kOwnRowThreads, op.tile_count - first); ++i) {
      for (; next < counts[i]; next += static_cast<int>(gridDim.x)) {
        const AdapterTile tile = op.tiles[first + i];
        const auto* groups = op.tables.at<RowGroup>(op.tables.entry(tile.slot, op.target).rows);
        multiply_row_group<T>(op, tile, groups[next]);
      }
      next -= counts[i];
    }
  }
}

}  // namespace

void run_cuda(const ReplaceEmbeddings& op, CudaStream& stream) {
  require_half_type(op.out.dtype, ReplaceEmbeddings::kName);
  launch(replace_embeddings_kernel, {.blocks = dim3(op.out.rows), .threads = kOwnRowThreads},
         stream, op);
}

void run_cuda(const ReplaceLogits& op, CudaStream& stream) {
  validate(op);
  const LaunchShape shape{.blocks = dim3(kOwnRowBlocksPerSm * stream.gpu().sms),
                          .threads = kOwnRowThreads};
  with_half_type(op.x.dtype, ReplaceLogits::kName,
                 [&]<class T>(T) { launch(replace_logits_kernel<T>, shape, stream, op); });
}

void run_cuda(const BanAbsentTokens& op, CudaStream& stream) {
  launch(ban_absent_tokens_kernel, {.blocks = dim3(op.logits.rows), .threads = kOwnRowThreads},
         stream, op);
}

}  // namespace tokenmill
