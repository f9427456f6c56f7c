// A block takes 16 heads of the rows in its share (see plan.h). Lines come 32 at a time,
// and are read from memory once for all those heads, as keys and as values. The warps share the
// work by columns: each has a quarter of every score, and after they have added those up, a quarter
// of the output. Narrower lines are padded with zeros. Lines from an FP8 cache all land in the
// second buffer, and are widened into the first.

#include <numbers>

#include "kernels/attention/cuda/softmax.cuh"
#include "kernels/common/cuda/discard.cuh"
#include "kernels/common/cuda/launch.cuh"
#include "kernels/mla/cuda/fp8_line.cuh"
#include "kernels/mla/cuda/plan.h"
#include "kernels/mla/mla.h"

namespace tokenmill {
namespace latent {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = 32 * kWarps;
constexpr int kLinesPerCopy = kThreads / 8;  // eight lanes copy a line
constexpr int kLineValues = kMaxLatentRank + kMaxLatentRopeDim;
constexpr int kLineStride =
    2 * kLineValues + 16;  // bytes; the padding spreads lines over the banks
constexpr int kKeyCols = kLineValues / kWarps;
constexpr int kValueCols = kMaxLatentRank / kWarps;

struct AttendShared {
  std::byte lines[2][kLines][kLineStride];
  float4 scores[kWarps][kLines / 8][32];
};

// Which shares have a row's tiles. On a deterministic stream the first has them all.
struct Parts {
  int first_tile;  // in the line
  int tiles;
  int first_share;
  int count;

  __device__ Parts(const Plan& plan, int row, int quota, bool splits)
      : first_tile(plan.row_begins[row] + kSetUpTiles),
        tiles(plan.row_begins[row + 1] - first_tile),
        first_share(first_tile / quota),
        count(splits && tiles > 2 ? (first_tile + tiles - 1) / quota - first_share + 1 : 1) {}

  // A part's unscaled sums, then its largest score and its mass. A share has at most two parts: one
  // that continues a row, and one that begins a row.
  __device__ float* partial(const AttendAbsorbed& op, int part, int head) const {
    const int slot = 2 * (first_share + part) + (part == 0 ? 1 : 0);
    return static_cast<float*>(op.partials.data) +
           (slot * op.shape.heads + head) * op.partials.stride;
  }
};

// A lane holds heads lane / 4 and 8 more. Scores are in powers of 2.
template <class T, bool kFp8>
class AttendBlock {
 public:
  __device__ AttendBlock(const AttendAbsorbed& op, AttendShared& shared, int row, int first_head,
                         bool read_once)
      : op_(op),
        shared_(shared),
        row_(row),
        first_head_(first_head),
        line_bytes_((kFp8 ? 1 : 2) * op.shape.rank + 2 * op.shape.rope_dim),
        policy_(ptx::cache_policy(read_once)) {}

  __device__ void attend(int first, int end) {
    const BatchSpan& span = op_.batch.spans[op_.batch.row_spans[row_]];
    find_lines(span, first, end);
    if (first + kLines > span.start) wait_for_previous_kernel();  // which writes the newest
    __syncthreads();  // every warp has done with the block's last row
    load_lines(first, end, kFp8 ? 1 : 0);
    find_lines(span, first + kLines, end);
    wait_for_previous_kernel();
    release_next_kernel();
    load_queries();
#pragma unroll 1
    for (int cache_index = first, buffer = 0; cache_index < end;
         cache_index += kLines, buffer ^= kFp8 ? 0 : 1) {
      ptx::wait_for_copies<0>();
      __syncthreads();  // these lines have landed, and every warp has done with the last
      if constexpr (kFp8) widen_lines();
      if (cache_index + kLines < end) load_lines(cache_index + kLines, end, buffer ^ 1);
      find_lines(span, cache_index + 2 * kLines, end);
      if constexpr (kFp8) __syncthreads();
      const std::uint32_t lines = ptx::shared_address(shared_.lines[buffer]);
      float scores[kLines / 8][4];
      score(lines, scores);
      soften(scores, end - cache_index);
      add_values(lines, scores);
    }
    for (float& mass : mass_) mass = quad_sum(mass);
  }

