#pragma once

#include "kernels/draft/draft.h"
#include "layers/step.h"

// What the drafters that are networks share: passes of one row per sequence, a draft from each.

namespace tokenmill {

inline std::int32_t* keep_words(Step& step, int count) {
  return static_cast<std::int32_t*>(step.keep_bytes(count * std::int64_t{sizeof(std::int32_t)}));
}

inline DraftRows keep_draft_rows(Step& step, int max_positions) {
  const int count = step.batch().span_count;
  const bool has_offsets = step.batch().rope_positions != step.batch().positions;
  return {
      .count = count,
      .max_positions = max_positions,
      .spans = static_cast<BatchSpan*>(step.keep_bytes(count * std::int64_t{sizeof(BatchSpan)})),
      .token_ids = keep_words(step, count),
      .positions = keep_words(step, count),
      .row_spans = keep_words(step, count),
      .rope_positions = has_offsets ? keep_words(step, count) : nullptr};
}

// `batch` is the step's, whose pages the rows use.
inline Batch batch_of_draft_rows(Batch batch, const DraftRows& rows) {
  batch.rows = batch.span_count = rows.count;
  batch.max_span_tokens = 1;
  batch.wide = {};
  batch.spans = rows.spans;
  batch.token_ids = rows.token_ids;
  batch.set_positions(rows.positions);
  if (rows.rope_positions != nullptr) batch.rope_positions = rows.rope_positions;
  batch.segment_rows = nullptr;
  batch.row_spans = rows.row_spans;
  batch.attended_pairs = batch.context_tokens;
  return batch;
}

}  // namespace tokenmill
