#include "scheduler/draft_pool.h"

#include <algorithm>
#include <limits>

namespace tokenmill {
namespace {

constexpr std::size_t kMaxPoolScopes = 4096;
constexpr std::size_t kMaxPooledTokens = PoolEntry::kCapacity / 4;  // of one sequence: its last
constexpr int kMaxPoolEntriesPerStep = 8192;

}  // namespace

std::int32_t DraftPool::cache_namespace(const std::string& salt) {
  if (const auto known = scopes_.find(salt); known != scopes_.end()) return known->second;
  // A forgotten salt starts afresh, and only loses what it had in the pool.
  if (scopes_.size() >= kMaxPoolScopes) scopes_.clear();
  // With no scope left to give, later salts share nothing.
  if (next_scope_ == std::numeric_limits<std::int32_t>::max()) return -1;
  return scopes_[salt] = next_scope_++;
}

void DraftPool::add(std::int32_t scope, std::span<const std::int32_t> tokens) {
  for (const std::int32_t token : tokens.last(std::min(tokens.size(), kMaxPooledTokens))) {
    waiting_.push_back({token, scope});
  }
  waiting_.emplace_back();
  while (waiting_.size() > PoolEntry::kCapacity) waiting_.pop_front();
}

void DraftPool::send(StepPlan& plan, int list_words) {
  const auto first = static_cast<int>(plan.lists.size());
  const int count = std::min(
      {static_cast<int>(waiting_.size()), (list_words - first) / 2, kMaxPoolEntriesPerStep});
  for (int i = 0; i < count; ++i, waiting_.pop_front()) {
    plan.lists.insert(plan.lists.end(), {waiting_.front().token, waiting_.front().scope});
  }
  written_ += count;
  if (written_ >= 2 * PoolEntry::kCapacity) written_ -= PoolEntry::kCapacity;
  plan.totals.pool = {.added = {first, 2 * count}, .written = written_};
}

}  // namespace tokenmill
