#include "scheduler/feature_cache.h"

namespace tokenmill {

std::shared_ptr<const Features> FeatureCache::fetch(const std::string& scope,
                                                    const PromptSegment& segment,
                                                    TowerAdapter adapter, StepPlan& plan) {
  auto entry = entries_.find({scope, segment.digest});
  while (entry == entries_.end()) {
    if (full_) return nullptr;
    if (const std::optional<ListRef> rows = free_.allocate(segment.end - segment.begin)) {
      plan.segments.tower_runs.push_back({segment.content, rows->first, adapter});
      entry = entries_.try_emplace({scope, segment.digest}, std::make_shared<Features>()).first;
      entry->second->rows = *rows;
    } else {
      full_ = !evict_one();
    }
  }
  entry->second->last_plan = plans_;
  return entry->second;
}

// The one that was read longest ago.
bool FeatureCache::evict_one() {
  auto victim = entries_.end();
  std::int64_t oldest = plans_;
  for (auto entry = entries_.begin(); entry != entries_.end(); ++entry) {
    if (entry->second.use_count() > 1 || entry->second->last_plan >= oldest) continue;
    oldest = entry->second->last_plan;
    victim = entry;
  }
  if (victim == entries_.end()) return false;
  free_.free(victim->second->rows);
  entries_.erase(victim);
  return true;
}

void FeatureCache::clear() {
  std::erase_if(entries_, [&](const auto& entry) {
    if (entry.second.use_count() > 1) return false;
    free_.free(entry.second->rows);
    return true;
  });
}

bool FeatureCache::any_held() const {
  return std::ranges::any_of(entries_,
                             [](const auto& entry) { return entry.second.use_count() > 1; });
}

}  // namespace tokenmill
