#pragma once

#include <deque>

#include "scheduler/scheduler.h"
#include "tokenmill/weights.h"

namespace tokenmill {

// Why a request cannot run, if so.
std::optional<std::string> obstacle_to_requests(const Readiness& readiness);

// Accepted requests on their way to the scheduler. They wait here during a pause, and behind a
// command that needs the engine drained.
class RequestGate {
 public:
  explicit RequestGate(Scheduler& scheduler) : scheduler_(scheduler) {}

  // Ids ascend.
  void add(std::unique_ptr<RequestState> state) { waiting_.push_back(std::move(state)); }
  void cancel(RequestId request, std::optional<int> choice);
  // Those up to `last`, here and in the scheduler, which has no later ones.
  void end_all(RequestId last, const std::optional<std::string>& error);
  // Lets those up to `last` through, or fails them if the engine cannot run them.
  void pass(RequestId last, Readiness readiness);

  // It applies to the requests after `last`.
  void pause(RequestId last, bool hold);
  void resume();
  bool paused() const { return paused_after_.has_value(); }
  bool holds() const { return holds_; }

 private:
  RequestId submit_first();

  Scheduler& scheduler_;
  std::deque<std::unique_ptr<RequestState>> waiting_;
  std::multimap<RequestId, int> cancelled_choices_;  // of those
  std::optional<RequestId> paused_after_;
  bool holds_ = false;
};

}  // namespace tokenmill
