// The scan of a long span, 16 tokens at a time on tensor cores. A warp keeps 16 rows of one head's
// state in its accumulators from the first token to the last; a block's warps are of one group, and
// share its keys and queries. With c the running sum of log_decay in a chunk, S the state before
// it, and s and t its tokens:
//
//   u[t]   = write[t] v[t] - erase[t] (e^c[t] S k[t] + sum, s < t, of e^(c[t]-c[s]) k[s].k[t] u[s])
//   out[t] = read[t] (e^c[t] S q[t] + sum, s <= t, of e^(c[t]-c[s]) k[s].q[t] u[s]) + skip v[t]
//   S      = e^c[15] S + sum of e^(c[15]-c[s]) u[s] k[s]^T
//
// No exponent is positive. Tokens that pad a chunk are zero, gates included, and change nothing.

#include "kernels/cuda/recurrent/chunk_scan.h"

#include <algorithm>

#include "kernels/cuda/fragments.cuh"
#include "kernels/cuda/recurrent/words.cuh"

namespace tokenmill::recurrent {
namespace {

using attention::copy_16;
using attention::mma;
using attention::pack;
using attention::shared_address;

constexpr int kChunk = 16;
constexpr int kWarpRows = 16;
constexpr int kChunkWarps = 4;
constexpr int kChunkThreads = 32 * kChunkWarps;
constexpr int kChunkRows = kWarpRows * kChunkWarps;
constexpr int kStages = 4;
constexpr int kSpansAtOnce = 16;

// Rows are 16 bytes longer than their values, which spreads them over the banks.
template <int kKeyDim>
struct ChunkInputs {
  std::uint16_t keys[kChunk][kKeyDim + 8];
  std::uint16_t queries[kChunk][kKeyDim + 8];
  std::uint16_t values[kChunk][kChunkRows + 8];
  Gates gates[kChunkWarps][kChunk];
};

template <int kKeyDim>
struct ChunkMemory {
  ChunkInputs<kKeyDim> stages[kStages];
  float links[kChunkWarps][kChunk][kChunk];  // [s][t]: how much of u[s] is taken from u[t]
};

// A span's chunks. One of them ends at the snapshot.
struct Chunks {
  int split;
  int tokens;

  __device__ int before_split() const { return ceil_div(split, kChunk); }
  __device__ int count() const { return before_split() + ceil_div(tokens - split, kChunk); }
  __device__ int first(int chunk) const {
    return chunk < before_split() ? chunk * kChunk : split + (chunk - before_split()) * kChunk;
  }
  __device__ int size(int chunk) const {
    return min(kChunk, (chunk < before_split() ? split : tokens) - first(chunk));
  }
};

// The rows of the state, over all heads, that a block has.
struct BlockRows {
  int group;
  int first;
  int count;  // a multiple of a warp's
};

// Starts the copies of `size` tokens from `row` on, and of zeros for all that does not exist.
template <int kKeyDim>
__device__ void fetch(const Scan& op, const BlockRows& rows, std::int64_t row, int size,
                      ChunkInputs<kKeyDim>& to) {
  const ScanShape& shape = op.shape;
  const int token = threadIdx.x / 8;
  const int col = threadIdx.x % 8 * 8;
  static_assert(kChunkThreads == 8 * kChunk && kChunkRows == 8 * 8);
  const bool live = token < size;
  row += live ? token : 0;
  const std::uint16_t* channels = op.channels.at<std::uint16_t>(row);
#pragma unroll
  for (int first = 0; first < kKeyDim; first += 64) {
    const bool real = live && first + col < shape.key_dim;
    const std::uint16_t* own = channels + rows.group * shape.key_dim + (real ? first + col : 0);
    copy_16(shared_address(&to.keys[token][first + col]), own + shape.first_key(), real);
    copy_16(shared_address(&to.queries[token][first + col]), own + shape.first_query(), real);
  }
  const bool real = live && col < rows.count;
  const int state_row = rows.first + (real ? col : 0);
  copy_16(shared_address(&to.values[token][col]), channels + shape.first_value() + state_row, real);
  if (col % kWarpRows == 0) {
    copy_16(shared_address(&to.gates[col / kWarpRows][token]),
            op.gates + row * shape.heads + state_row / shape.value_dim, real);
  }
}

// Element [j][2 * h + e] of a lane is row `lane / 4 + 8 * h`, column `8 * j + 2 * (lane % 4) + e`.
using Tile = float[2][4];

template <class T>
__device__ void to_operand(const float (&left)[4], const float (&right)[4],
                           std::uint32_t (&words)[4]) {
  words[0] = pack<T>(left[0], left[1]);
  words[1] = pack<T>(left[2], left[3]);
  words[2] = pack<T>(right[0], right[1]);
  words[3] = pack<T>(right[2], right[3]);
}

// tile += a b^T, for two 16 x 16 matrices in the form of mma's first operand.
template <class T>
__device__ void add_product(Tile& tile, const std::uint32_t (&a)[4], const std::uint32_t (&b)[4]) {
  mma<T>(tile[0], a, b[0], b[2]);
  mma<T>(tile[1], a, b[1], b[3]);
}

template <class T, int kKeyDim, bool kDelta>
class WarpScan {
 public:
  // `row` is the first of its rows of the state.
  __device__ WarpScan(const Scan& op, int row)
      : op_(op),
        row_(row + threadIdx.x % 32 / 4),
        skip_(op.skip != nullptr ? op.skip[row / op.shape.value_dim] : 0) {}

