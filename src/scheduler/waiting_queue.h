#pragma once

#include <map>
#include <set>
#include <utility>

#include "scheduler/request_state.h"

namespace tokenmill {

// Requests that have not been looked at yet: the highest priority first, and of those the oldest.
// So that none starves, the oldest of all goes next once enough others have overtaken it.
class WaitingQueue {
 public:
  static constexpr int kMostOvertakes = 32;

  bool empty() const { return by_age_.empty(); }

  void push(RequestState& state) {
    by_age_.emplace_hint(by_age_.end(), state.id, &state);
    by_priority_.emplace_hint(by_priority_.end(), -state.request.priority, state.id);
  }

  void erase(const RequestState& state) {
    by_age_.erase(state.id);
    by_priority_.erase({-state.request.priority, state.id});
  }

  RequestState& front() const {
    return *(overtakes_ < kMostOvertakes ? by_age_.at(by_priority_.begin()->second)
                                         : by_age_.begin()->second);
  }

  RequestState& pop() {
    RequestState& state = front();
    if (&state == by_age_.begin()->second) {
      state.overtaken = std::exchange(overtakes_, 0);
    } else {
      ++overtakes_;
    }
    erase(state);
    return state;
  }

 private:
  std::map<RequestId, RequestState*> by_age_;
  std::set<std::pair<float, RequestId>> by_priority_;
  int overtakes_ = 0;
};

}  // namespace tokenmill
