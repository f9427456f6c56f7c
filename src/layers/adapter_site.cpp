#include "layers/adapter_site.h"

#include "base/error.h"
#include "kernels/lora/token_rows.h"
#include "lora/target.h"

namespace tokenmill {
namespace {

TokenTarget token_target(const Slice& held, const Scope& scope) {
  const int most = scope.context().added_tokens;
  return {.most_added = most, .added = held.first + held.count == held.total ? most : 0};
}

}  // namespace

AdapterSite::AdapterSite(const LinearSpec& spec, const Weight& weight, const Scope& scope) {
  std::vector<AdapterTarget>* all = scope.context().adapter_targets;
  if (all == nullptr) return;
  targets_.first = static_cast<int>(all->size());
  int column = 0;
  for (const LinearPart& part : spec.parts) {
    if (targets_.count == 0 || all->back().module != part.module ||
        all->back().piece != part.piece) {
      require<Error>(targets_.count < TargetRange::kMost, "{} fuses too many modules",
                     scope.path());
      all->push_back({.module = part.module,
                      .inputs = spec.inputs,
                      .weight = weight,
                      .first_row = column,
                      .piece = part.piece,
                      .padding = spec.padding});
      ++targets_.count;
    }
    all->back().outputs.push_back(part.outputs);
    all->back().piece_outputs.push_back(part.piece_outputs);
    all->back().width += part.outputs.count;
    column += static_cast<int>(part.outputs.count);
    targets_.columns[targets_.count] = column;
  }
}

AdapterSite::AdapterSite(const Matrix& table, const Slice& tokens, const Scope& scope)
    : AdapterSite({.parts = {{scope.path(), Slice::whole(table.cols)}}, .inputs = tokens},
                  plain_weight(table), scope) {
  if (targets_.count == 0) return;
  AdapterTarget& target = scope.context().adapter_targets->back();
  target.embedding = true;
  target.tokens = token_target(tokens, scope);
  added_tokens_ = static_cast<int>(target.tokens->added);
}

AdapterSite::AdapterSite(const Weight& weight, const Slice& tokens, const Matrix& bias, bool tied,
                         const Scope& scope)
    : AdapterSite({.parts = {{scope.path(), tokens}}, .inputs = Slice::whole(weight.inputs)},
                  weight, scope) {
  if (targets_.count == 0) return;
  TokenTarget& target =
      scope.context().adapter_targets->back().tokens.emplace(token_target(tokens, scope));
  target.tied = tied;
  target.bias = bias;
  added_tokens_ = static_cast<int>(target.added);
  targets_.columns[1] += added_tokens_;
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

void AdapterSite::adapt_embeddings(Step& step, const std::int32_t* rows, const Matrix& out) const {
  const Step::Frame frame(step);
  const LowRank low = prepare(step, out, nullptr);
  step.run(ReplaceEmbeddings{low.tables, targets_.first, step.batch(), rows, out});
  step.run(Shrink{.low = low, .token_ids = rows});
  step.run(Expand{.low = low, .out = out});
}

void AdapterSite::adapt_logits(Step& step, const Matrix& x, const std::int32_t* gather,
                               const Matrix& out) const {
  const Step::Frame frame(step);
  const Shrink first = shrink(step, x, gather);
  const LowRank& low = first.low;
  step.run(ReplaceLogits{low.tables, targets_.first, low.tiles, low.tile_count, x, out});
  step.run(first);
  step.run(Expand{.low = low, .out = out});
}

void AdapterSite::ban_absent_tokens(Step& step, const std::int32_t* gather, int vocab,
                                    const Matrix& logits) const {
  step.run(BanAbsentTokens{step.adapters(), targets_.first, step.batch(), gather, vocab, logits});
}

}  // namespace tokenmill
