#include "kernels/q4/expert_gemv.h"

#include <vector>

#include "base/error.h"
#include "kernels/q4/repack.h"

namespace tokenmill {
namespace {

Matrix dequantised_shape(const Q4Weight& weight, DType dtype = DType::kBF16) {
  return {nullptr, dtype, weight.experts * weight.outputs, weight.inputs};
}

ExpertGemv with_dequantised_shapes(const Q4ExpertGemv& op) {
  ExpertGemv layer = op.layer;
  layer.gate_up = {dequantised_shape(op.gate_up, layer.out.dtype)};
  layer.down = {dequantised_shape(op.down, layer.out.dtype)};
  return layer;
}

}  // namespace

Cost Q4ExpertGemv::cost() const {
  const ExpertGemv wide = with_dequantised_shapes(*this);
  Cost cost = wide.cost();
  cost.bytes *= static_cast<double>(q4_bytes(gate_up) + q4_bytes(down)) /
                static_cast<double>(wide.gate_up.values.bytes() + wide.down.values.bytes());
  return cost;
}

bool fits_q4_expert_gemv(int rows, const RouterRule& rule, const Q4Weight& gate_up,
                         const Q4Weight& down) {
  return gate_up.format.present() && down.format.present() && gate_up.order == nullptr &&
         down.order == nullptr &&
         fits_expert_gemv(rows, rule, dequantised_shape(gate_up), dequantised_shape(down)) &&
         q4::fit_shared(rows + 1, gate_up.inputs) &&
         q4::fit_shared(rows * rule.choices, down.inputs);
}

void validate(const Q4ExpertGemv& op) {
  const ExpertGemv& layer = op.layer;
  for (const Q4Weight& weight : {op.gate_up, op.down}) {
    validate(weight, Q4ExpertGemv::kName);
    require(weight.experts == layer.held_experts &&
                (weight.format != kNvFp4 || weight.output_scales != nullptr),
            "q4_expert_gemv: a weight lacks experts or scales");
  }
  validate(with_dequantised_shapes(op));
  require(fits_q4_expert_gemv(layer.batch.rows, layer.rule, op.gate_up, op.down),
          "q4_expert_gemv: cannot run {} rows through experts of width {}", layer.batch.rows,
          op.down.inputs);
}

// The CPU's own layers never choose this op, so it is plain.
void run_cpu(const Q4ExpertGemv& op, ThreadPool& pool) {
  validate(op);
  ExpertGemv layer = with_dequantised_shapes(op);
  std::vector<std::byte> gate_up(layer.gate_up.values.bytes());
  std::vector<std::byte> down(layer.down.values.bytes());
  layer.gate_up.values.data = gate_up.data();
  layer.down.values.data = down.data();
  run_cpu(DequantiseQ4{.in = op.gate_up, .out = layer.gate_up.values}, pool);
  run_cpu(DequantiseQ4{.in = op.down, .out = layer.down.values}, pool);
  run_cpu(layer, pool);
}

}  // namespace tokenmill
