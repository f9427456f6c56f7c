// A block takes one update at a time. First each warp sums whole ranks into shared memory, and then
// each thread adds them to whole values, so no result depends on the order in which anything runs.

#include "kernels/lora/row_lora.h"

#include "kernels/common/cuda/values.cuh"
#include "kernels/common/cuda/warp.cuh"

namespace tokenmill {
namespace {

constexpr int kRowUpdateThreads = 256;
constexpr int kRowUpdateWarps = kRowUpdateThreads / 32;
// Most updates of a large step may have nothing to do, and a loop passes them faster than blocks
// do.
constexpr int kMostRowUpdateBlocks = 8192;

// This lane's part of one rank: down * wide, or narrow * up.
template <class T>
__device__ float lane_of_rank(const AdapterTables& tables, const RowUpdate& update, int rank) {
  const int lane = static_cast<int>(threadIdx.x) % 32;
  const AdapterEntry::RankGroup group = update.entry->group(rank / kRankGroup);
  float sum = 0;
  if (update.form == RowUpdate::Form::kTransposed) {
    const T* up = tables.at<T>(group.up) + update.first_output * kRankGroup + rank % kRankGroup;
    const auto* narrow = static_cast<const T*>(update.narrow.data);
    for (int i = lane; i < update.narrow.cols; i += 32) {
      sum += static_cast<float>(narrow[i]) * static_cast<float>(up[i * kRankGroup]);
    }
    return sum;
  }
  const auto inputs = static_cast<int>(update.wide.cols);
  const T* down = tables.at<T>(group.down) + rank % kRankGroup * inputs;
  const auto* wide = static_cast<const T*>(update.wide.data);
#pragma unroll 4
  for (int first = lane * 8; first < inputs; first += 32 * 8) {
    float weights[8];
    float values[8];
    linear::unpack(linear::read_packed<8>(down + first), weights);
    linear::unpack(linear::read_packed<8>(wide + first), values);
#pragma unroll
    for (int i = 0; i < 8; ++i) sum += weights[i] * values[i];
  }
  return sum;
}

template <class T>
__device__ void add_to_wide(const AdapterTables& tables, const RowUpdate& update,
                            const float* ranks) {
  const auto inputs = static_cast<int>(update.wide.cols);
  auto* wide = static_cast<T*>(update.wide.data);
  const int groups = update.entry->groups;
  for (int col = static_cast<int>(threadIdx.x); col < inputs; col += kRowUpdateThreads) {
    auto sum = static_cast<float>(wide[col]);
    for (int group = 0; group < groups; ++group) {
      const T* down = tables.at<T>(update.entry->group(group).down) + col;
#pragma unroll
      for (int i = 0; i < kRankGroup; ++i) {
        sum += ranks[group * kRankGroup + i] * static_cast<float>(down[i * inputs]);
      }
    }
    wide[col] = T(sum);
  }
}

// With no groups, it only applies the gains.
template <class T>
__device__ void add_to_narrow(const AdapterTables& tables, const RowUpdate& update,
                              const float* ranks, int groups) {
  auto* narrow = static_cast<T*>(update.narrow.data);
  const std::uint32_t gains = update.entry->gains;
  for (int col = static_cast<int>(threadIdx.x); col < update.narrow.cols;
       col += kRowUpdateThreads) {
    const int output = update.first_output + col;
    auto sum = static_cast<float>(narrow[col]);
    for (int group = 0; group < groups; ++group) {
      const T* weights = tables.at<T>(update.entry->group(group).up) + output * kRankGroup;
      float up[kRankGroup];
      linear::unpack(linear::read_packed<kRankGroup>(weights), up);
#pragma unroll
      for (int i = 0; i < kRankGroup; ++i) sum += ranks[group * kRankGroup + i] * up[i];
    }
    if (gains != AdapterEntry::kNoGains) sum *= tables.at<float>(gains)[output];
    narrow[col] = T(sum);
  }
}

template <class T, class Op>
__global__ void __launch_bounds__(kRowUpdateThreads, 2)
    row_updates_kernel(const __grid_constant__ Op op) {
  __shared__ float ranks[kMaxAdapterRank];
  for (int index = static_cast<int>(blockIdx.x); index < op.updates();
       index += static_cast<int>(gridDim.x)) {
    const RowUpdate update = op.update(index);  // the same in every thread
    if (update.entry == nullptr) continue;
    const int groups = update.form == RowUpdate::Form::kGains ? 0 : update.entry->groups;
    for (int rank = static_cast<int>(threadIdx.x) / 32; rank < groups * kRankGroup;
         rank += kRowUpdateWarps) {
      const float sum = lane_sum(lane_of_rank<T>(op.tables, update, rank));
      if (threadIdx.x % 32 == 0) ranks[rank] = update.entry->scale * sum;
    }
    __syncthreads();
    if (update.form == RowUpdate::Form::kTransposed) {
      add_to_wide<T>(op.tables, update, ranks);
    } else {
      add_to_narrow<T>(op.tables, update, ranks, groups);
    }
    __syncthreads();
  }
}

// `wide` is the first of the vectors that are read eight values at a time, `step` values apart.
template <class Op>
void launch_row_updates(const Op& op, const Matrix& wide, std::int64_t step, CudaStream& stream) {
  validate(op);
  require(has_aligned_rows(wide) && step % 8 == 0, "{}: rows must start at multiples of 16 bytes",
          Op::kName);
  const dim3 blocks(std::min(op.updates(), kMostRowUpdateBlocks));
  with_half_type(wide.dtype, Op::kName, [&]<class T>(T) {
    launch(row_updates_kernel<T, Op>, {.blocks = blocks, .threads = kRowUpdateThreads}, stream, op);
  });
}

}  // namespace

void run_cuda(const AdaptExperts& op, CudaStream& stream) {
  launch_row_updates(op, op.x, 0, stream);
}

void run_cuda(const AdaptHeads& op, CudaStream& stream) {
  launch_row_updates(op, op.wide.first, op.wide.step, stream);
}

}  // namespace tokenmill
