#pragma once

#include "kernels/sampling/sample_rules.h"
#include "kernels/step/step.h"

// The ops around a drafter that is a network: they feed it, and choose its tokens.

namespace tokenmill {

// out = sum + pending, rounded as the next norm will round it.
struct CopyResidual {
  static constexpr const char* kName = "copy_residual";
  Matrix sum{};      // [rows, hidden]
  Matrix pending{};  // likewise, or absent
  Matrix out{};      // likewise

  Cost cost() const { return {2.0 * static_cast<double>(out.bytes()), 0}; }
};

// The arrays of a batch with one row for each of the step's spans: the row whose output gives the
// span's next draft, or an inert one where drafting has stopped.
struct DraftRows {
  int count = 0;
  int max_positions = 0;  // the drafter's
  BatchSpan* spans = nullptr;
  std::int32_t* token_ids = nullptr;
  std::int32_t* positions = nullptr;
  std::int32_t* row_spans = nullptr;
  std::int32_t* rope_positions = nullptr;  // as in `StepMemory`

  TM_PORTABLE void clear(int index) const {
    spans[index] = BatchSpan{.first_row = index};
    token_ids[index] = 0;
    positions[index] = -1;
    if (rope_positions != nullptr) rope_positions[index] = -1;
    row_spans[index] = -1;
  }

  TM_PORTABLE void place(const StepMemory& memory, int index, int position, int token) const {
    if (position >= memory.planned(index).draft_end || position >= max_positions) {
      return clear(index);
    }
    BatchSpan span = memory.spans[index];
    span.first_row = index;
    span.start = position;
    span.tokens = span.certain = 1;
    span.snapshot_at = 0;
    spans[index] = span;
    token_ids[index] = token;
    positions[index] = position;
    if (rope_positions != nullptr) {
      rope_positions[index] = position + memory.planned(index).rope_offset;
    }
    row_spans[index] = index;
  }
};

// Gives each sequence that goes on the row that reads its newest token.
//
// A head pairs a position's features with the token after it, so for a head that is the step's last
// accepted row. It gets `sources`, which says where that is, and `next_tokens` for all rows. Rows
// of rejected drafts get some token; what they cache is overwritten before it is read.
struct BeginDrafts {
  static constexpr const char* kName = "begin_drafts";
  StepMemory memory{};
  Batch batch{};
  DraftRows rows{};
  std::int32_t* next_tokens = nullptr;  // [batch.rows]; null unless it is for a head
  std::int32_t* sources = nullptr;      // [rows.count], -1 for inert rows; likewise

  TM_PORTABLE int items() const { return batch.rows > rows.count ? batch.rows : rows.count; }

  TM_PORTABLE void run_item(int item) const {
    const bool for_head = next_tokens != nullptr;
    if (for_head && item < batch.rows) next_tokens[item] = token_after(item);
    if (item >= rows.count) return;
    if (for_head) sources[item] = -1;
    if (!memory.goes_on(item)) return rows.clear(item);
    const BatchSpan& span = batch.spans[item];
    const Slot& slot = memory.slots[span.slot];
    rows.place(memory, item, slot.position - (for_head ? 1 : 0), slot.newest);
    if (for_head) sources[item] = span.first_row + slot.position - 1 - span.start;
  }

  TM_PORTABLE int token_after(int row) const {
    const int index = batch.row_spans[row];
    if (index < 0) return 0;
    const Span& planned = memory.planned(index);
    const BatchSpan& span = batch.spans[index];
    const int next = batch.cache_index[row] + 1;
    if (planned.sampled == 0) {
      return memory.uploaded[memory.header().tokens + planned.input + next - span.start];
    }
    const Slot& slot = memory.slots[span.slot];
    return next < slot.position ? batch.history(span, next) : slot.newest;
  }
};

// Adds a draft to each live row's slot, and moves the row on to read it. The draw has the noise
// that the target will have there, so the two agree as often as their logits allow. Of the
// sequence's settings it applies only the temperature.
struct PickDrafts {
  static constexpr const char* kName = "pick_drafts";
  StepMemory memory{};
  DraftRows rows{};
  Matrix logits{};                       // [rows.count, choices] FP32
  const std::int32_t* tokens = nullptr;  // [choices]: the target's ids, unless they are the same

  Cost cost() const { return {static_cast<double>(logits.bytes()), 0}; }

  TM_PORTABLE int span_count() const { return rows.count; }
  TM_PORTABLE bool takes(int index) const { return rows.positions[index] >= 0; }
  TM_PORTABLE int token_of(int choice) const { return tokens != nullptr ? tokens[choice] : choice; }

  // The best of the lane's share of choices, as a number that is larger for a higher score, and
  // then for an earlier choice.
  TM_PORTABLE std::uint64_t search(int index, Lane lane) const {
    using sampling::Noise;
    const Slot& slot = memory.slots[rows.spans[index].slot];
    // Any colder, and the noise is lost in rounding.
    const bool drawn = slot.settings.temperature > 1e-4F && slot.settings.top_k != 1;
    const float sharpness = drawn ? 1 / slot.settings.temperature : 1;
    const Noise noise(slot.settings, slot.position + 1 + slot.draft_count);
    const float* row = logits.at<float>(index);
    const auto choices = static_cast<int>(logits.cols);
    float best_score = sampling::kBanned;
    int best = 0;
    for (int choice = lane.index; choice < choices; choice += lane.count) {
      float score = row[choice] * sharpness;
      if (drawn) {
        const std::uint64_t bits = noise.bits(token_of(choice));
        if (score + Noise::bound(bits) < best_score) continue;
        score += Noise::gumbel(bits);
      }
      if (score > best_score) {  // never for NaN
        best_score = score;
        best = choice;
      }
    }
    const auto bits = sampling::same_bits<std::uint32_t>(best_score);
    const std::uint32_t ordered = bits >> 31 != 0 ? ~bits : bits | 0x80000000U;
    return std::uint64_t{ordered} << 32 | ~static_cast<std::uint32_t>(best);
  }

  // Takes the best of all lanes.
  TM_PORTABLE void finish(int index, std::uint64_t best) const {
    Slot& slot = memory.slots[rows.spans[index].slot];
    const int token = token_of(static_cast<int>(~static_cast<std::uint32_t>(best)));
    slot.drafts[slot.draft_count++] = token;
    rows.place(memory, index, rows.positions[index] + 1, token);
  }
};

void run_cpu(const CopyResidual& op, ThreadPool& pool);
void run_cuda(const CopyResidual& op, CudaStream& stream);
void run_cpu(const BeginDrafts& op, ThreadPool& pool);
void run_cuda(const BeginDrafts& op, CudaStream& stream);
void run_cpu(const PickDrafts& op, ThreadPool& pool);
void run_cuda(const PickDrafts& op, CudaStream& stream);

}  // namespace tokenmill
