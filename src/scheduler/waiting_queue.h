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

  void push(Job& job) {
    by_age_.emplace_hint(by_age_.end(), job.id, &job);
    by_priority_.emplace_hint(by_priority_.end(), -job.request.priority, job.id);
  }

  void erase(const Job& job) {
    by_age_.erase(job.id);
    by_priority_.erase({-job.request.priority, job.id});
  }

  Job& front() const {
    return *(overtakes_ < kMostOvertakes ? by_age_.at(by_priority_.begin()->second)
                                         : by_age_.begin()->second);
  }

  Job& pop() {
    Job& job = front();
    if (&job == by_age_.begin()->second) {
      job.overtaken = std::exchange(overtakes_, 0);
    } else {
      ++overtakes_;
    }
    erase(job);
    return job;
  }

 private:
  std::map<RequestId, Job*> by_age_;
  std::set<std::pair<float, RequestId>> by_priority_;
  int overtakes_ = 0;
};

}  // namespace tokenmill
