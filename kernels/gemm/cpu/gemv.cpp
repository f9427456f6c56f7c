// The CPU twins of the ops for few rows. The CPU's own layers never choose them, so they are plain.

#include "kernels/gemm/gemv.h"

#include <cmath>
#include <numeric>
#include <vector>

#include "kernels/common/cpu/rows.h"
#include "kernels/moe/expert_gemv.h"
#include "kernels/pointwise/cpu/glu.h"

namespace tokenmill {
namespace {

std::vector<float> floats_of(const Operand& matrix, std::int64_t row) {
  std::vector<float> values(matrix.values.cols);
  load_row(matrix, row, values.data());
  return values;
}

std::vector<float> gemv_input_row(const GemvInput& x, std::int64_t row) {
  std::vector<float> values = floats_of({x.values}, row);
  if (!x.norm.present()) return values;
  const std::vector<float> gains = floats_of({x.norm}, 0);
  const float squares = std::inner_product(values.begin(), values.end(), values.begin(), 0.0F);
  const float scale = 1 / std::sqrt(squares / static_cast<float>(values.size()) + x.epsilon);
  for (std::size_t i = 0; i < values.size(); ++i) values[i] *= scale * gains[i];
  round_values(values.data(), std::ssize(values), x.values.dtype);
  return values;
}

// sums[i] += factor * the product of x and row `first + i` of the weight.
void add_products(std::vector<float>& sums, const std::vector<float>& x, const Operand& weight,
                  std::int64_t first, float factor = 1) {
  for (std::int64_t i = 0; i < std::ssize(sums); ++i) {
    const std::vector<float> row = floats_of(weight, first + i);
    sums[i] +=
        factor * static_cast<float>(std::inner_product(x.begin(), x.end(), row.begin(), 0.0));
  }
}

// `count` values from `first` on, or zeros if the bias is absent.
std::vector<float> biases_of(const Matrix& bias, std::int64_t first, std::int64_t count) {
  return bias.present() ? floats_of({bias.col_range(first, count)}, 0) : std::vector<float>(count);
}

void gate_halves(const Activation& activation, std::vector<float>& sums) {
  const std::int64_t half = std::ssize(sums) / 2;
  apply_glu(activation, sums.data(), sums.data() + half, half);
  sums.resize(half);
}

void mix_experts_row(const ExpertGemv& op, const Routes& routes, int row) {
  const std::int64_t hidden = op.out.cols;
  const std::int64_t width = op.gated.cols;
  const std::vector<float> x = gemv_input_row(op.x, row);
  std::vector<float> sums = op.adds ? floats_of({op.out}, row) : std::vector<float>(hidden);
  for (int pair = row * routes.choices; pair < (row + 1) * routes.choices; ++pair) {
    if (routes.places[pair] < 0) continue;
    const int expert = routes.chosen[pair] - op.first_expert;
    const float weight = routes.weights[pair];
    std::vector<float> gated = biases_of(op.gate_up_bias, 2 * width * expert, 2 * width);
    add_products(gated, x, op.gate_up, 2 * width * expert, op.rule.weighs_inputs ? weight : 1);
    gate_halves(op.activation, gated);
    std::vector<float> own = biases_of(op.down_bias, hidden * expert, hidden);
    add_products(own, gated, op.down, hidden * expert);
    for (std::int64_t i = 0; i < hidden; ++i)
      sums[i] += (op.rule.weighs_inputs ? 1 : weight) * own[i];
  }
  if (op.shared.present()) {
    const bool has_gate = op.shared_gate.present();
    const float factor =
        op.shared_scale / (has_gate ? 1 + std::exp(-*op.shared_gate.at<float>(row)) : 1);
    const std::vector<float> shared = floats_of({op.shared}, row);
    for (std::int64_t i = 0; i < hidden; ++i) sums[i] += factor * shared[i];
  }
  store_row(sums.data(), {op.out}, row, op.out.dtype);
}

}  // namespace

void run_cpu(const Gemv& op, ThreadPool& pool) {
  validate(op);
  pool.for_each(op.x.values.rows, [&](std::int64_t row, int /*thread*/) {
    std::vector<float> sums = biases_of(op.bias, 0, op.weight.values.rows);
    add_products(sums, gemv_input_row(op.x, row), op.weight, 0);
    if (op.epilogue == Epilogue::kGlu) gate_halves(op.activation, sums);
    if (op.epilogue == Epilogue::kAdd) {
      const std::vector<float> earlier = floats_of(op.out, row);
      for (std::size_t i = 0; i < sums.size(); ++i) sums[i] += earlier[i];
    }
    store_row(sums.data(), op.out, row, op.x.values.dtype);
  });
  if (op.rope.qkv.present()) run_cpu(op.rope, pool);
}

void run_cpu(const ExpertGemv& op, ThreadPool& pool) {
  validate(op);
  Routes routes{op.batch.rows, op.rule.choices, op.rule.experts, op.first_expert, op.held_experts};
  std::vector<ExpertTile> memory(ceil_div(routes.bytes(), std::int64_t{sizeof(ExpertTile)}));
  routes.place_at(memory.data());
  run_cpu(RouteTokens{op.batch, op.rule, op.logits, op.bias, routes, op.log, op.expert_scales},
          pool);
  pool.for_each(routes.rows, [&](std::int64_t row, int /*thread*/) {
    mix_experts_row(op, routes, static_cast<int>(row));
  });
}

}  // namespace tokenmill
