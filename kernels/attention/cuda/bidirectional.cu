// FlashAttention-2 on mma.sync, for every GPU from sm_80. A block takes 64 queries of one segment
// and head, 16 to a warp, and walks the keys that they see in tiles of 64. While it multiplies a
// tile's keys it fetches that tile's values, and while it multiplies those, the next keys.

#include "kernels/attention/bidirectional.h"

#include <algorithm>

#include "kernels/attention/cuda/bidirectional_launch.h"
#include "kernels/common/cuda/values.cuh"
#include "kernels/common/cuda/warp.cuh"

namespace tokenmill {
namespace {

constexpr int kQueryTileRows = 64;  // of queries, and of keys
constexpr int kBlockThreads = 128;
constexpr int kMostRotateThreads = 512;
constexpr float kLog2E = 1.44269504F;

// 64 rows of a head in shared memory. The 16 bytes after each put any eight rows in different
// banks.
template <class T, int kDim>
struct alignas(16) HeadTile {
  T rows[kQueryTileRows][kDim + 8];

  // Starts the copy of a segment's tokens from `first` on. What lies past the end of the segment or
  // of the head becomes zeros, so no other segment's NaN can get in.
  __device__ void fetch(const BidirectionalAttention& op, const BatchSpan& span, int column,
                        int first) {
    constexpr int kPieces = kDim / 8;
    const T* head = op.qkv.at<T>(span.first_row, column);
#pragma unroll
    for (int i = 0; i < kQueryTileRows * kPieces / kBlockThreads; ++i) {
      const int piece = i * kBlockThreads + static_cast<int>(threadIdx.x);
      const int row = piece / kPieces;
      const int channel = piece % kPieces * 8;
      const bool real = first + row < span.tokens && channel < op.head_dim;
      ptx::copy_16(ptx::shared_address(&rows[row][channel]),
                   real ? head + (first + row) * op.qkv.stride + channel : head, real);
    }
    ptx::commit_copies();
  }

