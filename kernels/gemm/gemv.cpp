// What the ops for few rows share on every device.

#include "kernels/gemm/gemv.h"

#include <bit>
#include <cmath>

#include "base/error.h"
#include "kernels/moe/expert_gemv.h"

namespace tokenmill {
namespace {

bool has_whole_slices(const Matrix& weight) {
  return weight.cols > 0 && weight.cols * size_of(weight.dtype) % kGemvSliceBytes == 0;
}

}  // namespace

bool fits_gemv(std::int64_t rows, const Matrix& weight) {
  return rows > 0 && rows <= kMaxGemvRows && weight.rows >= 16 && has_whole_slices(weight) &&
         (weight.dtype != DType::kFp8 || weight.rows % 16 == 0) &&
         std::bit_ceil(static_cast<unsigned>(rows)) * weight.cols <= kMaxGemvInputs;
}

bool fits_gemv(const RopeAndCache& rope) {
  return rope.shape.head_dim % 16 == 0 && rope.angles.cols == rope.shape.head_dim &&
         !rope.query_norm.present() && !rope.key_norm.present();
}

bool fits_expert_gemv(int rows, const RouterRule& rule, const Matrix& gate_up, const Matrix& down) {
  return fits_gemv(rows, gate_up) && has_whole_slices(down) && rule.experts <= kUsualExperts &&
         rows * rule.choices <= ExpertGemv::kMostPairs &&
         rows * rule.choices * down.cols <= ExpertGemv::kMostGated;
}

bool has_gemv(Stream& stream) {
  if constexpr (kHasCuda) {
    if (stream.kind() == DeviceKind::kCuda) return has_gemv_cuda(as_cuda(stream));
  }
  return false;
}

// Every block normalises every row, and a `Gemm` streams a large weight faster, above all in FP8.
// A model wider than 2,816 runs its MLP as a `Gemm`, and then gains nothing from a large `Gemv`.
bool prefers_gemv(std::int64_t rows, const Matrix& weight, Stream& stream) {
  const bool narrow = weight.dtype != DType::kFp8 && std::min(weight.rows, weight.cols) <= 2816;
  const int mebibytes = rows > 4 ? 4 : (rows <= 2 && narrow ? 72 : 15);
  return weight.bytes() <= mebibytes << 20 && fits_gemv(rows, weight) && has_gemv(stream);
}

void require_gemv_input(const GemvInput& x, const Operand& weight, const char* op) {
  const Matrix& in = x.values;
  require_operand({in}, in.rows, weight.values.cols, op, "x");
  require_operand(weight, weight.values.rows, in.cols, op, "the weight");
  require(fits_gemv(in.rows, weight.values) && has_aligned_rows(in) &&
              has_aligned_rows(weight.values) && weight.scaling != Scaling::kGroup,
          "{}: cannot multiply {} rows by a [{}, {}] weight", op, in.rows, weight.values.rows,
          in.cols);
  require(weight.values.dtype == in.dtype || weight.values.dtype == DType::kFp8,
          "{}: x is {}, and the weight is {}", op, name_of(in.dtype), name_of(weight.values.dtype));
  require(!x.norm.present() || (x.norm.cols == in.cols && x.norm.dtype == in.dtype),
          "{}: the norm's weight must be {} values of x's type", op, in.cols);
}

void validate(const Gemv& op) {
  require_gemv_input(op.x, op.weight, Gemv::kName);
  const std::int64_t outputs = op.weight.values.rows;
  const bool gated = op.epilogue == Epilogue::kGlu;
  require(!gated || outputs % 2 == 0, "gemv: a gate cannot halve {} outputs", outputs);
  require(!gated || op.activation.is_sigmoidal(), "gemv: it fuses only SiLU and tanh-GELU");
  require_operand(op.out, op.x.values.rows, gated ? outputs / 2 : outputs, Gemv::kName, "out");
  require(size_of(op.out.values.dtype) != 2 || op.out.values.dtype == op.x.values.dtype,
          "gemv: out is {}, and x is {}", name_of(op.out.values.dtype), name_of(op.x.values.dtype));
  require(op.out.scaling == Scaling::kNone || (gated && op.out.scaling == Scaling::kTensor),
          "gemv: only a gate with a static scale writes FP8");
  require(!op.bias.present() || (op.bias.cols == outputs && op.bias.dtype == op.x.values.dtype),
          "gemv: the bias must be {} values of x's type", outputs);
  require(op.epilogue != Epilogue::kAdd || op.out.values.dtype == op.x.values.dtype,
          "gemv: it adds only to values of x's type");
  if (!op.rope.qkv.present()) return;
  check_kv_cache(Gemv::kName, op.rope.shape, op.rope.cache, op.rope.qkv.dtype);
  require(fits_gemv(op.rope) && op.epilogue == Epilogue::kStore,
          "gemv: cannot rotate these heads of {}", op.rope.shape.head_dim);
}

Cost ExpertGemv::cost() const {
  const double experts = rule.experts;
  const double touched = 1 - std::pow(1 - rule.choices / experts, batch.rows);
  return {touched * static_cast<double>(gate_up.values.bytes() + down.values.bytes()),
          6 * static_cast<double>(gated.rows * down.values.rows * down.values.cols) / experts};
}

void validate(const ExpertGemv& op) {
  validate(RouteTokens{
      .batch = op.batch,
      .rule = op.rule,
      .logits = op.logits,
      .bias = op.bias,
      .routes = {op.batch.rows, op.rule.choices, op.rule.experts, op.first_expert, op.held_experts},
      .log = op.log});
  require_gemv_input(op.x, op.gate_up, ExpertGemv::kName);
  const int rows = op.batch.rows;
  const std::int64_t hidden = op.x.values.cols;
  const std::int64_t width = op.down.values.cols;
  require_operand(op.gate_up, 2 * width * op.held_experts, hidden, ExpertGemv::kName, "gate_up");
  require_operand(op.down, hidden * op.held_experts, width, ExpertGemv::kName, "down");
  require_operand({op.gated}, std::int64_t{rows} * op.rule.choices, width, ExpertGemv::kName,
                  "the scratch");
  require_operand({op.out}, rows, hidden, ExpertGemv::kName, "out");
  for (const auto& [bias, weight] :
       {std::pair{op.gate_up_bias, op.gate_up.values}, {op.down_bias, op.down.values}}) {
    if (bias.present())
      require_matrix(bias, 1, weight.rows, op.out.dtype, ExpertGemv::kName, "a bias");
  }
  require(op.activation.is_sigmoidal(), "expert_gemv: it fuses only SiLU and tanh-GELU");
  require(op.x.values.rows == rows && has_aligned_rows(op.gated) &&
              fits_expert_gemv(rows, op.rule, op.gate_up.values, op.down.values),
          "expert_gemv: cannot run {} rows through experts of width {}", rows, width);
}

}  // namespace tokenmill
