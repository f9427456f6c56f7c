#include "layers/adapter_site.h"

#include "base/error.h"
#include "lora/target.h"

namespace tokenmill {

AdapterSite::AdapterSite(const LinearSpec& spec, const Weight& weight, const Scope& scope) {
  std::vector<AdapterTarget>* all = scope.context().adapter_targets;
  if (all == nullptr) return;
  targets_.first = static_cast<int>(all->size());
  int column = 0;
  for (const LinearPart& part : spec.parts) {
    if (targets_.count == 0 || all->back().module != part.module) {
      require<Error>(targets_.count < TargetRange::kMost, "{} fuses too many modules",
                     scope.path());
      all->push_back(
          {.module = part.module, .inputs = spec.inputs, .weight = weight, .first_row = column});
      ++targets_.count;
    }
    all->back().outputs.push_back(part.outputs);
    all->back().width += part.outputs.count;
    column += static_cast<int>(part.outputs.count);
    targets_.columns[targets_.count] = column;
  }
}

AdapterSite::AdapterSite(const Matrix& table, const Slice& tokens, const Scope& scope)
    : AdapterSite({.parts = {{scope.path(), Slice::whole(table.cols)}}, .inputs = tokens},
                  plain_weight(table), scope) {
  if (targets_.count > 0) scope.context().adapter_targets->back().embedding = true;
}

LowRank AdapterSite::prepare(Step& step, const Matrix& rows, const std::int32_t* gather) const {
  PlanAdapters plan{.batch = step.batch(), .rows = static_cast<int>(rows.rows), .gather = gather};
  void* tiles = step.once(gather != nullptr ? gather : plan.batch.row_spans, [&] {
    void* kept = step.keep_bytes(plan.tile_count() * std::int64_t{sizeof(AdapterTile)});
    plan.tiles = static_cast<AdapterTile*>(kept);
    step.run(plan);
    return kept;
  });
  // Room for splits even if there are none: the step that sizes the arena is too large for them.
  const int room =
      std::max(plan.rows, LowRank::kMostSplits * std::min(plan.rows, LowRank::kMostSplitRows));
  const int groups = step.lora_rank_groups();
  return {.tables = step.adapters(),
          .dtype = rows.dtype,
          .targets = targets_,
          .tiles = static_cast<const AdapterTile*>(tiles),
          .tile_count = plan.tile_count(),
          .rows = plan.rows,
          .groups = groups,
          .ranks = step.scratch(room, targets_.count * groups * kRankGroup, DType::kF32)};
}

Shrink AdapterSite::shrink(Step& step, const Matrix& x, const std::int32_t* gather) const {
  LowRank low = prepare(step, x, gather);
  if (!step.stream().deterministic()) low.splits = LowRank::splits_for(x.rows, x.cols);
  return {.low = low, .x = x};
}

void AdapterSite::add_to_embeddings(Step& step, const std::int32_t* rows, const Matrix& out) const {
  const Step::Frame frame(step);
  const LowRank low = prepare(step, out, nullptr);
  step.run(Shrink{.low = low, .token_ids = rows});
  step.run(Expand{.low = low, .out = out});
}

}  // namespace tokenmill
