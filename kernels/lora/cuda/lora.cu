// Tiles, the directory and the adapters' weights are final before any of these kernels starts, so
// they read them while the kernels ahead still run. The next kernel takes the end of one of these
// for the end of all earlier ones, so its first block waits for them even if it has nothing to do.
//
// Only the device knows how many tiles there are. So a few blocks on each SM take the work in
// turns, tile by tile, and stop at the padding.

#include "kernels/lora/lora.h"

#include "kernels/common/cuda/ptx.cuh"
#include "kernels/common/cuda/values.cuh"
#include "kernels/gemm/cuda/gemm_kernels.h"

namespace tokenmill {
namespace {

constexpr int kLoraThreads = 256;
constexpr int kLoraWarps = kLoraThreads / 32;
constexpr int kTileRows = AdapterTile::kRows;
constexpr int kBlocksPerSm = 4;
constexpr int kPlanThreads = 1024;
constexpr int kShrinkLoads = 4;  // that a thread has in flight, per operand
constexpr int kExpandCols = 2;   // per thread, a block's width apart
constexpr int kItemCols = kExpandCols * kLoraThreads;
constexpr int kExpandRows = 2;  // at a time
constexpr int kSplitLoads = 8;  // that a thread has in flight
constexpr int kHeldGroups = 2;  // whose weights a thread reads early and keeps

// Calls `body(tile, item)` for this block's share of `items` in each tile.
template <class Body>
__device__ void for_each_item(const LowRank& low, int items, const Body& body) {
  release_next_kernel();
#pragma unroll 1
  for (int index = static_cast<int>(blockIdx.x); index < low.tile_count * items;
       index += static_cast<int>(gridDim.x)) {
    const AdapterTile tile = low.tiles[index / items];
    if (tile.rows == 0) break;
    body(tile, index % items);
  }
  if (blockIdx.x == 0) wait_for_previous_kernel();
}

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

// An ordinary launch, so nothing after it starts before the tiles can be read.
__global__ void publish_tiles_kernel() {}

// sums[16, 8] += x[16, 16] * w[8, 16]^T. Lane l holds four inputs of x's rows l / 4 (`upper`) and
// l / 4 + 8 (`lower`), and the same four of w's row l / 4. Which four does not matter to a sum.
template <class T>
__device__ void multiply_tile(float (&sums)[4], uint2 upper, uint2 lower, uint2 w) {
  ptx::mma<T>(sums, {upper.x, lower.x, upper.y, lower.y}, w.x, w.y);
}

// Past L1, which only a wait would clear of older rows.
template <class T>
__device__ uint4 eight_or_zeros(const T* row, int col, bool exists) {
  return exists ? __ldcg(reinterpret_cast<const uint4*>(row + col)) : make_uint4(0, 0, 0, 0);
}

TM_PORTABLE int shrink_items(const LowRank& low) {
  return low.targets.count * low.groups * low.splits;
}

// An item is (target, group, split). The warps of all splits take 32 inputs each in turn.
template <class T>
__device__ void shrink_item(const Shrink& op, const AdapterTile& tile, int item, bool x_is_final) {
  __shared__ float partial[kLoraWarps][kTileRows][kRankGroup];
  const LowRank& low = op.low;
  const int target = item / low.splits / low.groups;
  const int group = item / low.splits % low.groups;
  const AdapterEntry& entry = low.tables.entry(tile.slot, low.targets.first + target);
  const std::uint32_t offset = entry.group(min(group, low.tables.max_groups - 1)).down;
  if (group >= entry.groups) return;

  const int thread = static_cast<int>(threadIdx.x);
  const int split = item % low.splits;
  const int warp = thread / 32;
  const int row = thread % 32 / 4;
  const int quarter = thread % 4;
  const int inputs = static_cast<int>(op.x.cols);
  const T* down = low.tables.at<T>(offset) + row * inputs;
  const T* upper = static_cast<const T*>(op.x.data) + (tile.first_row + row) * op.x.stride;
  const T* lower = upper + 8 * op.x.stride;
  const int stride = low.splits * kLoraWarps * 32;
  const auto load = [&](uint4(&to)[kShrinkLoads], const T* from, int first, bool exists) {
#pragma unroll
    for (int i = 0; i < kShrinkLoads; ++i) {
      const int col = first + i * stride + quarter * 8;
      to[i] = eight_or_zeros(from, col, exists && col < inputs);
    }
  };
  int first = (split * kLoraWarps + warp) * 32;
  uint4 w[kShrinkLoads];
  load(w, down, first, true);
  if (!x_is_final) wait_for_previous_kernel();
  float sums[4] = {};
  while (true) {
    uint4 u[kShrinkLoads];
    uint4 l[kShrinkLoads];
    load(u, upper, first, row < tile.rows);
    load(l, lower, first, row + 8 < tile.rows);
#pragma unroll
    for (int i = 0; i < kShrinkLoads; ++i) {
      multiply_tile<T>(sums, {u[i].x, u[i].y}, {l[i].x, l[i].y}, {w[i].x, w[i].y});
      multiply_tile<T>(sums, {u[i].z, u[i].w}, {l[i].z, l[i].w}, {w[i].z, w[i].w});
    }
    first += kShrinkLoads * stride;
    if (first >= inputs) break;
    load(w, down, first, true);
  }
  __syncthreads();  // the last item's sums have been read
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

template <class T>
__global__ void __launch_bounds__(kLoraThreads, kBlocksPerSm)
    shrink_kernel(const __grid_constant__ Shrink op, bool x_is_final) {
  for_each_item(op.low, shrink_items(op.low), [&](const AdapterTile& tile, int item) {
    shrink_item<T>(op, tile, item, x_is_final);
  });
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
    const int token = op.token_ids[row];
    low.ranks_of(0, row, 0)[rank] =
        token < 0 ? 0 : static_cast<float>(down[token * kRankGroup + rank % kRankGroup]);
  }
}

using GroupRanks = float[kRankGroup];

// A thread's columns of one target and tile. T is the weights' type, and Out that or FP32.
template <class T, class Out>
class ExpandColumns {
 public:
  using Sums = float[kExpandRows][kExpandCols];

