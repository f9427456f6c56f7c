#pragma once

#include <compare>
#include <optional>
#include <vector>

#include "plan/plan.h"
#include "plan/wide_spans.h"
#include "tokenmill/config.h"

namespace tokenmill {

// All that a step's launches depend on. Steps of one shape can share a graph.
struct StepShape {
  int rows = 0;
  int spans = 0;
  int logit_rows = 0;
  int max_span_tokens = 0;
  int drafts = 0;            // to propose
  int lora_rank_groups = 0;  // of adapters
  WideSpans wide{};
  bool short_contexts = false;  // few rows over few cached tokens, for which attention has a kernel
  bool segments = false;        // some rows are a segment's. No graph serves such a step
  bool beams = false;

  auto operator<=>(const StepShape&) const = default;  // NOLINT(modernize-use-nullptr)
};

StepShape exact_shape(const StepPlan& plan);

// Pads small steps to a few shapes.
class ShapeBuckets {
 public:
  ShapeBuckets(const GraphConfig& config, const StepLimits& limits);

  // None if the step should launch directly.
  std::optional<StepShape> bucket(const StepShape& exact) const;

 private:
  std::vector<int> sizes_;  // ascending; empty if graphs are off
  bool padding_;
  StepLimits limits_;
};

}  // namespace tokenmill
