#pragma once

#include "kernels/common/batch.h"
#include "kernels/common/op.h"
#include "plan/sampling_settings.h"

// Recurrent state is a checkpoint after a span's certain tokens, and what the layers need to redo
// the drafts that followed. The next span's start shows how many of those were accepted, and they
// are replayed before its own tokens. At position 0 the page may hold anything.

namespace tokenmill {

// One span, as every recurrent layer of the step sees it.
struct alignas(16) RecurrentSpan {
  std::byte* page = nullptr;
  std::byte* snapshot_page = nullptr;
  std::int32_t first_row = 0;
  std::int32_t tokens = 0;  // if 0, nothing else is set
  std::int32_t start = 0;
  std::int32_t certain = 0;
  std::int32_t replayed = 0;        // accepted drafts between the checkpoint and `start`
  std::int32_t snapshot_after = 0;  // tokens; 0 takes no snapshot

  // A prompt chunk that is wider than any draft check.
  TM_PORTABLE bool is_long() const {
    return tokens > kMaxDrafts + 1 && certain == tokens && replayed == 0;
  }
};

struct RecurrentPlan {
  RecurrentSpan* spans = nullptr;      // [span_count]
  std::int32_t* long_spans = nullptr;  // their count, then their indices in any order

  static std::int64_t bytes(const Batch& batch) {
    return batch.span_count * std::int64_t{sizeof(RecurrentSpan)} + (1 + batch.span_count) * 4;
  }
  // In `bytes` of memory, aligned to 16.
  static RecurrentPlan at(void* memory, const Batch& batch) {
    auto* spans = static_cast<RecurrentSpan*>(memory);
    return {spans, reinterpret_cast<std::int32_t*>(spans + batch.span_count)};
  }
};

// Fills the plan and moves each checkpoint's position on, once per step for all layers. No layer
// reads that position itself, so none of its blocks can see another's update.
struct PlanRecurrence {
  static constexpr const char* kName = "plan_recurrence";
  Batch batch{};
  StateRef position{};  // fixed state: one int32
  RecurrentPlan plan{};

  TM_PORTABLE RecurrentSpan advance(int index) const {
    const BatchSpan& given = batch.spans[index];
    if (given.tokens == 0) return {};
    const StateRef whole_page{position.kind, 0};
    const int end = given.start + given.certain;
    std::int32_t& checkpoint = *batch.page<std::int32_t>(given, position, 0);
    RecurrentSpan span{.page = batch.page<std::byte>(given, whole_page, 0),
                       .first_row = given.first_row,
                       .tokens = given.tokens,
                       .start = given.start,
                       .certain = given.certain,
                       .replayed = given.start == 0 ? 0 : given.start - checkpoint};
    checkpoint = end;
    if (given.snapshot_at > given.start && given.snapshot_at <= end) {
      span.snapshot_page = batch.page<std::byte>(given, whole_page, 1);
      span.snapshot_after = given.snapshot_at - given.start;
      *batch.page<std::int32_t>(given, position, 1) = given.snapshot_at;
    }
    return span;
  }
};

void run_cpu(const PlanRecurrence& op, ThreadPool& pool);
void run_cuda(const PlanRecurrence& op, CudaStream& stream);

}  // namespace tokenmill
