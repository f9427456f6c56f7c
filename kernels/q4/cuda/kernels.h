#pragma once

#include "device/cuda/cuda_stream.h"
#include "kernels/q4/gemm.h"

// The ways to multiply by 4-bit weights on a GPU. gemm.cpp chooses among them; benchmarks compare
// them.

namespace tokenmill::q4 {

void require_gpu_operands(const Q4Weight& weight, const Matrix& x, const Matrix& out,
                          const char* op);

// Any op, on any GPU. A tile is two strips for each warp, by some rows of x ("tokens").
struct TilePlan {
  bool hopper = false;
  int tokens = 0;  // 16, 32 or 64, and on Hopper 128
  int warps = 0;   // that multiply: 4 or 8
  int blocks = 0;
  int shared_bytes = 0;   // the most that a block may take
  int early_buffers = 0;  // whose weights are asked for before x, which then queues behind them
  // Blocks share out the inputs of the tiles that do not fill a last round. Each gets at least this
  // many chunks, and at 0 none is split.
  int least_chunks = 0;
  int split_cost = 0;     // of adding one partial tile to the others, in chunks' time
  int spare_percent = 0;  // how much faster than its share of memory's rate a block can run
};
// A dense op is one with routes of no rows.
TilePlan plan_tiles(const Q4ExpertGemm& op, const CudaStream& stream);
void run_tiles(const Q4ExpertGemm& op, const TilePlan& plan, CudaStream& stream);
Q4ExpertGemm as_tiled(const Q4Gemm& op);

// Hopper, for a dense op of up to this many rows.
constexpr int kMaxSkinnyRows = 16;
void run_skinny(const Q4Gemm& op, CudaStream& stream);

// Hopper, for up to `kMaxGemvRows` rows that `fit_shared`.
struct GemvPlan {
  int shared_bytes = 109 * 1024;  // half an SM
  int ring_bytes = 70 * 1024;     // at most
  int blocks_per_sm = 1;
};
GemvPlan plan_gemv(const Q4Gemm& op);
void run_gemv(const Q4Gemm& op, const GemvPlan& plan, CudaStream& stream);

}  // namespace tokenmill::q4
