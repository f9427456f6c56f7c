// The scan one token at a time, for decoding and draft checks, where moving the state is all the
// work. Rows of a state are independent: 8 lanes share two of them, which stay in registers.

#include "kernels/recurrent/scan.h"

#include <algorithm>

#include "kernels/common/cuda/warp.cuh"
#include "kernels/recurrent/cuda/chunk_scan.h"
#include "kernels/recurrent/cuda/words.cuh"

namespace tokenmill {
namespace recurrent {
namespace {

constexpr int kScanThreads = 128;
constexpr int kRowLanes = 8;
constexpr int kLaneRows = 2;
constexpr int kBlockRows = kScanThreads / kRowLanes * kLaneRows;  // a warp's 8 are of one head
constexpr int kPieceCols = 4 * kRowLanes;                         // a lane has 4 of each piece

__device__ float dot(float4 a, float4 b) { return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }

// A lane's part of two consecutive rows of a state. Columns past the end are zero.
template <int kPieces>
struct StateRows {
  float4 values[kLaneRows][kPieces] = {};

  template <class Body>
  __device__ void for_each(const Matrix& state, int row, int col, const Body& body) {
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
#pragma unroll
      for (int p = 0; p < kPieces; ++p) {
        const int own = col + p * kPieceCols;
        if (own < state.cols) body(values[r][p], ((row + r) * state.cols + own) / 4);
      }
    }
  }

  // The loads do not wait for each other.
  __device__ void load(const Matrix& state, int row, int col) {
    if (state.dtype == DType::kF32) {
      return for_each(state, row, col, [&](float4& x, std::int64_t index) {
        x = static_cast<const float4*>(state.data)[index];
      });
    }
    for_each(state, row, col, [&](float4& x, std::int64_t index) {
      const float2 bits = static_cast<const float2*>(state.data)[index];
      x.x = bits.x;
      x.y = bits.y;
    });
    for_each(state, row, col, [&](float4& x, std::int64_t /*index*/) {
      x = widen_4({__float_as_uint(x.x), __float_as_uint(x.y)}, state.dtype);
    });
  }

