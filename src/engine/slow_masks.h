#pragma once

#include <functional>
#include <map>

#include "base/task_threads.h"
#include "scheduler/scheduler.h"

namespace tokenmill {

// Sets the bits of the tokens that the constraint allows next, and clears all others.
void fill_mask(Constraint& constraint, std::span<std::uint32_t> mask, int vocab);

// A step waits for the masks that are made during it, so one costly grammar would slow every
// request. A sequence whose masks keep taking long has each made in the background instead, and
// sits out the steps that run meanwhile. Only independent constraints can.
class SlowMasks {
 public:
  // `wake` is called when a mask is ready.
  SlowMasks(Scheduler& scheduler, int vocab, std::function<void()> wake);

  // How many masks are made at a time, here or within a step.
  int threads() const { return threads_; }

  // Both are for a sequence that the ticket's step samples. The first decides from the time that
  // its masks took where the next is made. The second gives it the one that is ready, or throws
  // what its constraint threw.
  void charge(Sequence& sequence, std::chrono::nanoseconds time, int ticket);
  void take(Sequence& sequence, std::span<std::uint32_t> mask, int ticket);
  // Once that step has committed.
  void start(int ticket);

 private:
  void make(BackgroundMask& next) const;

  Scheduler& scheduler_;
  const int vocab_;
  const int threads_;
  const std::function<void()> wake_;
  std::map<int, std::vector<std::pair<RequestId, int>>> due_;  // choices, by ticket
  TaskThreads makers_;                                         // last, so that they end first
};

}  // namespace tokenmill
