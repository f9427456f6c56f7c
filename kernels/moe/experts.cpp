// What the ops of an MoE layer share on every device.

#include "kernels/moe/experts.h"

#include <cmath>

#include "base/error.h"

namespace tokenmill {
namespace {

// A bound on `most_tiles()` for either height of tile.
std::int64_t tile_capacity(const Routes& routes) {
  return routes.pairs() / Routes::kShortTile + routes.held_experts;
}

}  // namespace

std::int64_t Routes::bytes() const {
  require(std::int64_t{rows} * choices < 1 << 30,
          "{} rows of {} experts each are too many for one step; lower max_num_tokens", rows,
          choices);
  return tile_capacity(*this) * std::int64_t{sizeof(ExpertTile)} +
         4 * (std::int64_t{4} * pairs() + kMostShares * held_experts + 2);
}

void Routes::place_at(void* memory) {
  tiles = static_cast<ExpertTile*>(memory);
  chosen = reinterpret_cast<std::int32_t*>(tiles + tile_capacity(*this));
  places = chosen + pairs();
  sources = places + pairs();
  counts = sources + pairs();
  claims = reinterpret_cast<unsigned*>(counts + kMostShares * held_experts);
  weights = reinterpret_cast<float*>(claims + 2);
}

Cost ExpertGemm::cost() const {
  const double experts = routes.experts;
  const double touched = 1 - std::pow(1 - routes.choices / experts, routes.rows);
  return {
      touched * static_cast<double>(weight.values.bytes()) +
          static_cast<double>(x.values.bytes() + out.values.bytes()),
      2 * static_cast<double>(routes.pairs() * weight.values.rows * weight.values.cols) / experts};
}

void validate(const RouterRule& rule, bool has_bias) {
  require(rule.experts > 0 && rule.experts <= kMaxExperts && rule.groups > 0 &&
              rule.groups <= kMaxExpertGroups && rule.experts % rule.groups == 0,
          "route: cannot choose among {} experts in {} groups", rule.experts, rule.groups);
  const int group_size = rule.experts / rule.groups;
  require(rule.choices > 0 && rule.choices <= kMaxExpertChoices &&
              rule.kept_groups <= rule.groups && rule.choices <= rule.kept_groups * group_size,
          "route: cannot choose {} experts from {} groups of {}", rule.choices, rule.kept_groups,
          group_size);
  const bool grouped = rule.kept_groups < rule.groups;
  require(
      !grouped || (rule.experts <= kUsualExperts && (rule.group_top == 1 || rule.group_top == 2)),
      "route: groups hold at most {} experts in all, and count their best 1 or 2, not {} and {}",
      kUsualExperts, rule.experts, rule.group_top);
  require(rule.logit_scale > 0, "route: logit_scale is {}, and must be positive", rule.logit_scale);
  require(!rule.sparse_mixer || !(rule.sigmoid || grouped || has_bias || rule.jitter < 0),
          "route: sparse_mixer goes with no sigmoid, groups, bias or negative jitter");
}

void validate(const RouteTokens& op) {
  const RouterRule& rule = op.rule;
  const Routes& routes = op.routes;
  validate(rule, op.bias != nullptr);
  require(op.logits.dtype == DType::kF32 && op.logits.rows == routes.rows &&
              op.logits.cols == rule.experts,
          "route: the logits must be FP32 [{}, {}]", routes.rows, rule.experts);
  require(routes.rows == op.batch.rows && routes.choices == rule.choices &&
              routes.experts == rule.experts && routes.held_experts > 0 &&
              routes.first_expert + routes.held_experts <= rule.experts,
          "route: the routes were made for another batch or rule");
}

void validate(const WeighInputs& op) {
  require(op.x.dtype != DType::kFp8 && op.x.cols % 8 == 0 && op.x.rows == op.routes.rows,
          "weigh_inputs: x is {} [{}, {}], for {} rows", name_of(op.x.dtype), op.x.rows, op.x.cols,
          op.routes.rows);
  require_matrix(op.out, op.routes.pairs(), op.x.cols, op.x.dtype, WeighInputs::kName, "out");
}

void validate(const ExpertGemm& op) {
  const Routes& routes = op.routes;
  require(routes.held_experts > 0 && op.weight.values.rows % routes.held_experts == 0,
          "expert_gemm: {} experts cannot share {} rows of weights", routes.held_experts,
          op.weight.values.rows);
  require(op.weight.scaling != Scaling::kBlock || op.out.values.cols % kScaleBlock == 0,
          "expert_gemm: {} outputs do not fill whole blocks of scales", op.out.values.cols);
  require_operand(op.x, op.gather ? routes.rows : routes.pairs(), op.weight.values.cols,
                  ExpertGemm::kName, "x");
  Gemm one_expert{.x = op.x,
                  .weight = op.weight,
                  .out = op.out,
                  .epilogue = op.epilogue,
                  .activation = op.activation};
  if (op.bias.present()) {
    require_matrix(op.bias, 1, op.weight.values.rows, op.bias.dtype, ExpertGemm::kName, "the bias");
    one_expert.bias = op.bias.col_range(0, op.outputs());
  }
  one_expert.x.values.rows = routes.pairs();
  one_expert.weight.values.rows = op.outputs();
  if (op.out.scaling == Scaling::kGroup && op.x.scaling == Scaling::kGroup) {
    one_expert.out.scaling = Scaling::kTensor;
  }
  validate(one_expert);
}

bool can_fuse(const ExpertGemm& op, [[maybe_unused]] Stream& stream) {
  if (op.out.scaling != Scaling::kGroup) return true;
  if constexpr (kHasCuda) {
    return stream.kind() == DeviceKind::kCuda && can_fuse_cuda(op, as_cuda(stream));
  }
  return false;
}

void validate(const CombineExperts& op) {
  const auto fits = [&](const Matrix& matrix, std::int64_t rows) {
    return matrix.rows == rows && matrix.cols == op.out.cols && matrix.dtype == op.out.dtype;
  };
  require(op.out.dtype != DType::kFp8 && op.out.cols % 8 == 0 && op.out.rows == op.routes.rows &&
              fits(op.values, op.routes.pairs()) &&
              (!op.shared.present() || fits(op.shared, op.routes.rows)),
          "combine: the inputs do not fit {} rows of {} {} values", op.routes.rows, op.out.cols,
          name_of(op.out.dtype));
  require(!op.shared_gate.present() || op.shared_gate.dtype == DType::kF32,
          "combine: the shared expert's gate must be FP32");
}

}  // namespace tokenmill
