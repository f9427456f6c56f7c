#pragma once

#include <array>
#include <map>
#include <optional>

#include "plan/sampling_settings.h"

namespace tokenmill {

// A rough model of a step's time, in steps of one row.
struct StepCosts {
  double balance_rows = 1;   // where arithmetic takes as long as reading the weights
  bool has_experts = false;  // so that more rows read more weights
  double draft = 0;          // proposing one more draft, as a share of a step without any
};

// With neither member, every step proposes the most.
struct DraftRule {
  std::map<int, int> schedule{};  // as in `SpeculationConfig`
  std::optional<StepCosts> costs{};
};

// Chooses how many drafts a step proposes. Given costs, that is the number with the most expected
// tokens per unit of time. Evidence fades towards a hopeful prior, so a drafter that was turned off
// is tried again.
class DraftPolicy {
 public:
  DraftPolicy(int most, DraftRule rule) : most_(most), rule_(std::move(rule)) {}

  // Once per step. The answer is at most `room`.
  int next_length(int sequences, int room);
  // Of rows for `room` drafts, the first `accepted` held. A draft that was not made is a miss.
  void observe(int room, int accepted);

 private:
  struct Evidence {
    double tried = 0;  // with all drafts before it accepted
    double accepted = 0;
  };

  int best_length(int sequences, int most) const;

  int most_;
  DraftRule rule_;
  std::array<Evidence, kMaxDrafts> depths_{};
};

}  // namespace tokenmill
