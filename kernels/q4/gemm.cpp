// What the products with 4-bit weights share on every device.

#include "kernels/q4/gemm.h"

#include <cmath>

#include "base/error.h"

namespace tokenmill {
namespace {

template <class Op>
void require_q4_product(const Op& op, const Matrix& x, std::int64_t x_rows, std::int64_t rows) {
  const Q4Weight& weight = op.weight;
  validate(weight, Op::kName);
  require(weight.format != kNvFp4 || weight.output_scales != nullptr,
          "{}: NVFP4 needs a scale for each output", Op::kName);
  require(x.dtype != DType::kFp8, "{}: x cannot be FP8", Op::kName);
  require_matrix(x, x_rows, weight.inputs, x.dtype, Op::kName, "x");
  const bool gated = op.epilogue == Epilogue::kGlu;
  require(!gated || has_q4_glu(weight, op.activation), "{}: cannot gate {} outputs that way",
          Op::kName, weight.outputs);
  const bool wide = op.epilogue == Epilogue::kStore && op.out.dtype == DType::kF32;
  require_matrix(op.out, rows, gated ? weight.outputs / 2 : weight.outputs,
                 wide ? DType::kF32 : x.dtype, Op::kName, "out");
  if (op.bias.present()) {
    require_matrix(op.bias, 1, weight.experts * weight.outputs, x.dtype, Op::kName, "the bias");
  }
}

}  // namespace

bool prefers_q4_gemv([[maybe_unused]] std::int64_t rows, [[maybe_unused]] const Q4Weight& weight,
                     [[maybe_unused]] Stream& stream) {
  if constexpr (kHasCuda) {
    return stream.kind() == DeviceKind::kCuda &&
           prefers_q4_gemv_cuda(rows, weight, as_cuda(stream));
  }
  return false;
}

void validate(const Q4Gemm& op) {
  const Matrix& x = op.x.values;
  require_q4_product(op, x, x.rows, x.rows);
  require(op.weight.experts == 1, "q4_gemm: the weight has {} experts", op.weight.experts);
  if (!op.x.norm.present()) return;
  require_matrix(op.x.norm, 1, x.cols, x.dtype, Q4Gemm::kName, "the norm's weight");
}

Cost Q4ExpertGemm::cost() const {
  const double experts = routes.experts;
  const double touched = 1 - std::pow(1 - routes.choices / experts, routes.rows);
  const auto values = static_cast<double>(weight.experts * weight.outputs * weight.inputs);
  return {touched * static_cast<double>(q4_bytes(weight)) +
              static_cast<double>(x.bytes() + out.bytes()),
          2 * values * routes.pairs() / experts};
}

void validate(const Q4ExpertGemm& op) {
  const Routes& routes = op.routes;
  require_q4_product(op, op.x, op.gather ? routes.rows : routes.pairs(), routes.pairs());
  require(op.weight.experts == routes.held_experts,
          "q4_expert_gemm: the weight has {} experts, and the routes have {}", op.weight.experts,
          routes.held_experts);
  require(op.epilogue != Epilogue::kAdd, "q4_expert_gemm: it cannot add to its output");
}

void validate(const PermuteInputs& op) {
  const Routes& routes = op.routes;
  const std::int64_t rows = routes.rows > 0 ? routes.pairs() : op.x.rows;
  require_matrix(op.out, rows, op.out.cols, op.x.dtype, PermuteInputs::kName, "out");
  require(op.x.rows == (op.gather ? routes.rows : rows),
          "permute_inputs: x has {} rows, which do not fit the routes", op.x.rows);
}

}  // namespace tokenmill
