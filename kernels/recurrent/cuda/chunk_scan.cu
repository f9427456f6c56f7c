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

#include "kernels/recurrent/cuda/chunk_scan.h"

#include <algorithm>
#include <numbers>

#include "kernels/common/cuda/ptx.cuh"
#include "kernels/common/cuda/warp.cuh"
#include "kernels/recurrent/cuda/words.cuh"

namespace tokenmill::recurrent {
namespace {

using ptx::copy_16;
using ptx::fast_exp2;
using ptx::mma;
using ptx::shared_address;

constexpr int kChunk = 16;
constexpr int kWarpRows = 16;
constexpr int kChunkWarps = 4;
constexpr int kChunkThreads = 32 * kChunkWarps;
constexpr int kChunkRows = kWarpRows * kChunkWarps;
constexpr int kBuffers = 3;
constexpr int kSpansAtOnce = 16;
constexpr float kLog2E = std::numbers::log2e_v<float>;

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
  // With few warps to an SM, two chunks between barriers give each more to do while it waits.
  static constexpr int kTogether = kKeyDim <= 128 ? 2 : 1;
  ChunkInputs<kKeyDim> buffers[kBuffers][kTogether];
  float links[kChunkWarps][kChunk][kChunk];  // [s][t]: how much of u[s] is taken from u[t]
};

// The rows of the state, over all heads, that a block has.
struct BlockRows {
  int group;
  int first;
  int count;  // a multiple of a warp's
};

// A thread's share of copying consecutive chunks, with zeros for all that does not exist.
template <int kKeyDim>
class ChunkFetcher {
  static_assert(kChunkThreads == 8 * kChunk && kChunkRows == 8 * 8);

 public:
  __device__ ChunkFetcher(const Scan& op, const BlockRows& rows, int first_row, int tokens)
      : op_(op), row_(first_row + token()), end_(first_row + tokens), has_row_(col() < rows.count) {
    const ScanShape& shape = op.shape;
    const int state_row = rows.first + (has_row_ ? col() : 0);
    key_col_ = shape.first_key() + rows.group * shape.key_dim + col();
    query_col_ = shape.first_query() + rows.group * shape.key_dim + col();
    value_col_ = shape.first_value() + state_row;
    head_ = state_row / shape.value_dim;
  }

  template <int kCount>
  __device__ void fetch(ChunkInputs<kKeyDim> (&chunks)[kCount]) {
#pragma unroll
    for (auto& chunk : chunks) fetch_one(chunk);
    ptx::commit_copies();
  }

 private:
  __device__ void fetch_one(ChunkInputs<kKeyDim>& to) {
    const bool live = row_ < end_;
    const std::int64_t row = live ? row_ : 0;
    const auto* channels =
        static_cast<const std::uint16_t*>(op_.channels.data) + row * op_.channels.stride;
#pragma unroll
    for (int first = 0; first < kKeyDim; first += 64) {
      const bool real = live && first + col() < op_.shape.key_dim;
      copy_16(shared_address(&to.keys[token()][first + col()]),
              channels + (real ? key_col_ + first : 0), real);
      copy_16(shared_address(&to.queries[token()][first + col()]),
              channels + (real ? query_col_ + first : 0), real);
    }
    copy_16(shared_address(&to.values[token()][col()]), channels + value_col_, live && has_row_);
    if (col() % kWarpRows == 0) {
      copy_16(shared_address(&to.gates[col() / kWarpRows][token()]),
              op_.gates + row * op_.shape.heads + head_, live && has_row_);
    }
    row_ += kChunk;
  }

  __device__ static int token() { return threadIdx.x / 8; }
  __device__ static int col() { return threadIdx.x % 8 * 8; }

  const Scan& op_;
  int row_;
  int end_;
  bool has_row_;
  int key_col_;
  int query_col_;
  int value_col_;
  int head_;
};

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

template <class T, int kKeyDim, bool kGdn>
class WarpScan {
 public:
  // `row` is the first of its rows of the state.
  __device__ WarpScan(const Scan& op, int row)
      : op_(op), row_(row), skip_(op.skip != nullptr ? op.skip[row / op.shape.value_dim] : 0) {}