  // To the output if the row has one part.
  __device__ void store(const Parts& parts, int part) const {
    const bool whole = parts.count == 1;
    const MlaShape& shape = op_.shape;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int head = first_head_ + lane() / 4 + 8 * h;
      if (head >= shape.heads) continue;
      float* partial = whole ? nullptr : parts.partial(op_, part, head);
      T* out = op_.out.template at<T>(row_, head * shape.rank);
      const float inverse = 1 / mass_[h];
#pragma unroll
      for (int j = 0; j < kValueCols / 8; ++j) {
        const int col = warp() * kValueCols + 8 * j + lane() % 4 * 2;
        const float2 pair{sums_[j][2 * h], sums_[j][2 * h + 1]};
        if (col >= shape.rank) continue;
        if (whole) {
          *reinterpret_cast<std::uint32_t*>(out + col) =
              ptx::pack<T>(pair.x * inverse, pair.y * inverse);
        } else {
          *reinterpret_cast<float2*>(partial + col) = pair;
        }
      }
      if (!whole && warp() == 0 && lane() % 4 == 0) {
        *reinterpret_cast<float2*>(partial + shape.rank) = {largest_[h], mass_[h]};
      }
    }
  }

 private:
  static constexpr int kMostLineBytes = 2 * kLineValues - (kFp8 ? kMaxLatentRank : 0);

  __device__ static int lane() { return threadIdx.x % 32; }
  __device__ static int warp() { return threadIdx.x / 32; }

  // A turn ahead of `load_lines`, so that no copy waits for the page table.
  __device__ void find_lines(const BatchSpan& span, int first, int end) {
#pragma unroll
    for (int i = 0; i < kLines; i += kLinesPerCopy) {
      const int cache_index = min(first + i + static_cast<int>(threadIdx.x) / 8, end - 1);
      next_lines_[i / kLinesPerCopy] = op_.cache.line(op_.batch, span, line_bytes_, cache_index);
    }
  }

  // Lines from `end` on are zeros, whatever the cache holds.
  __device__ void load_lines(int first, int end, int buffer) const {
#pragma unroll
    for (int i = 0; i < kLines; i += kLinesPerCopy) {
      const int line = i + threadIdx.x / 8;
      const std::byte* from = next_lines_[i / kLinesPerCopy];
      const std::uint32_t to = ptx::shared_address(shared_.lines[buffer][line]);
#pragma unroll
      for (int j = 0; j < kMostLineBytes; j += 128) {
        const int byte = j + threadIdx.x % 8 * 16;
        const bool real = byte < line_bytes_ && first + line < end;
        asm volatile(
            "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(to + byte),
            "l"(from + (real ? byte : 0)), "r"(real ? 16 : 0), "l"(policy_)
            : "memory");
      }
    }
    ptx::commit_copies();
  }

  // A thread takes the chunks that it loaded, so it may load over them at once.
  __device__ void widen_lines() const {
#pragma unroll
    for (int i = 0; i < kLines; i += kLinesPerCopy) {
      const int line = i + threadIdx.x / 8;
      const auto* from = reinterpret_cast<const uint4*>(shared_.lines[1][line]);
      auto* to = reinterpret_cast<uint4*>(shared_.lines[0][line]);
      uint4 chunks[kMostLineBytes / 128];
#pragma unroll
      for (int j = 0; j < kMostLineBytes / 128; ++j) chunks[j] = from[8 * j + threadIdx.x % 8];
#pragma unroll
      for (int j = 0; j < kMostLineBytes / 128; ++j) {
        widen_chunk<T>(chunks[j], 8 * j + threadIdx.x % 8, op_.shape.rank, op_.cache.fp8_scale, to);
      }
#pragma unroll 1
      for (int j = (kMostLineBytes + op_.shape.rank) / 16 + threadIdx.x % 8; j < kLineValues / 8;
           j += 8) {
        to[j] = {};
      }
    }
  }