  __device__ void load(std::byte* page) {
    const Matrix stored = op_.checkpoint_in(page);
    for_each_pair([&](float& low, float& high, std::int64_t index) {
      const float2 pair =
          stored.dtype == DType::kF32
              ? static_cast<const float2*>(stored.data)[index]
              : attention::unpack(static_cast<const std::uint32_t*>(stored.data)[index],
                                  stored.dtype);
      low = pair.x;
      high = pair.y;
    });
  }

  __device__ void store(std::byte* page) {
    const Matrix stored = op_.checkpoint_in(page);
    for_each_pair([&](float low, float high, std::int64_t index) {
      if (stored.dtype == DType::kF32) {
        static_cast<float2*>(stored.data)[index] = {low, high};
      } else {
        static_cast<std::uint32_t*>(stored.data)[index] = narrow_2(low, high, stored.dtype);
      }
    });
  }

  // Writes the outputs of `size` tokens from `out_row` on.
  __device__ void advance(const ChunkInputs<kKeyDim>& in, float (&links)[kChunk][kChunk],
                          int out_row, int size) {
    const int warp = threadIdx.x / 32;
    const int lane = threadIdx.x % 32;
    const Gates* gates = in.gates[warp];
    const std::uint32_t keys = shared_address(&in.keys[lane % 16][lane / 16 * 8]);
    const std::uint32_t queries = shared_address(&in.queries[lane % 16][lane / 16 * 8]);

    Tile answers = {};   // [row, t]: S q[t]
    Tile scores = {};    // [t, s]: q[t].k[s]
    Tile recalled = {};  // [row, t]: S k[t]
    Tile overlaps = {};  // [s, t]: k[s].k[t]
#pragma unroll
    for (int i = 0; i < kKeyDim / 16; ++i) {
      std::uint32_t key[4];
      std::uint32_t query[4];
      std::uint32_t state[4];
      load_fragments(key, keys + 32 * i);
      load_fragments(query, queries + 32 * i);
      to_operand<T>(state_[2 * i], state_[2 * i + 1], state);
      add_product<T>(answers, state, query);
      add_product<T>(scores, query, key);
      if constexpr (kDelta) {
        add_product<T>(recalled, state, key);
        add_product<T>(overlaps, key, key);
      }
    }

    float sum = gates[lane % kChunk].log_decay;  // becomes c[lane % 16]
#pragma unroll
    for (int step = 1; step < kChunk; step *= 2) {
      const float earlier = __shfl_up_sync(kAllLanes, sum, step, kChunk);
      if (lane % kChunk >= step) sum += earlier;
    }
    const float last_sum = __shfl_sync(kAllLanes, sum, kChunk - 1);
    const float row_sums[2] = {__shfl_sync(kAllLanes, sum, lane / 4),
                               __shfl_sync(kAllLanes, sum, lane / 4 + 8)};
    std::uint32_t value_words[4];
    load_fragments<true>(value_words,
                         shared_address(&in.values[lane % 16][warp * kWarpRows + lane / 16 * 8]));

    Tile values;
    Tile written;  // u
    float col_sums[2][2];
    for_each_col([&](int j, int e, int col) {
      const float col_sum = col_sums[j][e] = __shfl_sync(kAllLanes, sum, col);
      const float decay = __expf(col_sum);
      const Gates own = gates[col];
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const int at = 2 * h + e;
        const int row = lane / 4 + 8 * h;
        const float2 pair = attention::unpack(value_words[j + 2 * h], kDType);
        const float between = __expf(-fabsf(row_sums[h] - col_sum));
        values[j][at] = e == 0 ? pair.x : pair.y;
        written[j][at] = own.write * values[j][at];
        answers[j][at] *= decay;
        scores[j][at] = col <= row ? scores[j][at] * between : 0;
        if constexpr (kDelta) {
          written[j][at] -= own.erase * decay * recalled[j][at];
          links[row][col] = row < col ? own.erase * between * overlaps[j][at] : 0;
        }
      }
    });
    if constexpr (kDelta) substitute(links, written);