  __device__ void load(std::byte* page) {
    const Matrix stored = op_.checkpoint_in(page);
    for_each_pair([&](float& low, float& high, std::int64_t index) {
      const float2 pair =
          stored.dtype == DType::kF32
              ? static_cast<const float2*>(stored.data)[index]
              : ptx::unpack(static_cast<const std::uint32_t*>(stored.data)[index], stored.dtype);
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
        static_cast<std::uint32_t*>(stored.data)[index] = pack(low, high, stored.dtype);
      }
    });
  }

  // Writes the outputs of up to `size` tokens from `out_row` on.
  __device__ void advance(const ChunkInputs<kKeyDim>& in, float (&links)[kChunk][kChunk],
                          int out_row, int size) {
    const int warp = threadIdx.x / 32;
    const int lane = threadIdx.x % 32;
    const Gates* gates = in.gates[warp];
    const std::uint32_t keys = shared_address(&in.keys[lane % 16][lane / 16 * 8]);
    const std::uint32_t queries = shared_address(&in.queries[lane % 16][lane / 16 * 8]);
    const std::uint32_t values =
        shared_address(&in.values[lane % 16][warp * kWarpRows + lane / 16 * 8]);

    float sum = kLog2E * gates[lane % kChunk].log_decay;  // becomes c[lane % 16], in powers of 2
#pragma unroll
    for (int step = 1; step < kChunk; step *= 2) {
      const float earlier = __shfl_up_sync(kAllLanes, sum, step, kChunk);
      if (lane % kChunk >= step) sum += earlier;
    }
    const float last_sum = __shfl_sync(kAllLanes, sum, kChunk - 1);
    const float row_sums[2] = {__shfl_sync(kAllLanes, sum, lane / 4),
                               __shfl_sync(kAllLanes, sum, lane / 4 + 8)};

    Tile answers = {};   // [t, row]: S q[t]
    Tile scores = {};    // [t, s]: q[t].k[s]
    Tile recalled = {};  // [row, t]: S k[t]
    Tile overlaps = {};  // [s, t]: k[s].k[t]
#pragma unroll
    for (int i = 0; i < kKeyDim / 16; ++i) {
      std::uint32_t key[4];
      std::uint32_t query[4];
      std::uint32_t state[4];
      ptx::load_fragments(key, keys + 32 * i);
      ptx::load_fragments(query, queries + 32 * i);
      to_operand<T>(state_[2 * i], state_[2 * i + 1], state);
      add_product<T>(answers, query, state);
      add_product<T>(scores, query, key);
      if constexpr (kGdn) {
        add_product<T>(recalled, state, key);
        add_product<T>(overlaps, key, key);
      }
    }

    std::uint32_t value_words[4];
    ptx::load_fragments<true>(value_words, values);

    Tile written;  // [row, t]: u
    float col_sums[2][2];
    for_each_col([&](int j, int e, int col) {
      const float col_sum = col_sums[j][e] = __shfl_sync(kAllLanes, sum, col);
      const Gates own = gates[col];
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const int at = 2 * h + e;
        const int row = lane / 4 + 8 * h;
        const float2 pair = ptx::unpack(value_words[j + 2 * h], kDType);
        const float between = fast_exp2(-fabsf(row_sums[h] - col_sum));
        written[j][at] = own.write * (e == 0 ? pair.x : pair.y);
        scores[j][at] = j <= h && col <= row ? scores[j][at] * between : 0;
        answers[j][at] *= fast_exp2(row_sums[h]);
        if constexpr (kGdn) {
          written[j][at] -= own.erase * fast_exp2(col_sum) * recalled[j][at];
          links[row][col] = row < col ? own.erase * between * overlaps[j][at] : 0;
        }
      }
    });
    if constexpr (kGdn) substitute(links, written);

    std::uint32_t written_words[4];
    std::uint32_t score_words[4];
    to_operand<T>(written[0], written[1], written_words);
    to_operand<T>(scores[0], scores[1], score_words);
    add_product<T>(answers, score_words, written_words);
    ptx::load_fragments(value_words, values);
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int token = lane / 4 + 8 * h;
      const float read = gates[token].read;
      auto* out = reinterpret_cast<std::uint32_t*>(static_cast<std::uint16_t*>(op_.out.data) +
                                                   (out_row + token) * op_.out.stride + row_);
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const float2 value = ptx::unpack(value_words[2 * j + h], kDType);
        const std::uint32_t pair = pack<T>(read * answers[j][2 * h] + skip_ * value.x,
                                           read * answers[j][2 * h + 1] + skip_ * value.y);
        if (token < size) out[4 * j + lane % 4] = pair;
      }
    }

    for_each_col([&](int j, int e, int /*col*/) {
      const float remaining = fast_exp2(last_sum - col_sums[j][e]);
      written[j][e] *= remaining;
      written[j][2 + e] *= remaining;
    });
    to_operand<T>(written[0], written[1], written_words);
    const float decay = fast_exp2(last_sum);