  __device__ ExpandColumns(const Expand& op, const AdapterTile& tile, int target, int first_col)
      : op_(op),
        entry_(op.low.tables.entry(tile.slot, op.low.targets.first + target)),
        header_(entry_),
        rows_(tile.rows),
        target_col_(op.low.targets.columns[target]),
        cols_(op.low.targets.columns[target + 1] - target_col_),
        first_col_(first_col),
        out_(static_cast<Out*>(op.out.data) + tile.first_row * op.out.stride + target_col_) {
#pragma unroll
    for (int group = 0; group < kHeldGroups; ++group) {
      const std::uint32_t offset = entry_.group(min(group, op.low.tables.max_groups - 1)).up;
      if (group < header_.groups) load_weights(offset, held_[group]);
    }
  }

  __device__ const AdapterEntry& header() const { return header_; }

  __device__ void read(int first_row, Sums& sums) const {
    for_each_value(first_row, sums, [](float& sum, const Out* out, int /*part*/) {
      sum = static_cast<float>(*out);
    });
  }

  // `scaled` is [groups, the tile's rows], from the first of these rows on.
  __device__ void add(const GroupRanks* scaled, Sums& sums) const {
#pragma unroll
    for (int group = 0; group < kHeldGroups; ++group) {
      if (group < header_.groups) add_group(held_[group], scaled + group * kTileRows, sums);
    }
    for (int group = kHeldGroups; group < header_.groups; ++group) {
      Weights weights;
      load_weights(entry_.group(group).up, weights);
      add_group(weights, scaled + group * kTileRows, sums);
    }
  }

  __device__ void write(int first_row, Sums& sums) const {
    if (header_.gains != AdapterEntry::kNoGains) {
      for_each_value(first_row, sums, [&](float& sum, Out* /*out*/, int col) {
        const float bias =
            op_.bias.present() ? linear::load_value(op_.bias, 0, target_col_ + col) : 0;
        sum = op_.low.tables.at<float>(header_.gains)[col] * (sum - bias) + bias;
      });
    }
    for_each_value(first_row, sums, [](float& sum, Out* out, int /*col*/) { *out = Out(sum); });
  }

 private:
  using Weights = linear::Packed<T, kRankGroup>[kExpandCols];

  __device__ int col_of(int part) const { return first_col_ + part * kLoraThreads; }

  __device__ void load_weights(std::uint32_t offset, Weights& weights) const {
#pragma unroll
    for (int part = 0; part < kExpandCols; ++part) {
      weights[part] = linear::read_packed<kRankGroup>(op_.low.tables.at<T>(offset) +
                                                      min(col_of(part), cols_ - 1) * kRankGroup);
    }
  }

  __device__ static void add_group(const Weights& weights, const GroupRanks* scaled, Sums& sums) {
#pragma unroll
    for (int part = 0; part < kExpandCols; ++part) {
      // Opaque, or the compiler would keep the held weights widened, in twice the registers.
      linear::Packed<T, kRankGroup> packed = weights[part];
#pragma unroll
      for (std::uint32_t& word : packed.words) asm volatile("" : "+r"(word));
      float up[kRankGroup];
      linear::unpack(packed, up);
#pragma unroll
      for (int i = 0; i < kExpandRows * kRankGroup; ++i) {
        sums[i / kRankGroup][part] += up[i % kRankGroup] * scaled[i / kRankGroup][i % kRankGroup];
      }
    }
  }

  template <class Body>
  __device__ void for_each_value(int first_row, Sums& sums, const Body& body) const {
#pragma unroll
    for (int row = 0; row < kExpandRows; ++row) {
      if (first_row + row >= rows_) return;
      Out* out = out_ + (first_row + row) * op_.out.stride;
#pragma unroll
      for (int part = 0; part < kExpandCols; ++part) {
        if (col_of(part) < cols_) body(sums[row][part], out + col_of(part), col_of(part));
      }
    }
  }