    std::uint32_t written_words[4];
    std::uint32_t score_words[4];
    to_operand<T>(written[0], written[1], written_words);
    to_operand<T>(scores[0], scores[1], score_words);
    add_product<T>(answers, written_words, score_words);
    for_each_col([&](int j, int e, int col) {
      const float remaining = __expf(last_sum - col_sums[j][e]);
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const int at = 2 * h + e;
        const float out = gates[col].read * answers[j][at] + skip_ * values[j][at];
        if (col < size) {
          static_cast<std::uint16_t*>(
              op_.out.data)[(out_row + col) * op_.out.stride + row_ + 8 * h] =
              static_cast<std::uint16_t>(pack<T>(out, 0));
        }
        written[j][at] *= remaining;
      }
    });

    to_operand<T>(written[0], written[1], written_words);
    const float decay = expf(last_sum);
#pragma unroll
    for (int i = 0; i < kKeyDim / 16; ++i) {
      std::uint32_t key[4];
      load_fragments<true>(key, keys + 32 * i);
#pragma unroll
      for (int j = 0; j < 8; ++j) state_[2 * i + j / 4][j % 4] *= decay;
      mma<T>(state_[2 * i], written_words, key[0], key[1]);
      mma<T>(state_[2 * i + 1], written_words, key[2], key[3]);
    }
  }

 private:
  static constexpr DType kDType = std::is_same_v<T, __half> ? DType::kF16 : DType::kBF16;

  // Calls `body(j, e, column)` for the lane's four columns of a tile.
  template <class Body>
  __device__ static void for_each_col(const Body& body) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      body(i / 2, i % 2, i / 2 * 8 + static_cast<int>(threadIdx.x % 4) * 2 + i % 2);
    }
  }

  // With the pair's index in the stored state.
  template <class Body>
  __device__ void for_each_pair(const Body& body) {
    const int key_dim = op_.shape.key_dim;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const std::int64_t first = std::int64_t{row_ + 8 * h} * (key_dim / 2) + threadIdx.x % 4;
#pragma unroll
      for (int j = 0; j < kKeyDim / 8; ++j) {
        if (8 * j < key_dim) body(state_[j][2 * h], state_[j][2 * h + 1], first + 4 * j);
      }
    }
  }

  // Forward substitution: once u[s] is final, its share is taken from every later token.
  __device__ static void substitute(const float (&links)[kChunk][kChunk], Tile& written) {
    __syncwarp();
#pragma unroll
    for (int s = 0; s < kChunk - 1; ++s) {
      const float upper = __shfl_sync(kAllLanes, written[s / 8][s % 2], s % 8 / 2, 4);
      const float lower = __shfl_sync(kAllLanes, written[s / 8][2 + s % 2], s % 8 / 2, 4);
      for_each_col([&](int j, int e, int col) {
        if (j < s / 8) return;
        written[j][e] -= links[s][col] * upper;
        written[j][2 + e] -= links[s][col] * lower;
      });
    }
  }

  const Scan& op_;
  int row_;  // the first of the lane's two
  float skip_;
  float state_[kKeyDim / 8][4] = {};
};

