#include "cache/retention.h"

#include <algorithm>
#include <limits>

namespace tokenmill {

Retention retention_of(const CacheParams& params, int prompt_length, int begin, int end) {
  Retention inherited;
  int inherited_from = -1;
  bool covered = false;
  std::optional<Retention> highest;
  const auto consider = [&](int from, int to, const Retention& retention) {
    if (from >= to) return;
    if (to > begin) {
      covered = covered || from < end;
      if (!highest || retention.priority > highest->priority) highest = retention;
    } else if (to > inherited_from) {
      inherited_from = to;
      inherited = retention.priority < Retention::kDefaultPriority ? retention : Retention{};
    }
  };
  for (const RetentionRange& range : params.prompt_retention) {
    consider(range.begin, std::min(range.end.value_or(prompt_length), prompt_length),
             range.retention);
  }
  if (params.output_retention.priority != Retention::kDefaultPriority) {
    consider(prompt_length, std::numeric_limits<int>::max(), params.output_retention);
  }
  return highest && (covered || highest->priority > inherited.priority) ? *highest : inherited;
}

}  // namespace tokenmill