  const Expand& op_;
  const AdapterEntry& entry_;
  AdapterEntry header_;
  int rows_;
  int target_col_;
  int cols_;
  int first_col_;
  Out* out_;
  Weights held_[kHeldGroups];
};

TM_PORTABLE int expand_items(const TargetRange& targets, int target) {
  return ceil_div(targets.columns[target + 1] - targets.columns[target], kItemCols);
}

// An item is some columns of a target.
template <class T, class Out>
__device__ void expand_item(const Expand& op, const AdapterTile& tile, int item) {
  // Rows past the tile's last hold anything, and their sums are dropped.
  extern __shared__ __align__(16) GroupRanks scaled_ranks[];
  const LowRank& low = op.low;
  const int thread = static_cast<int>(threadIdx.x);
  int target = 0;
  while (item >= expand_items(low.targets, target)) item -= expand_items(low.targets, target++);
  const ExpandColumns<T, Out> columns(op, tile, target, item * kItemCols + thread);
  const int ranks = columns.header().groups * kRankGroup;
  if (ranks == 0) return;
  wait_for_previous_kernel();

  typename ExpandColumns<T, Out>::Sums sums = {};
  columns.read(0, sums);
  __syncthreads();  // the last item's ranks have been read
  for (int i = thread; i < tile.rows * ranks; i += kLoraThreads) {
    const int row = i / ranks;
    const int rank = i % ranks;
    const float* first = low.ranks_of(0, tile.first_row + row, target) + rank;
    const std::int64_t split_stride = low.rows * low.ranks.stride;
    float sum = 0;
#pragma unroll 1
    for (int split = 0; split < low.splits; split += kSplitLoads) {
#pragma unroll
      for (int j = split; j < split + kSplitLoads; ++j) {
        sum += j < low.splits ? first[j * split_stride] : 0.0F;
      }
    }
    scaled_ranks[rank / kRankGroup * kTileRows + row][rank % kRankGroup] =
        columns.header().scale * sum;
  }
  __syncthreads();
#pragma unroll 1
  for (int row = 0; row < tile.rows; row += kExpandRows) {
    columns.add(scaled_ranks + row, sums);
    columns.write(row, sums);
    columns.read(row + kExpandRows, sums);
  }
}

template <class T, class Out>
__global__ void __launch_bounds__(kLoraThreads, kBlocksPerSm)
    expand_kernel(const __grid_constant__ Expand op, int items) {
  for_each_item(op.low, items,
                [&](const AdapterTile& tile, int item) { expand_item<T, Out>(op, tile, item); });
}

LaunchShape shape_for(const LowRank& low, int items, const CudaStream& stream) {
  return {.blocks = dim3(std::min(low.tile_count * items, kBlocksPerSm * stream.gpu().sms)),
          .threads = kLoraThreads,
          .pdl = true};
}

void launch_shrink(const Shrink& op, bool x_is_final, CudaStream& stream) {
  with_half_type(op.low.dtype, Shrink::kName, [&]<class T>(T) {
    launch(shrink_kernel<T>, shape_for(op.low, shrink_items(op.low), stream), stream, op,
           x_is_final);
  });
}

}  // namespace

void run_cuda(const PlanAdapters& op, CudaStream& stream) {
  launch(plan_adapters_kernel, {.blocks = 1, .threads = kPlanThreads}, stream, op);
  launch(publish_tiles_kernel, {.blocks = 1, .threads = 32}, stream);
}

void run_cuda(const Shrink& op, CudaStream& stream) {
  validate(op);
  if (op.token_ids == nullptr) return launch_shrink(op, false, stream);
  with_half_type(op.low.dtype, Shrink::kName, [&]<class T>(T) {
    launch(look_up_kernel<T>,
           {.blocks = dim3(op.low.tile_count), .threads = kLoraThreads, .pdl = true}, stream, op);
  });
}

void run_cuda(const GemmAndShrink& op, CudaStream& stream) {
  validate(op.shrink);
  const bool beside = linear::try_sharing_gemm(op.gemm, stream);
  launch_shrink(op.shrink, beside, stream);
  if (!beside) run_cuda(op.gemm, stream);
}

void run_cuda(const Expand& op, CudaStream& stream) {
  validate(op);
  const TargetRange& targets = op.low.targets;
  const bool wide = op.out.dtype == DType::kF32;
  require(wide || op.out.dtype == op.low.dtype, "lora_expand: out is {}, and the weights are {}",
          name_of(op.out.dtype), name_of(op.low.dtype));
  int items = 0;
  for (int target = 0; target < targets.count; ++target) items += expand_items(targets, target);
  LaunchShape shape = shape_for(op.low, items, stream);
  shape.shared = op.low.groups * kTileRows * static_cast<int>(sizeof(GroupRanks));
  with_half_type(op.low.dtype, Expand::kName, [&]<class T>(T) {
    launch(wide ? expand_kernel<T, float> : expand_kernel<T, T>, shape, stream, op, items);
  });
}

}  // namespace tokenmill
