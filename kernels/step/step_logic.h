#pragma once

#include <cmath>
#include <cstring>

#include "kernels/step/step.h"

// What the step ops do for one span, on either device.

namespace tokenmill {

TM_PORTABLE void set_up_slot(const StepMemory& memory, const Span& planned, Lane lane) {
  const UploadHeader& header = memory.header();
  const SlotSetup& setup =
      reinterpret_cast<const SlotSetup*>(memory.uploaded + header.setups)[planned.setup];
  if (lane.index == 0) memory.slots[planned.slot] = Slot{.settings = setup.settings};
  for (int word = lane.index; word < setup.heap.words; word += lane.count) {
    memory.lists[setup.heap.first + word] =
        memory.uploaded[header.lists + setup.uploaded.first + word];
  }
}

// A span that sets up its slot has tokens from the host, so no lane reads what another writes.
TM_PORTABLE BatchSpan resolve_span(const StepMemory& memory, const Span& planned) {
  BatchSpan span{.first_row = planned.first_row,
                 .tokens = planned.tokens,
                 .start = planned.start,
                 .certain = planned.tokens,
                 .slot = planned.slot,
                 .adapter = planned.adapter,
                 .snapshot_at = planned.snapshot_at,
                 .long_rope = planned.long_rope};
  for (int kind = 0; kind < kMaxStateKinds; ++kind) {
    span.table[kind] = memory.header().tables[kind] + planned.table[kind];
  }
  if (planned.start != Span::kOnDevice) return span;
  const Slot& slot = memory.slots[planned.slot];
  const int room = slot.done != 0 ? 0 : slot.settings.max_length - 1 - slot.position;
  span.start = slot.position;
  if (span.tokens > 1 + slot.draft_count) span.tokens = 1 + slot.draft_count;
  if (span.tokens > room) span.tokens = room;
  span.certain = span.tokens > 0 ? 1 : 0;
  return span;
}

TM_PORTABLE void clear_row(const StepMemory& memory, int row) {
  memory.token_ids[row] = 0;
  memory.positions[row] = -1;
  if (memory.rope_positions != nullptr) memory.rope_positions[row] = -1;
  memory.row_spans[row] = -1;
}

TM_PORTABLE void clear_logit_row(const StepMemory& memory, int row) {
  memory.logit_rows[row] = LogitRow{};
  memory.logit_sources[row] = -1;
}

TM_PORTABLE void prepare_span(const PrepareStep& op, int index, Lane lane) {
  const StepMemory& memory = op.memory;
  const UploadHeader& header = memory.header();
  // All spans share the padding.
  const int first = index * lane.count + lane.index;
  const int stride = op.batch.span_count * lane.count;
  for (int row = header.rows + first; row < op.batch.rows; row += stride) clear_row(memory, row);
  for (int row = header.logit_rows + first; row < op.logit_rows; row += stride) {
    clear_logit_row(memory, row);
  }
  const auto added = static_cast<int>(op.added_logits.cols);
  for (int i = first; i < op.added_logits.rows * added; i += stride) {
    *op.added_logits.at<float>(i / added, i % added) = -INFINITY;
  }
  if (index >= header.span_count) {
    if (lane.index == 0) memory.spans[index] = BatchSpan{.first_row = header.rows};
    return;
  }

  const Span& planned = memory.planned(index);
  if (planned.setup >= 0) set_up_slot(memory, planned, lane);
  const BatchSpan span = resolve_span(memory, planned);
  if (lane.index == 0) memory.spans[index] = span;
  const Slot& slot = memory.slots[span.slot];
  const std::int32_t* input = memory.uploaded + header.tokens + planned.input;
  const int first_with_logits = planned.tokens - planned.scored - planned.sampled;
  for (int i = lane.index; i < planned.tokens; i += lane.count) {
    const int row = span.first_row + i;
    const int logit = i - first_with_logits;
    if (i >= span.tokens) {
      clear_row(memory, row);
      if (logit >= 0) clear_logit_row(memory, planned.first_logit + logit);
      continue;
    }
    std::int32_t token = 0;
    if (planned.start != Span::kOnDevice) {
      token = input[i];
    } else {
      token = i == 0 ? slot.newest : slot.drafts[i - 1];
    }
    memory.token_ids[row] = token;
    memory.positions[row] = span.start + i;
    if (memory.rope_positions != nullptr) {
      memory.rope_positions[row] = span.start + i + planned.rope_offset;
    }
    memory.row_spans[row] = index;
    op.batch.history(span, span.start + i) = token;
    if (logit < 0) continue;
    const bool scored = logit < planned.scored;
    const bool masked = !scored && planned.first_mask >= 0;
    memory.logit_sources[planned.first_logit + logit] = row;
    memory.logit_rows[planned.first_logit + logit] = {
        .span = index,
        .position = span.start + i + 1,
        .given = scored ? input[i + 1] : -1,
        .mask = masked ? planned.first_mask + logit - planned.scored : -1,
        .record = header.records + planned.row_record(logit, memory.vocab),
        .format = scored ? planned.scored_format : planned.sampled_format};
  }
}

TM_PORTABLE bool ends_sequence(const StepMemory& memory, const Slot& slot) {
  const SamplingSettings& settings = slot.settings;
  if (slot.position + 1 >= settings.max_length) return true;
  if (slot.position < settings.min_length) return false;
  for (int i = 0; i < settings.stop_tokens.words; ++i) {
    if (memory.lists[settings.stop_tokens.first + i] == slot.newest) return true;
  }
  return false;
}

TM_PORTABLE void accept_span(const StepMemory& memory, int index) {
  if (index >= memory.header().span_count) return;
  const Span& planned = memory.planned(index);
  const BatchSpan& span = memory.spans[index];
  Slot& slot = memory.slots[span.slot];
  const std::int32_t* records = memory.results + memory.header().records;
  int accepted = 0;
  for (bool goes_on = planned.sampled > 0 && span.tokens > 0; goes_on;) {
    const std::int32_t token = records[planned.row_record(planned.scored + accepted, memory.vocab)];
    slot.newest = token < 0 ? 0 : token;  // a drafter may still embed it
    slot.position = span.start + span.certain + accepted;
    slot.done = token < 0 || ends_sequence(memory, slot) ? 1 : 0;
    goes_on = slot.done == 0 && span.certain + accepted < span.tokens &&
              slot.drafts[accepted] == slot.newest;
    ++accepted;
  }
  slot.draft_count = 0;
  memory.record(planned).accepted = accepted;
  memory.record(planned).draft_count = 0;
}

TM_PORTABLE void report_span_drafts(const StepMemory& memory, int index) {
  if (index >= memory.header().span_count) return;
  const Span& planned = memory.planned(index);
  const Slot& slot = memory.slots[planned.slot];
  SpanRecord& record = memory.record(planned);
  record.draft_count = slot.draft_count;
  for (int i = 0; i < slot.draft_count; ++i) record.drafts[i] = slot.drafts[i];
}

TM_PORTABLE void report_span_outputs(const ReportOutputs& op, int index, Lane lane) {
  const StepMemory& memory = op.memory;
  if (index >= memory.header().span_count) return;
  const Span& planned = memory.planned(index);
  const BatchSpan& span = memory.spans[index];
  if (planned.output_backlog < 0 || span.tokens == 0) return;
  std::int32_t* record =
      memory.results + memory.header().records + planned.output_record(memory.vocab);
  const int first = span.start - planned.output_backlog;
  const int words = op.entries.stride / 4;
  for (int i = lane.index; i < (planned.output_backlog + span.tokens) * words; i += lane.count) {
    memcpy(record + i,
           op.entries.entry<std::byte>(op.batch, span, first + i / words) + i % words * 4, 4);
  }
}

}  // namespace tokenmill
