#include "engine/request_gate.h"

#include <algorithm>

#include "base/format.h"

namespace tokenmill {

std::optional<std::string> obstacle_to_requests(const Readiness& readiness) {
  if (readiness.weights_asleep) return "the engine's weights are asleep; wake it up";
  if (readiness.updating) return "the weights are being updated, and further buckets are to come";
  if (readiness.missing_tensors > 0) {
    return text("the weights are incomplete; update the missing tensors, such as {} ({} in all)",
                readiness.first_missing.front(), readiness.missing_tensors);
  }
  if (readiness.kv_cache_asleep) return "the engine's KV cache is asleep; wake it up";
  if (readiness.paused) return "generation is paused; resume it";
  return std::nullopt;
}

void RequestGate::cancel(RequestId request, std::optional<int> choice) {
  const auto found = std::ranges::lower_bound(waiting_, request, {}, &RequestState::id);
  if (found != waiting_.end() && (*found)->id == request) {
    if (choice && (*found)->sequences.size() > 1) {
      cancelled_choices_.emplace(request, *choice);
      return;
    }
    if (choice.value_or(0) != 0) return;
    scheduler_.submit(std::move(*found));
    waiting_.erase(found);
    cancelled_choices_.erase(request);
  }
  scheduler_.cancel(request, choice);
}

RequestId RequestGate::submit_first() {
  const RequestId id = waiting_.front()->id;
  scheduler_.submit(std::move(waiting_.front()));
  waiting_.pop_front();
  while (const auto choice = cancelled_choices_.extract(id)) scheduler_.cancel(id, choice.mapped());
  return id;
}

void RequestGate::end_all(RequestId last, const std::optional<std::string>& error) {
  while (!waiting_.empty() && waiting_.front()->id <= last) submit_first();
  scheduler_.end_all(error);
}

void RequestGate::pass(RequestId last, Readiness readiness) {
  while (!waiting_.empty() && waiting_.front()->id <= last) {
    readiness.paused = paused_after_ && waiting_.front()->id > *paused_after_;
    if (readiness.paused && holds_) return;
    const std::optional<std::string> obstacle = obstacle_to_requests(readiness);
    waiting_.front()->not_ready = obstacle.has_value();
    const RequestId id = submit_first();
    if (obstacle) scheduler_.fail(id, *obstacle);
  }
}

void RequestGate::pause(RequestId last, bool hold) {
  paused_after_ = paused_after_.value_or(last);
  holds_ = hold;
}

void RequestGate::resume() {
  paused_after_.reset();
  holds_ = false;
}

}  // namespace tokenmill
