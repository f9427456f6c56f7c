#pragma once

#include <algorithm>

#include "cache/state_cache.h"
#include "scheduler/capacity.h"
#include "scheduler/feature_cache.h"
#include "scheduler/request_state.h"

namespace tokenmill {

// Fills one plan with spans, within the step's limits and the pages that can be had. A sequence
// that does not fit is left out, or given fewer tokens.
class StepBuilder {
 public:
  struct Pools {
    StateCache& cache;
    FeatureCache& features;
    Capacity& capacity;
  };

  StepBuilder(const StepLimits& limits, const Pools& pools, StepPlan& plan, int draft_reach)
      : limits_(limits),
        cache_(pools.cache),
        features_(pools.features),
        capacity_(pools.capacity),
        plan_(plan),
        draft_reach_(draft_reach),
        rows_(limits.rows) {}

  int rows_left() const { return std::max(rows_ - plan_.totals.rows, 0); }
  void leave_rows(int most) { rows_ = std::min(rows_, plan_.totals.rows + most); }

  // The device's newest token, and up to `drafts` of its drafts.
  void add_generation(Sequence& sequence, int drafts);
  // Up to `tokens` of those that the host knows, or more to finish an image that must be whole.
  void add_chunk(Sequence& sequence, int tokens);

  // One span for each of the leader's beams, or none: their newest tokens, or after a preemption
  // some of those before. No span that comes earlier may be moved afterwards.
  void add_beams(Sequence& leader);

  // Puts the spans so far that have one adapter side by side, so that they share each read of it.
  void group_by_adapter();

  // The sequences that were left out because the pool is full, in the order they were tried.
  const std::vector<Sequence*>& starved() const { return starved_; }
  // Whether a sequence was left out because its mask is not ready.
  bool awaits_masks() const { return awaits_masks_; }

 private:
  int reserve(Sequence& sequence, int positions);
  int reserve_for_drafter(Sequence& sequence, int span_end);
  bool must_await_mask(const Sequence& sequence);
  bool resume(Sequence& sequence);
  void note_if_starved(Sequence& sequence);
  int logit_room(RowFormat format) const;
  bool has_table_room(const Sequence& sequence) const;
  int finish_whole_segment(const Sequence& sequence, int start, int end) const;
  int fetch_features(const Sequence& sequence, int start, int end);
  void add_segment_rows(Sequence& sequence, int start, int end);
  void set_up(Sequence& sequence, Span& span);
  int reserve_for_beams(Sequence& leader, int positions);
  void begin_beam_group(Sequence& leader, int spans, int width);
  void append(Sequence& sequence, Span span);

  const StepLimits& limits_;
  StateCache& cache_;
  FeatureCache& features_;
  Capacity& capacity_;
  StepPlan& plan_;
  int draft_reach_;
  int rows_;
  int returned_rows_ = 0;
  int table_entries_ = 0;
  int output_backlog_ = 0;
  bool awaits_masks_ = false;
  std::vector<Sequence*> starved_;
};

}  // namespace tokenmill