  __device__ void store(const Matrix& state, int row, int col) {
    for_each(state, row, col, [&](const float4& x, std::int64_t index) {
      if (state.dtype == DType::kF32) {
        static_cast<float4*>(state.data)[index] = x;
      } else {
        static_cast<uint2*>(state.data)[index] = {pack(x.x, x.y, state.dtype),
                                                  pack(x.z, x.w, state.dtype)};
      }
    });
  }
};

template <int kPieces>
__global__ void __launch_bounds__(kScanThreads)
    token_scan_kernel(const __grid_constant__ Scan op, int span_blocks, bool skips_long,
                      bool rounds) {
  release_next_kernel();
  wait_for_previous_kernel();
  const ScanShape& shape = op.shape;
  const RecurrentSpan span = op.plan.spans[blockIdx.x / span_blocks];
  const int row = blockIdx.x % span_blocks * kBlockRows + threadIdx.x / kRowLanes * kLaneRows;
  if (span.tokens == 0 || (skips_long && span.is_long()) || row >= shape.value_width()) return;
  const int col = threadIdx.x % kRowLanes * 4;
  StateRows<kPieces> state;
  if (span.start > 0) state.load(op.checkpoint_in(span.page), row, col);

  const DType dtype = op.channels.dtype;
  const int head = row / shape.value_dim;
  const int group_col = head / shape.group_heads() * shape.key_dim + col;
  const float skip = op.skip != nullptr ? op.skip[head] : 0;
  for (int index = -span.replayed; index < span.tokens; ++index) {
    const Scan::Token token = op.token(span, index);
    const auto* channels = reinterpret_cast<const std::uint16_t*>(token.channels);
    uint2 keys[kPieces] = {};
    uint2 queries[kPieces] = {};
#pragma unroll
    for (int p = 0; p < kPieces; ++p) {
      if (col + p * kPieceCols >= shape.key_dim) continue;
      const std::uint16_t* own = channels + group_col + p * kPieceCols;
      keys[p] = *reinterpret_cast<const uint2*>(own + shape.first_key());
      queries[p] = *reinterpret_cast<const uint2*>(own + shape.first_query());
    }
    const Gates gates = token.gates[head];
    const float2 pair = ptx::unpack(
        *reinterpret_cast<const std::uint32_t*>(channels + shape.first_value() + row), dtype);
    const float decay = expf(gates.log_decay);

    float written[kLaneRows] = {gates.write * pair.x, gates.write * pair.y};
    if (shape.delta) {
#pragma unroll
      for (int r = 0; r < kLaneRows; ++r) {
        float recalled = 0;
#pragma unroll
        for (int p = 0; p < kPieces; ++p) {
          recalled += dot(state.values[r][p], widen_4(keys[p], dtype));
        }
        written[r] -= gates.erase * decay * lane_sum<kRowLanes>(recalled);
      }
    }
    float answers[kLaneRows] = {};
#pragma unroll
    for (int p = 0; p < kPieces; ++p) {
      const float4 key = widen_4(keys[p], dtype);
      const float4 query = widen_4(queries[p], dtype);
#pragma unroll
      for (int r = 0; r < kLaneRows; ++r) {
        float4& x = state.values[r][p];
        x = {x.x * decay + written[r] * key.x, x.y * decay + written[r] * key.y,
             x.z * decay + written[r] * key.z, x.w * decay + written[r] * key.w};
        answers[r] += dot(x, query);
        if (rounds)
          x = widen_4({pack(x.x, x.y, op.state.dtype), pack(x.z, x.w, op.state.dtype)},
                      op.state.dtype);
      }
    }
    if (index < 0) continue;
    if (index + 1 == span.certain) state.store(op.checkpoint_in(span.page), row, col);
    if (index + 1 == span.snapshot_after) {
      state.store(op.checkpoint_in(span.snapshot_page), row, col);
    }
    const std::uint32_t out =
        pack(gates.read * lane_sum<kRowLanes>(answers[0]) + skip * pair.x,
             gates.read * lane_sum<kRowLanes>(answers[1]) + skip * pair.y, dtype);
    if (col == 0) *op.out.at<std::uint32_t>(span.first_row + index, row) = out;
  }
}

// A block copies one draft to the ring. Many blocks of the scan read the old ring, so this follows
// it as a kernel of its own.
__global__ void __launch_bounds__(kScanThreads)
    keep_drafts_kernel(const __grid_constant__ Scan op) {
  release_next_kernel();
  wait_for_previous_kernel();
  const RecurrentSpan span = op.plan.spans[blockIdx.x];
  const int draft = blockIdx.y;
  if (draft >= span.tokens - span.certain) return;
  const Scan::Token from = op.token(span, span.certain + draft);
  const Scan::Token to = op.draft(span, draft);
#pragma unroll 4
  for (int i = threadIdx.x; i < op.shape.channels() / 8; i += kScanThreads) {
    reinterpret_cast<uint4*>(to.channels)[i] = reinterpret_cast<const uint4*>(from.channels)[i];
  }
  for (int i = threadIdx.x; i < op.shape.heads; i += kScanThreads) to.gates[i] = from.gates[i];
}

}  // namespace
}  // namespace recurrent

void run_cuda(const Scan& op, CudaStream& stream) {
  using namespace recurrent;
  validate(op);
  require_half_type(op.channels.dtype, Scan::kName);
  const bool chunked = !stream.deterministic() && try_chunk_scan(op, stream);
  const int span_blocks = ceil_div(op.shape.value_width(), kBlockRows);
  launch(op.shape.key_dim <= 4 * kPieceCols ? token_scan_kernel<4>
                                            : token_scan_kernel<kMaxScanKeyDim / kPieceCols>,
         {.blocks = dim3(op.batch.span_count * span_blocks), .threads = kScanThreads, .pdl = true},
         stream, op, span_blocks, chunked, stream.deterministic() && op.state.dtype != DType::kF32);
  const int drafts = std::clamp(op.batch.max_span_tokens - 1, 0, op.state.drafts);
  launch(keep_drafts_kernel,
         {.blocks = dim3(op.batch.span_count, drafts), .threads = kScanThreads, .pdl = true},
         stream, op);
}

}  // namespace tokenmill