template <class T, int kKeyDim, bool kDelta>
__global__ void __launch_bounds__(kChunkThreads)
    chunk_scan_kernel(const __grid_constant__ Scan op, int group_blocks) {
  extern __shared__ uint4 chunk_memory[];
  auto& memory = *reinterpret_cast<ChunkMemory<kKeyDim>*>(chunk_memory);
  const int group_rows = op.shape.group_heads() * op.shape.value_dim;
  const int group = blockIdx.x / group_blocks;
  const int offset = blockIdx.x % group_blocks * kChunkRows;
  const BlockRows rows{group, group * group_rows + offset, min(kChunkRows, group_rows - offset)};
  const int warp = threadIdx.x / 32;
  const bool has_rows = warp * kWarpRows < rows.count;  // otherwise it only helps to fetch

  for (int index = blockIdx.y; index < op.plan.long_spans[0]; index += gridDim.y) {
    const RecurrentSpan span = op.plan.spans[op.plan.long_spans[1 + index]];
    const Chunks chunks{span.snapshot_after, span.tokens};
    const auto prefetch = [&](int chunk) {
      if (chunk < chunks.count()) {
        fetch(op, rows, span.first_row + chunks.first(chunk), chunks.size(chunk),
              memory.stages[chunk % kStages]);
      }
      attention::commit_copies();
    };
    for (int chunk = 0; chunk < kStages - 1; ++chunk) prefetch(chunk);
    WarpScan<T, kKeyDim, kDelta> scan(op, rows.first + (has_rows ? warp * kWarpRows : 0));
    if (has_rows && span.start > 0) scan.load(span.page);
    for (int chunk = 0; chunk < chunks.count(); ++chunk) {
      attention::wait_for_copies<kStages - 2>();
      __syncthreads();  // this chunk has landed, and all have left the one before it
      prefetch(chunk + kStages - 1);
      if (!has_rows) continue;
      scan.advance(memory.stages[chunk % kStages], memory.links[warp],
                   span.first_row + chunks.first(chunk), chunks.size(chunk));
      if (chunk + 1 == chunks.before_split()) scan.store(span.snapshot_page);
    }
    if (has_rows) scan.store(span.page);
    __syncthreads();
  }
}

template <int kKeyDim, bool kDelta>
void launch_chunk_scan(const Scan& op, CudaStream& stream) {
  const ScanShape& shape = op.shape;
  const int group_blocks = ceil_div(shape.group_heads() * shape.value_dim, kChunkRows);
  const dim3 blocks(shape.groups * group_blocks,
                    std::min({op.batch.span_count, op.batch.rows / kChunk, kSpansAtOnce}));
  // Not a dependent launch: its few, long blocks should spread over an idle GPU, and not crowd onto
  // the first SMs that have room.
  with_half_type(op.channels.dtype, Scan::kName, [&]<class T>(T) {
    launch(chunk_scan_kernel<T, kKeyDim, kDelta>,
           {.blocks = blocks,
            .threads = kChunkThreads,
            .shared = static_cast<int>(sizeof(ChunkMemory<kKeyDim>))},
           stream, op, group_blocks);
  });
}

}  // namespace

bool try_chunk_scan(const Scan& op, CudaStream& stream) {
  const ScanShape& shape = op.shape;
  if (op.batch.max_span_tokens <= kMaxDrafts + 1 || shape.value_dim % kWarpRows != 0) return false;
  if (shape.key_dim > 128) {
    if (shape.delta) return false;
    launch_chunk_scan<kMaxScanKeyDim, false>(op, stream);
  } else if (shape.delta) {
    launch_chunk_scan<128, true>(op, stream);
  } else {
    launch_chunk_scan<128, false>(op, stream);
  }
  return true;
}

}  // namespace tokenmill::recurrent