#pragma unroll
    for (int i = 0; i < kKeyDim / 16; ++i) {
      std::uint32_t key[4];
      ptx::load_fragments<true>(key, keys + 32 * i);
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
      const std::int64_t first =
          (row_ + threadIdx.x % 32 / 4 + std::int64_t{8} * h) * (key_dim / 2) + threadIdx.x % 4;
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
    __syncwarp();
  }

  const Scan& op_;
  int row_;
  float skip_;
  float state_[kKeyDim / 8][4] = {};
};

template <class T, int kKeyDim, bool kGdn>
__global__ void __launch_bounds__(kChunkThreads, 2)
    chunk_scan_kernel(const __grid_constant__ Scan op, int group_blocks) {
  extern __shared__ uint4 chunk_memory[];
  auto& memory = *reinterpret_cast<ChunkMemory<kKeyDim>*>(chunk_memory);
  constexpr int kTogether = ChunkMemory<kKeyDim>::kTogether;
  const int group_rows = op.shape.group_heads() * op.shape.value_dim;
  const int group = blockIdx.x / group_blocks;
  const int offset = blockIdx.x % group_blocks * kChunkRows;
  const BlockRows rows{group, group * group_rows + offset, min(kChunkRows, group_rows - offset)};
  // Through a shuffle, so that the compiler knows that the warp stays together.
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
  const bool has_rows = warp * kWarpRows < rows.count;  // otherwise it only helps to fetch

  for (int index = blockIdx.y; index < op.plan.long_spans[0]; index += gridDim.y) {
    const RecurrentSpan span = op.plan.spans[op.plan.long_spans[1 + index]];
    WarpScan<T, kKeyDim, kGdn> scan(op, rows.first + (has_rows ? warp * kWarpRows : 0));
    if (has_rows && span.start > 0) scan.load(span.page);
      // The tokens up to the snapshot, then the rest.
#pragma unroll 1
    for (int part = span.snapshot_after > 0 ? 0 : 1; part < 2; ++part) {
      const int first_row = span.first_row + part * span.snapshot_after;
      const int tokens = part == 0 ? span.snapshot_after : span.tokens - span.snapshot_after;
      ChunkFetcher<kKeyDim> fetcher(op, rows, first_row, tokens);
#pragma unroll 1
      for (int buffer = 0; buffer < kBuffers - 1; ++buffer) fetcher.fetch(memory.buffers[buffer]);
#pragma unroll 1
      for (int done = 0, buffer = 0; done < tokens; done += kTogether * kChunk) {
        ptx::wait_for_copies<kBuffers - 2>();
        __syncthreads();  // this buffer has landed, and all have left the one before it
        fetcher.fetch(memory.buffers[(buffer > 0 ? buffer : kBuffers) - 1]);
        if (has_rows) {
#pragma unroll
          for (int i = 0; i < kTogether; ++i) {
            const int first = done + i * kChunk;
            scan.advance(memory.buffers[buffer][i], memory.links[warp], first_row + first,
                         tokens - first);
          }
        }
        buffer = buffer + 1 < kBuffers ? buffer + 1 : 0;
      }
      if (has_rows) scan.store(part == 0 ? span.snapshot_page : span.page);
      ptx::wait_for_copies<0>();
      __syncthreads();
    }
  }
}

template <int kKeyDim, bool kGdn>
void launch_chunk_scan(const Scan& op, CudaStream& stream) {
  const ScanShape& shape = op.shape;
  const int group_blocks = ceil_div(shape.group_heads() * shape.value_dim, kChunkRows);
  const dim3 blocks(shape.groups * group_blocks,
                    std::min({op.batch.span_count, op.batch.rows / kChunk, kSpansAtOnce}));
  // Not a PDL launch: its few, long blocks should spread over an idle GPU, and not crowd onto
  // the first SMs that have room.
  with_half_type(op.channels.dtype, Scan::kName, [&]<class T>(T) {
    launch(chunk_scan_kernel<T, kKeyDim, kGdn>,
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
