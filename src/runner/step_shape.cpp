#include "runner/step_shape.h"

#include <algorithm>
#include <bit>

namespace tokenmill {
namespace {

static_assert(kMaxDrafts + 1 < WideSpans::kLeastTokens, "the host must know a wide span's start");

// Up to 128 rows a step costs what its weights do, so padding is nearly free; beyond that it is
// kept to a small share.
int next_graph_size(int size) {
  if (size < 8) return size * 2;
  return size +
         (size < 128 ? 8 : static_cast<int>(std::bit_floor(static_cast<unsigned>(size))) / 8);
}

}  // namespace

StepShape exact_shape(const StepPlan& plan) {
  WideSpans wide;
  for (const Span& span : plan.spans) {
    const int context = WideSpans::context_of(span.start, span.tokens);
    wide.context += context;
    if (context > 0) wide.longest = std::max(wide.longest, span.start + span.tokens);
    if (context == 0) wide.narrow_rows = span.first_row + span.tokens;
  }
  return {plan.totals.rows,
          static_cast<int>(plan.spans.size()),
          plan.totals.logit_rows,
          plan.totals.max_span_tokens,
          plan.totals.drafts,
          plan.totals.lora_rank_groups,
          wide,
          plan.totals.rows <= 4 && plan.totals.context_tokens <= 2048,
          !plan.segments.rows.empty(),
          !plan.beam_groups.empty()};
}

ShapeBuckets::ShapeBuckets(const GraphConfig& config, const StepLimits& limits)
    : padding_(config.padding), limits_(limits) {
  if (!config.enabled) return;
  sizes_ = config.sizes;
  if (sizes_.empty()) {
    const int largest = std::min(config.max_tokens, limits.rows);
    for (int size = 1; size < largest; size = next_graph_size(size)) sizes_.push_back(size);
    sizes_.push_back(largest);
  }
  for (int& size : sizes_) size = std::min(size, limits.rows);
  std::ranges::sort(sizes_);
}

std::optional<StepShape> ShapeBuckets::bucket(const StepShape& exact) const {
  if (exact.segments) return std::nullopt;
  const auto size = std::ranges::lower_bound(sizes_, exact.rows);
  if (size == sizes_.end() || (!padding_ && *size != exact.rows)) return std::nullopt;
  const int rows = *size;
  // Steps with prompts are rarer and more varied, so they share coarser shapes.
  int sequences = rows;
  int width = exact.max_span_tokens == 1 ? 1 : std::min(kMaxDrafts + 1, rows);
  if (exact.max_span_tokens > kMaxDrafts + 1) {
    const auto most = static_cast<unsigned>(std::max({exact.spans, exact.logit_rows, 8}));
    sequences = std::min(static_cast<int>(std::bit_ceil(most)), rows);
    width = rows;
  }
  return StepShape{rows,
                   std::min(sequences, limits_.slots),
                   std::min(sequences, limits_.logit_rows),
                   width,
                   exact.drafts,
                   exact.lora_rank_groups,
                   {},
                   exact.short_contexts,
                   /*segments=*/false,
                   exact.beams};
}

}  // namespace tokenmill
