#include "kernels/q4/gemm.h"

#include <algorithm>

#include "base/error.h"
#include "kernels/q4/cuda/kernels.h"

namespace tokenmill {
namespace q4 {

void require_gpu_operands(const Q4Weight& weight, const Matrix& x, const Matrix& out,
                          const char* op) {
  require(weight.format.codes != Q4Codes::kInteger || weight.format.scales == x.dtype,
          "{}: on a GPU the scales must be {} like x, not {}", op, name_of(x.dtype),
          name_of(weight.format.scales));
  require_aligned_rows(x, op);
  require_aligned_rows(out, op);
}

bool runs_as_gemv(std::int64_t rows, const Q4Weight& weight, bool normalises,
                  const CudaStream& stream) {
  // With a large weight, a separate norm and the skinny GEMM are faster.
  if (rows >= 4 && q4_bytes(weight) >= 24 << 20) return false;
  return has_gemv_cuda(stream) && rows <= kMaxGemvRows &&
         fit_shared(rows + (normalises ? 1 : 0), weight.inputs);
}

// One row gains more from twice the warps than it loses by loading x twice. A model's weights
// should all take one plan: where blocks of different sizes follow each other, they get placed
// unevenly.
GemvPlan plan_gemv(const Q4Gemm& op) {
  if (op.out.rows > 1 || q4_bytes(op.weight) < 4 << 20) return {};
  return {.ring_bytes = 35 * 1024, .blocks_per_sm = 2};
}

Q4ExpertGemm as_tiled(const Q4Gemm& op) {
  return {.x = op.x.values,
          .weight = op.weight,
          .bias = op.bias,
          .out = op.out,
          .epilogue = op.epilogue,
          .activation = op.activation};
}

TilePlan plan_tiles(const Q4ExpertGemm& op, const CudaStream& stream) {
  const DeviceProfile& gpu = stream.gpu();
  const bool dense = op.routes.rows == 0;
  const std::int64_t rows = dense ? op.out.rows : op.routes.tile_rows();
  TilePlan plan{.hopper = gpu.wgmma, .tokens = 16, .warps = 8, .blocks = gpu.sms};
  while (plan.tokens < std::min<std::int64_t>(rows, gpu.wgmma ? 128 : 64)) plan.tokens *= 2;
  const auto tiles = [&] {
    return ceil_div(Layout(op.weight).strips, 2 * plan.warps) *
           (dense ? ceil_div(rows, plan.tokens) : op.routes.most_tiles());
  };
  if (stream.deterministic()) {
    // A row's products are added in one order if one instruction takes them and no tile is split.
    // So only smaller tiles can spread a weight over the SMs.
    plan.tokens = std::max(plan.tokens, 32);
    while (dense && plan.tokens > 32 && 2 * tiles() <= gpu.sms) plan.tokens /= 2;
    if (2 * tiles() <= gpu.sms) plan.warps = 4;
  } else {
    plan.least_chunks = plan.tokens > 32 ? 4 : 2;
    plan.split_cost = plan.tokens > 32 ? 3 : 2;
    plan.spare_percent = plan.tokens > 32 ? 0 : 15;
  }
  // Two blocks that could share an SM get placed unevenly, but a deeper ring gains nothing.
  plan.shared_bytes = std::min(gpu.shared_bytes, (plan.tokens > 16 ? 227 : 130) * 1024);
  plan.early_buffers = 6;
  return plan;
}

}  // namespace q4

bool prefers_q4_gemv_cuda(std::int64_t rows, const Q4Weight& weight, const CudaStream& stream) {
  return weight.order == nullptr && q4::runs_as_gemv(rows, weight, /*normalises=*/true, stream);
}

void run_cuda(const Q4Gemm& op, CudaStream& stream) {
  validate(op);
  q4::require_gpu_operands(op.weight, op.x.values, op.out, Q4Gemm::kName);
  if (op.out.rows == 0) return;
  if (q4::runs_as_gemv(op.out.rows, op.weight, op.x.norm.present(), stream)) {
    return q4::run_gemv(op, q4::plan_gemv(op), stream);
  }
  require(!op.x.norm.present(), "q4_gemm: no kernel normalises {} rows of {} inputs", op.out.rows,
          op.weight.inputs);
  if (stream.gpu().wgmma && !stream.deterministic() && op.out.rows <= q4::kMaxSkinnyRows) {
    return q4::run_skinny(op, stream);
  }
  const Q4ExpertGemm tiled = q4::as_tiled(op);
  q4::run_tiles(tiled, q4::plan_tiles(tiled, stream), stream);
}

void run_cuda(const Q4ExpertGemm& op, CudaStream& stream) {
  validate(op);
  q4::require_gpu_operands(op.weight, op.x, op.out, Q4ExpertGemm::kName);
  if (op.out.rows > 0) q4::run_tiles(op, q4::plan_tiles(op, stream), stream);
}

}  // namespace tokenmill
