#pragma once

#include <vector>

#include "cache/state_cache.h"
#include "scheduler/request_state.h"

namespace tokenmill {

// Decides, for one plan, who may be admitted and who may take pages.
//
// With the guarantee there is always an order in which every running sequence can finish on what is
// available and what those before it give back. Admission keeps it by projection: all grow by a
// block per round and leave when they are full, and the pool must hold the peak. Sequences do not
// really keep step, so a page is refused, stalling its sequence, if taking it would leave no order.
// Without the guarantee, whatever fits now is admitted, and the scheduler preempts.
class Capacity {
 public:
  // `holders` are all sequences that hold a slot. A candidate joins them after it is admitted.
  Capacity(const StateCache& cache, const std::vector<Sequence*>& holders, bool guarantee)
      : cache_(cache), holders_(holders), guarantee_(guarantee) {}

  // Whether the sequence just opened in `slot` can stay.
  bool admit(int slot);
  // The most that a running sequence may take now, in page costs.
  std::int64_t allowance(const Sequence& sequence);

 private:
  struct Round {  // the claims whose last block comes in this round
    std::int64_t sequences = 0;
    std::int64_t soon = 0;
    std::int64_t own = 0;
  };
  struct Turn {  // in the order of finishing
    std::int64_t need = 0;
    std::int64_t own = 0;
    std::int64_t room = 0;   // what is available once all earlier turns have finished
    std::int64_t spare = 0;  // the least left over at any earlier turn
  };

  Claim claim_of(const Sequence& sequence) const;
  std::int64_t need_of(const Claim& claim) const;
  void project(const Claim& claim);
  bool peak_fits() const;
  void order();

  const StateCache& cache_;
  const std::vector<Sequence*>& holders_;
  bool guarantee_;
  std::vector<Round> rounds_;
  std::int64_t projected_sharings_ = -1;
  std::vector<Turn> turns_;
  std::int64_t available_when_ordered_ = 0;
};

}  // namespace tokenmill
