#pragma once

#include <deque>
#include <map>
#include <span>
#include <string>

#include "plan/plan.h"

namespace tokenmill {

// The host's side of the draft pool: it keeps ended sequences until plans have carried them to the
// device's ring.
class DraftPool {
 public:
  // Different salts never get the same scope.
  std::int32_t cache_namespace(const std::string& salt);
  void add(std::int32_t scope, std::span<const std::int32_t> tokens);
  // Moves what waits into the plan, as far as its lists may grow to `list_words`.
  void send(StepPlan& plan, int list_words);

 private:
  std::map<std::string, std::int32_t> scopes_;
  std::int32_t next_scope_ = 0;
  std::deque<PoolEntry> waiting_;
  std::int32_t written_ = 0;
};

}  // namespace tokenmill
