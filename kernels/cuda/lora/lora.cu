// Every thread waits for the kernel before it, even one with nothing to do: the next kernel takes
// the end of this one for the end of all earlier ones.

#include "kernels/lora.h"

#include "kernels/cuda/linear/values.cuh"

namespace tokenmill {
namespace {

constexpr int kLoraThreads = 256;
constexpr int kLoraWarps = kLoraThreads / 32;
constexpr int kTileRows = AdapterTile::kRows;
constexpr int kPlanThreads = 1024;
constexpr int kShrinkLoads = 4;  // that a thread has in flight, per operand
constexpr int kExpandCols = 2;   // per thread, a block's width apart

__global__ void __launch_bounds__(kPlanThreads)
    plan_adapters_kernel(const __grid_constant__ PlanAdapters op) {
  __shared__ int count;
  if (threadIdx.x == 0) count = 0;
  __syncthreads();
  for (int row = static_cast<int>(threadIdx.x); row < op.rows; row += kPlanThreads) {
    const AdapterTile tile = op.tile_at(row);
    if (tile.rows > 0) op.tiles[atomicAdd(&count, 1)] = tile;
  }
  __syncthreads();
  for (int i = count + static_cast<int>(threadIdx.x); i < op.tile_count(); i += kPlanThreads) {
    op.tiles[i] = AdapterTile{};
  }
}

// sums[16, 8] += x[16, 16] * w[8, 16]^T. Lane l holds four inputs of x's rows l / 4 (`upper`) and
// l / 4 + 8 (`lower`), and the same four of w's row l / 4. Which four does not matter to a sum.
template <class T>
__device__ void multiply_tile(float (&sums)[4], uint2 upper, uint2 lower, uint2 w) {
  if constexpr (std::is_same_v<T, __half>) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
        "{%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(w.x), "r"(w.y));
  } else {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
        "{%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(w.x), "r"(w.y));
  }
}

template <class T>
__device__ uint4 eight_or_zeros(const T* row, int col, bool exists) {
  return exists ? *reinterpret_cast<const uint4*>(row + col) : make_uint4(0, 0, 0, 0);
}

// Blocks are (tile, target and group, split). The warps of all splits take 32 inputs each in turn.
template <class T>
__global__ void __launch_bounds__(kLoraThreads) shrink_kernel(const __grid_constant__ Shrink op) {
  __shared__ float partial[kLoraWarps][kTileRows][kRankGroup];
  release_next_kernel();
  wait_for_previous_kernel();
  const LowRank& low = op.low;
  const AdapterTile tile = low.tiles[blockIdx.x];
  if (tile.rows == 0) return;
  const int target = static_cast<int>(blockIdx.y) / low.groups;
  const int group = static_cast<int>(blockIdx.y) % low.groups;
  const AdapterEntry& entry = low.tables.entry(tile.slot, low.targets.first + target);
  if (group >= entry.groups) return;

  const int thread = static_cast<int>(threadIdx.x);
  const int split = static_cast<int>(blockIdx.z);
  const int warp = thread / 32;
  const int row = thread % 32 / 4;
  const int quarter = thread % 4;
  const int inputs = static_cast<int>(op.x.cols);
  const T* down = low.tables.at<T>(entry.group(group).down) + row * inputs;
  const T* upper = static_cast<const T*>(op.x.data) + (tile.first_row + row) * op.x.stride;
  const T* lower = upper + 8 * op.x.stride;
  const int stride = low.splits * kLoraWarps * 32;
  float sums[4] = {};
  for (int first = (split * kLoraWarps + warp) * 32; first < inputs;
       first += kShrinkLoads * stride) {
    uint4 w[kShrinkLoads];
    uint4 u[kShrinkLoads];
    uint4 l[kShrinkLoads];
#pragma unroll
    for (int i = 0; i < kShrinkLoads; ++i) {
      const int col = first + i * stride + quarter * 8;
      w[i] = eight_or_zeros(down, col, col < inputs);
      u[i] = eight_or_zeros(upper, col, col < inputs && row < tile.rows);
      l[i] = eight_or_zeros(lower, col, col < inputs && row + 8 < tile.rows);
    }
#pragma unroll
    for (int i = 0; i < kShrinkLoads; ++i) {
      multiply_tile<T>(sums, {u[i].x, u[i].y}, {l[i].x, l[i].y}, {w[i].x, w[i].y});
      multiply_tile<T>(sums, {u[i].z, u[i].w}, {l[i].z, l[i].w}, {w[i].z, w[i].w});
    }
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) partial[warp][row + i / 2 * 8][2 * quarter + i % 2] = sums[i];
  __syncthreads();

  if (thread >= tile.rows * kRankGroup) return;
  const int out_row = thread / kRankGroup;
  const int rank = thread % kRankGroup;
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kLoraWarps; ++i) sum += partial[i][out_row][rank];
  low.ranks_of(split, tile.first_row + out_row, target)[group * kRankGroup + rank] = sum;
}