  // The 16 x 16 values from (row, channel) on, as four 8 x 8 matrices: the upper left, the lower
  // left, the upper right and the lower right.
  template <bool kTransposed>
  __device__ void load(std::uint32_t (&words)[4], int row, int channel) const {
    const int lane = static_cast<int>(threadIdx.x) % 32;
    ptx::load_fragments<kTransposed>(
        words, ptx::shared_address(&rows[row + lane % 16][channel + lane / 16 * 8]));
  }
};

TM_PORTABLE bool has_single_tiles(const Batch& batch) {
  return batch.max_span_tokens <= kQueryTileRows;
}

// The tiles of queries are numbered without a plan: those of span i start here, which leaves room
// for all of them, and a few numbers unused. Spans' first rows ascend, also in the padding.
__device__ int first_tile_of(const Batch& batch, int span) {
  return has_single_tiles(batch) ? span : batch.spans[span].first_row / kQueryTileRows + span;
}

__device__ int span_of_tile(const Batch& batch, int tile) {
  if (has_single_tiles(batch)) return tile;
  int span = 0;
  for (int beyond = batch.span_count; beyond - span > 1;) {
    const int middle = (span + beyond) / 2;
    if (first_tile_of(batch, middle) <= tile) {
      span = middle;
    } else {
      beyond = middle;
    }
  }
  return span;
}

// In a fragment of 16 x 8 sums, element e of lane l is at row l / 4 + e / 2 * 8 and at column
// l % 4 * 2 + e % 2. So a thread has two queries, and `half`, e / 2, says which.
template <class T, int kDim>
__global__ void __launch_bounds__(kBlockThreads, kDim <= 32   ? 4
                                                 : kDim <= 64 ? 3
                                                              : 2)
    bidirectional_kernel(const __grid_constant__ BidirectionalAttention op) {
  __shared__ HeadTile<T, kDim> keys;
  __shared__ HeadTile<T, kDim> values;  // at first, the queries
  __shared__ float bias[2 * RelativeBias::kReach + 1];

  release_next_kernel();
  wait_for_previous_kernel();
  const int tile = static_cast<int>(blockIdx.x);
  const int head = static_cast<int>(blockIdx.y);
  const int index = span_of_tile(op.batch, tile);
  const BatchSpan span = op.batch.spans[index];
  const int first_query = (tile - first_tile_of(op.batch, index)) * kQueryTileRows;
  if (first_query < 0 || first_query >= span.tokens) return;
  const int first_key = op.first_key(first_query);
  const int end_key = op.end_key(min(first_query + kQueryTileRows, span.tokens) - 1, span.tokens);
  const int lane = static_cast<int>(threadIdx.x) % 32;
  const int warp_row = static_cast<int>(threadIdx.x) / 32 * 16;
  const int query = first_query + warp_row + lane / 4;  // and the one 8 rows below

  values.fetch(op, span, head * op.head_dim, first_query);
  keys.fetch(op, span, op.key_column(head), first_key);
  const bool has_bias = op.bias.table.present();
  for (int i = threadIdx.x; has_bias && i <= 2 * RelativeBias::kReach; i += kBlockThreads) {
    bias[i] = op.bias.value(head, i) * kLog2E;
  }
  ptx::wait_for_copies<1>();
  __syncthreads();
  std::uint32_t queries[kDim / 16][4];
#pragma unroll
  for (int c = 0; c < kDim / 16; ++c) values.template load<false>(queries[c], warp_row, 16 * c);

  const float scale = op.softmax_scale * kLog2E;
  float sums[kDim / 8][4] = {};
  float most[2] = {-INFINITY, -INFINITY};
  float total[2] = {};  // of this thread's own columns
  for (int at = first_key; at < end_key; at += kQueryTileRows) {
    ptx::wait_for_copies<0>();
    __syncthreads();  // the keys have landed, and nobody reads `values` any more
    values.fetch(op, span, op.value_column(head), at);

    float scores[kQueryTileRows / 8][4] = {};
#pragma unroll
    for (int k = 0; k < kQueryTileRows / 16; ++k) {
#pragma unroll
      for (int c = 0; c < kDim / 16; ++c) {
        std::uint32_t words[4];
        keys.template load<false>(words, 16 * k, 16 * c);
        ptx::mma<T>(scores[2 * k], queries[c], words[0], words[2]);
        ptx::mma<T>(scores[2 * k + 1], queries[c], words[1], words[3]);
      }
    }
    ptx::wait_for_copies<0>();
    __syncthreads();  // the values have landed, and nobody reads `keys` any more
    if (at + kQueryTileRows < end_key)
      keys.fetch(op, span, op.key_column(head), at + kQueryTileRows);

    if (first_query + warp_row >= span.tokens) continue;  // the warp only helps to fetch

    const bool plain = !has_bias && op.window == 0 && at + kQueryTileRows <= span.tokens;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int own = query + 8 * half;
      const int begin = op.first_key(own);
      const int end = op.end_key(own, span.tokens);
      float largest = most[half];
#pragma unroll
      for (int i = 0; i < kQueryTileRows / 4; ++i) {
        float& score = scores[i / 2][2 * half + i % 2];
        score *= scale;
        if (!plain) {
          const int key = at + i / 2 * 8 + lane % 4 * 2 + i % 2;
          if (has_bias) score += bias[RelativeBias::index_of(key - own)];
          if (key < begin || key >= end) score = -INFINITY;
        }
        largest = fmaxf(largest, score);
      }
      largest = quad_max(largest);
      const float base = largest == -INFINITY ? 0 : largest;  // it has seen no key yet
      const float shrink = ptx::fast_exp2(most[half] - base);
      most[half] = largest;
      total[half] *= shrink;
#pragma unroll
      for (int i = 0; i < kDim / 4; ++i) sums[i / 2][2 * half + i % 2] *= shrink;
#pragma unroll
      for (int i = 0; i < kQueryTileRows / 4; ++i) {
        float& score = scores[i / 2][2 * half + i % 2];
        score = ptx::fast_exp2(score - base);
        total[half] += score;
      }
    }

#pragma unroll
    for (int k = 0; k < kQueryTileRows / 16; ++k) {
      const float(&left)[4] = scores[2 * k];
      const float(&right)[4] = scores[2 * k + 1];
      const std::uint32_t weights[4] = {
          ptx::pack<T>(left[0], left[1]), ptx::pack<T>(left[2], left[3]),
          ptx::pack<T>(right[0], right[1]), ptx::pack<T>(right[2], right[3])};
#pragma unroll
      for (int c = 0; c < kDim / 16; ++c) {
        std::uint32_t words[4];
        values.template load<true>(words, 16 * k, 16 * c);
        ptx::mma<T>(sums[2 * c], weights, words[0], words[1]);
        ptx::mma<T>(sums[2 * c + 1], weights, words[2], words[3]);
      }
    }
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float inverse = 1 / quad_sum(total[half]);
    const int own = query + 8 * half;
#pragma unroll
    for (int c = 0; c < kDim / 8; ++c) {
      if (own >= span.tokens || 8 * c >= op.head_dim) continue;
      *op.out.at<std::uint32_t>(span.first_row + own, head * op.head_dim + 8 * c + lane % 4 * 2) =
          ptx::pack<T>(sums[c][2 * half] * inverse, sums[c][2 * half + 1] * inverse);
    }
  }
}

// A thread has `kPairs` pairs of a head that follow one another, and a block has part of a row. If
// there are several, their first elements are neighbours, and so are their second ones.
template <class T, int kPairs>
__global__ void __launch_bounds__(kMostRotateThreads)
    rotate_heads_kernel(const __grid_constant__ RotateHeads op) {
  release_next_kernel();
  const int row = static_cast<int>(blockIdx.x);
  const int index = static_cast<int>(blockIdx.y * blockDim.x + threadIdx.x) * kPairs;
  const int column = index / op.pairs() * op.head_dim;
  const int pair = index % op.pairs();
  T* first = op.values.at<T>(row, column + op.first_of(pair));
  T* second = op.values.at<T>(row, column + op.second_of(pair));
  const float* angles = op.angles.at<float>(row, pair);
  wait_for_previous_kernel();
  if (column >= op.values.cols) return;
  const bool live = op.batch.row_spans[row] >= 0;
  if constexpr (kPairs == 1) {
    const float x = *first;
    const float y = *second;
    if (!live) return;
    *first = x * angles[0] - y * angles[op.pairs()];
    *second = y * angles[0] + x * angles[op.pairs()];
  } else {
    float x[kPairs], y[kPairs], cosines[kPairs], sines[kPairs];
    linear::unpack(linear::read_packed<kPairs>(first), x);
    linear::unpack(linear::read_packed<kPairs>(second), y);
    linear::unpack(linear::read_packed<kPairs>(angles), cosines);
    linear::unpack(linear::read_packed<kPairs>(angles + op.pairs()), sines);
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const float turned = x[i] * cosines[i] - y[i] * sines[i];
      y[i] = y[i] * cosines[i] + x[i] * sines[i];
      x[i] = turned;
    }
    if (!live) return;
    linear::write_packed(linear::pack<T>(x), first);
    linear::write_packed(linear::pack<T>(y), second);
  }
}

}  // namespace

