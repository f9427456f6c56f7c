#include "scheduler/policies/draft_policy.h"

#include <algorithm>
#include <cmath>

namespace tokenmill {
namespace {

constexpr double kPriorAcceptance = 0.7;        // it weighs as much as one draft
constexpr double kEvidenceKept = 1 - 1.0 / 64;  // from one step to the next
constexpr double kLeastSpeedUp = 1.03;          // the costs are too rough to trust a smaller one
// Experts read more weights with each row, until a step is wide enough to use them all.
constexpr double kExpertGrowth = 0.4;
constexpr double kRowsForAllExperts = 64;

double step_cost(const StepCosts& costs, double rows) {
  const double weights =
      costs.has_experts ? std::pow(std::min(rows, kRowsForAllExperts), kExpertGrowth) : 1;
  return std::hypot(weights, rows / costs.balance_rows);
}

}  // namespace

int DraftPolicy::next_length(int sequences, int room) {
  const int most = std::min(most_, room);
  if (!rule_.schedule.empty()) {
    const auto entry = rule_.schedule.lower_bound(sequences);
    return entry == rule_.schedule.end() ? 0 : std::min(entry->second, most);
  }
  if (!rule_.costs) return most;
  for (Evidence& depth : depths_) {
    depth = {depth.tried * kEvidenceKept, depth.accepted * kEvidenceKept};
  }
  return best_length(std::max(sequences, 1), most);
}

int DraftPolicy::best_length(int sequences, int most) const {
  const StepCosts& costs = *rule_.costs;
  const double plain = step_cost(costs, sequences);
  int best = 0;
  double best_speed = kLeastSpeedUp;
  double reached = 1;  // the chance that every draft so far is accepted
  double tokens = 1;
  for (int length = 1; length <= most; ++length) {
    const Evidence& depth = depths_[length - 1];
    reached *= (depth.accepted + kPriorAcceptance) / (depth.tried + 1);
    tokens += reached;
    const double cost = step_cost(costs, sequences * (1.0 + length)) / plain + length * costs.draft;
    if (tokens / cost <= best_speed) continue;
    best = length;
    best_speed = tokens / cost;
  }
  return best;
}

void DraftPolicy::observe(int room, int accepted) {
  for (int depth = 0; depth < std::min(room, accepted + 1); ++depth) {
    depths_[depth].tried += 1;
    if (depth < accepted) depths_[depth].accepted += 1;
  }
}

}  // namespace tokenmill