// An embedding's shrink. A block has a tile.
template <class T>
__global__ void __launch_bounds__(kLoraThreads) look_up_kernel(const __grid_constant__ Shrink op) {
  release_next_kernel();
  wait_for_previous_kernel();
  const LowRank& low = op.low;
  const AdapterTile tile = low.tiles[blockIdx.x];
  if (tile.rows == 0) return;
  const AdapterEntry& entry = low.tables.entry(tile.slot, low.targets.first);
  const int ranks = entry.groups * kRankGroup;
  for (int i = static_cast<int>(threadIdx.x); i < tile.rows * ranks; i += kLoraThreads) {
    const int row = tile.first_row + i / ranks;
    const int rank = i % ranks;
    const T* down = low.tables.at<T>(entry.group(rank / kRankGroup).down);
    low.ranks_of(0, row, 0)[rank] =
        static_cast<float>(down[op.token_ids[row] * kRankGroup + rank % kRankGroup]);
  }
}

// Blocks are (tile, columns, target). T is the weights' type, and Out that or FP32.
template <class T, class Out>
__global__ void __launch_bounds__(kLoraThreads) expand_kernel(const __grid_constant__ Expand op) {
  __shared__ __align__(16) float scaled[kTileRows][kMaxAdapterRank];
  release_next_kernel();
  wait_for_previous_kernel();
  const LowRank& low = op.low;
  const int thread = static_cast<int>(threadIdx.x);
  const int target = static_cast<int>(blockIdx.z);
  const int first = low.targets.columns[target];
  const int cols = low.targets.columns[target + 1] - first;
  const int block_col = static_cast<int>(blockIdx.y) * kLoraThreads * kExpandCols;
  if (block_col >= cols) return;
  const AdapterTile tile = low.tiles[blockIdx.x];
  if (tile.rows == 0) return;
  const AdapterEntry& entry = low.tables.entry(tile.slot, low.targets.first + target);
  const AdapterEntry header = entry;
  if (header.groups == 0) return;

  const int ranks = header.groups * kRankGroup;
  for (int i = thread; i < tile.rows * ranks; i += kLoraThreads) {
    const int row = i / ranks;
    const int rank = i % ranks;
    float sum = 0;
#pragma unroll
    for (int split = 0; split < LowRank::kMostSplits; ++split) {
      sum += split < low.splits ? low.ranks_of(split, tile.first_row + row, target)[rank] : 0.0F;
    }
    scaled[row][rank] = header.scale * sum;
  }
  __syncthreads();

  for (int part = 0; part < kExpandCols; ++part) {
    const int col = block_col + part * kLoraThreads + thread;
    if (col >= cols) return;
    Out* out = static_cast<Out*>(op.out.data) + tile.first_row * op.out.stride + first + col;
    float sums[kTileRows];
#pragma unroll
    for (int row = 0; row < kTileRows; ++row) {
      sums[row] = row < tile.rows ? static_cast<float>(out[row * op.out.stride]) : 0.0F;
    }
#pragma unroll 2
    for (int group = 0; group < header.groups; ++group) {
      const T* weights = low.tables.at<T>(entry.group(group).up) + col * kRankGroup;
      float up[kRankGroup];
      linear::unpack(linear::read_packed<kRankGroup>(weights), up);
#pragma unroll
      for (int row = 0; row < kTileRows; ++row) {
        if (row >= tile.rows) break;
#pragma unroll
        for (int i = 0; i < kRankGroup; ++i)
          sums[row] += up[i] * scaled[row][group * kRankGroup + i];
      }
    }
    float gain = 1;
    float bias = 0;
    if (header.gains != AdapterEntry::kNoGains) {
      gain = low.tables.at<float>(header.gains)[col];
      if (op.bias.present()) bias = linear::load_value(op.bias, 0, first + col);
    }
#pragma unroll
    for (int row = 0; row < kTileRows; ++row) {
      if (row < tile.rows) out[row * op.out.stride] = Out(gain * (sums[row] - bias) + bias);
    }
  }
}

}  // namespace

void run_cuda(const PlanAdapters& op, CudaStream& stream) {
  launch(plan_adapters_kernel, {.blocks = 1, .threads = kPlanThreads}, stream, op);
}

void run_cuda(const Shrink& op, CudaStream& stream) {
  validate(op);
  const LowRank& low = op.low;
  const bool embeds = op.token_ids != nullptr;
  const dim3 blocks(low.tile_count, embeds ? 1 : low.targets.count * low.groups, low.splits);
  with_half_type(low.dtype, Shrink::kName, [&]<class T>(T) {
    launch(embeds ? look_up_kernel<T> : shrink_kernel<T>,
           {.blocks = blocks, .threads = kLoraThreads, .dependent = true}, stream, op);
  });
}

void run_cuda(const Expand& op, CudaStream& stream) {
  validate(op);
  const TargetRange& targets = op.low.targets;
  const bool wide = op.out.dtype == DType::kF32;
  require(wide || op.out.dtype == op.low.dtype, "lora_expand: out is {}, and the weights are {}",
          name_of(op.out.dtype), name_of(op.low.dtype));
  int widest = 0;
  for (int i = 0; i < targets.count; ++i) {
    widest = std::max(widest, targets.columns[i + 1] - targets.columns[i]);
  }
  const dim3 blocks(op.low.tile_count, ceil_div(widest, kLoraThreads * kExpandCols), targets.count);
  with_half_type(op.low.dtype, Expand::kName, [&]<class T>(T) {
    launch(wide ? expand_kernel<T, float> : expand_kernel<T, T>,
           {.blocks = blocks, .threads = kLoraThreads, .dependent = true}, stream, op);
  });
}

}  // namespace tokenmill