void run_cuda(const BidirectionalAttention& op, CudaStream& stream) {
  validate(op);
  if (op.batch.span_count == 0) return;
  // Short segments would leave most of Hopper's larger tiles empty.
  const bool short_segments = has_single_tiles(op.batch) && !stream.deterministic();
  if (stream.gpu().wgmma && !op.bias.table.present() && !short_segments) {
    return attention::launch_segments(op, stream);
  }
  with_half_type(op.qkv.dtype, BidirectionalAttention::kName, [&]<class T>(T) {
    auto* kernel = bidirectional_kernel<T, kMaxBidirectionalHeadDim>;
    if (op.head_dim <= 80) kernel = bidirectional_kernel<T, 80>;
    if (op.head_dim <= 64) kernel = bidirectional_kernel<T, 64>;
    if (op.head_dim <= 32) kernel = bidirectional_kernel<T, 32>;
    const int further_tiles = has_single_tiles(op.batch) ? 0 : op.batch.rows / kQueryTileRows;
    const dim3 blocks(op.batch.span_count + further_tiles, op.heads);
    launch(kernel, {.blocks = blocks, .threads = kBlockThreads, .pdl = true}, stream, op);
  });
}

void run_cuda(const RotateHeads& op, CudaStream& stream) {
  const bool in_fours = !op.interleaved && op.pairs() % (op.split ? 8 : 4) == 0 &&
                        op.head_dim % 4 == 0 && has_aligned_rows(op.values) &&
                        has_aligned_rows(op.angles);
  const int count =
      static_cast<int>(op.values.cols) / op.head_dim * op.pairs() / (in_fours ? 4 : 1);
  const int threads = std::clamp(round_up(count, 32), 32, kMostRotateThreads);
  with_half_type(op.values.dtype, RotateHeads::kName, [&]<class T>(T) {
    launch(
        in_fours ? rotate_heads_kernel<T, 4> : rotate_heads_kernel<T, 1>,
        {.blocks = dim3(op.batch.rows, ceil_div(count, threads)), .threads = threads, .pdl = true},
        stream, op);
  });
}

}  // namespace tokenmill
