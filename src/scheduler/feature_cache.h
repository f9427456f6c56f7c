#pragma once

#include <map>
#include <memory>
#include <string>

#include "plan/plan.h"
#include "scheduler/list_heap.h"
#include "scheduler/prompt_segments.h"

namespace tokenmill {

// A segment's rows in the segment table. They stay for as long as anyone holds this.
struct Features {
  ListRef rows{};
  std::int64_t last_plan = 0;  // that read them
};

// Which of the tower's results are in the segment table. Steps run in order, so a plan may
// overwrite rows that only earlier plans read.
class FeatureCache {
 public:
  explicit FeatureCache(const StepLimits& limits)
      : free_(limits.rows, limits.rows + limits.feature_rows) {}

  void begin_plan() {
    ++plans_;
    full_ = false;
  }
  // Adds a run of the tower to the plan, which must then be launched, unless the same content is
  // there under this scope. Null if there is no room before a later plan.
  std::shared_ptr<const Features> fetch(const std::string& scope, const PromptSegment& segment,
                                        TowerAdapter adapter, StepPlan& plan);
  // Drops all that nobody holds.
  void clear();
  bool any_held() const;

 private:
  bool evict_one();

  ListHeap free_;
  std::map<std::pair<std::string, Sha256>, std::shared_ptr<Features>> entries_;
  std::int64_t plans_ = 0;
  bool full_ = false;  // once one finds no room, none behind it takes any, so room will come
};

}  // namespace tokenmill