  __device__ void load_queries() {
    const int width = op_.shape.line();
    const T* queries = op_.queries.template at<T>(row_);
#pragma unroll
    for (int k = 0; k < kKeyCols / 16; ++k) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int head = first_head_ + lane() / 4 + i % 2 * 8;
        const int col = warp() * kKeyCols + 16 * k + i / 2 * 8 + lane() % 4 * 2;
        queries_[k][i] = head < op_.shape.heads && col < width
                             ? *reinterpret_cast<const std::uint32_t*>(queries + head * width + col)
                             : 0;
      }
    }
  }

  // Every warp ends with the same bits.
  __device__ void score(std::uint32_t lines, float (&scores)[kLines / 8][4]) const {
    float own[kLines / 8][4] = {};
#pragma unroll
    for (int k = 0; k < kKeyCols / 16; ++k) {
#pragma unroll
      for (int n = 0; n < kLines; n += 16) {
        std::uint32_t keys[4];
        ptx::load_fragments(keys, lines + (n + lane() / 16 * 8 + lane() % 8) * kLineStride +
                                      2 * (warp() * kKeyCols + 16 * k + lane() / 8 % 2 * 8));
        ptx::mma<T>(own[n / 8], queries_[k], keys[0], keys[1]);
        ptx::mma<T>(own[n / 8 + 1], queries_[k], keys[2], keys[3]);
      }
    }
#pragma unroll
    for (int j = 0; j < kLines / 8; ++j) {
      shared_.scores[warp()][j][lane()] = {own[j][0], own[j][1], own[j][2], own[j][3]};
    }
    __syncthreads();
#pragma unroll
    for (int j = 0; j < kLines / 8; ++j) {
      scores[j][0] = scores[j][1] = scores[j][2] = scores[j][3] = 0;
#pragma unroll
      for (int other = 0; other < kWarps; ++other) {
        const float4 part = shared_.scores[other][j][lane()];
        scores[j][0] += part.x;
        scores[j][1] += part.y;
        scores[j][2] += part.z;
        scores[j][3] += part.w;
      }
    }
  }

  // Turns the first `real` scores into weights and the rest into zeros, and rescales the past.
  __device__ void soften(float (&scores)[kLines / 8][4], int real) {
    const float scale = op_.softmax_scale * std::numbers::log2e_v<float>;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      float largest = largest_[h];
#pragma unroll
      for (int i = 0; i < kLines / 4; ++i) {
        float& score = scores[i / 2][2 * h + i % 2];
        score = i / 2 * 8 + lane() % 4 * 2 + i % 2 < real ? score * scale : -INFINITY;
        largest = fmaxf(largest, score);
      }
      largest = quad_max(largest);
      const float fade = ptx::fast_exp2(largest_[h] - largest);
      largest_[h] = largest;
      mass_[h] *= fade;
#pragma unroll
      for (int i = 0; i < kLines / 4; ++i) {
        float& score = scores[i / 2][2 * h + i % 2];
        score = ptx::fast_exp2(score - largest);
        mass_[h] += score;
      }
#pragma unroll
      for (auto& sums : sums_) {
        sums[2 * h] *= fade;
        sums[2 * h + 1] *= fade;
      }
    }
  }

  __device__ void add_values(std::uint32_t lines, const float (&weights)[kLines / 8][4]) {
#pragma unroll
    for (int k = 0; k < kLines; k += 16) {
      std::uint32_t a[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float(&four)[4] = weights[k / 8 + i / 2];
        a[i] = ptx::pack<T>(four[i % 2 * 2], four[i % 2 * 2 + 1]);
      }
#pragma unroll
      for (int n = 0; n < kValueCols; n += 16) {
        std::uint32_t values[4];
        ptx::load_fragments<true>(values, lines + (k + lane() % 16) * kLineStride +
                                              2 * (warp() * kValueCols + n + lane() / 16 * 8));
        ptx::mma<T>(sums_[n / 8], a, values[0], values[1]);
        ptx::mma<T>(sums_[n / 8 + 1], a, values[2], values[3]);
      }
    }
  }

  const AttendAbsorbed& op_;
  AttendShared& shared_;
  int row_;
  int first_head_;
  int line_bytes_;
  std::uint64_t policy_;
  const std::byte* next_lines_[kLines / kLinesPerCopy];
  std::uint32_t queries_[kKeyCols / 16][4];
  float sums_[kValueCols / 8][4] = {};
  float largest_[2] = {-INFINITY, -INFINITY};
  float mass_[2] = {};  // until the end, only this lane's share
};

template <class T, bool kFp8>
__global__ void __launch_bounds__(kThreads, 2)
    attend_absorbed_kernel(const __grid_constant__ AttendAbsorbed op, Plan plan, bool splits) {
  extern __shared__ __align__(16) std::byte attend_shared[];
  const int share = blockIdx.y;
  const int quota = plan.header->quota;
#pragma unroll 1
  for (int row = plan.header->first_rows[share];
       row < op.out.rows && plan.row_begins[row] < (share + 1) * quota; ++row) {
    const Parts parts(plan, row, quota, splits);
    const int part = share - parts.first_share;
    if (parts.tiles <= 0 || part < 0 || part >= parts.count) continue;
    const int cache_index = op.batch.cache_index[row];
    const int oldest = op.shape.visibility.begin(cache_index);
    const auto position_at = [&](int at) {
      return oldest + (at * quota - parts.first_tile) * kLines;
    };
    AttendBlock<T, kFp8> block(op, *reinterpret_cast<AttendShared*>(attend_shared), row,
                               blockIdx.x * kHeads, /*read_once=*/splits && gridDim.x == 1);
    block.attend(part == 0 ? oldest : position_at(share),
                 part + 1 == parts.count ? Visibility::end(cache_index) : position_at(share + 1));
    block.store(parts, part);
  }
  // The end of this kernel must imply the end of the one ahead.
  if (share == 0) wait_for_previous_kernel();
}

// A block has some heads of a row; a thread sums four columns of each over the parts, in their
// order.
template <int kInFlight, int kBlockHeads>
__global__ void __launch_bounds__(kThreads)
    merge_parts_kernel(const __grid_constant__ AttendAbsorbed op, Plan plan) {
  release_next_kernel();
  const int row = blockIdx.x;
  const int rank = op.shape.rank;
  const Parts parts(plan, row, plan.header->quota, true);
  const int col = min(4 * static_cast<int>(threadIdx.x), rank - 4);
  if (parts.count > 1 || row == 0) wait_for_previous_kernel();
  if (parts.count == 1) return;
  const auto head_of = [&](int i) { return min(blockIdx.y * kBlockHeads + i, op.shape.heads - 1); };
  float4 merged[kBlockHeads];
  const auto merge = [&](int count) {
#pragma unroll
    for (int i = 0; i < kBlockHeads; ++i) {
      const auto row_of = [&](int part) { return parts.partial(op, part, head_of(i)); };
      merged[i] = attention::merge_parts<kInFlight>(count, rank, col, row_of).finish(1);
    }
  };
  // A constant count leaves no loop, so the loads of all heads are on their way at once.
  kBlockHeads > 1 && parts.count == kInFlight ? merge(kInFlight) : merge(parts.count);
#pragma unroll
  for (int i = 0; i < kBlockHeads; ++i) {
    ptx::store_4(op.out.at(row, head_of(i) * rank), col, op.out.dtype, merged[i]);
  }
  if (kBlockHeads == 1) return;  // with few rows, discarding takes longer than it saves
  __syncthreads();
  const int first_head = blockIdx.y * kBlockHeads;
  for (int i = threadIdx.x / 32; i < parts.count * kBlockHeads; i += kWarps) {
    const int head = first_head + i % kBlockHeads;
    if (head < op.shape.heads)
      discard_bytes(parts.partial(op, i / kBlockHeads, head),
                    4 * static_cast<int>(op.partials.cols));
  }
}

}  // namespace
}  // namespace latent

void run_cuda(const AttendAbsorbed& op, CudaStream& stream) {
  using namespace latent;
  validate(op);
  if (op.out.rows == 0) return;
  const Plan plan(op.plan, op.batch.rows);
  const bool splits = !stream.deterministic();
  with_half_type(op.out.dtype, AttendAbsorbed::kName, [&]<class T>(T) {
    launch(op.cache.fp8() ? attend_absorbed_kernel<T, true> : attend_absorbed_kernel<T, false>,
           {.blocks = dim3(ceil_div(op.shape.heads, kHeads), share_count(op.shape, stream.gpu())),
            .threads = kThreads,
            .shared = sizeof(AttendShared),
            .pdl = true},
           stream, op, plan, splits);
  });
  if (!splits) return;
  const auto merge = [&](auto kernel, int block_heads) {
    launch(kernel,
           {.blocks = dim3(op.out.rows, ceil_div(op.shape.heads, block_heads)),
            .threads = kThreads,
            .pdl = true},
           stream, op, plan);
  };
  // The more rows, the fewer parts each has, and the more of them an SM must have in hand.
  if (op.out.rows <= 16) return merge(merge_parts_kernel<12, 1>, 1);
  if (op.out.rows < share_count(op.shape, stream.gpu())) return merge(merge_parts_kernel<3, 1>, 1);
  merge(merge_parts_kernel<2, 4>, 4);
}

}  // namespace tokenmill
