#include "engine/mailbox.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "device/profiler.h"
#include "engine/request_gate.h"

namespace tokenmill {
namespace {

template <class T>
std::vector<T> take_all(std::deque<T>& items) {
  std::vector<T> taken(std::make_move_iterator(items.begin()),
                       std::make_move_iterator(items.end()));
  items.clear();
  return taken;
}

// Drops the oldest to make room.
template <class T>
void push_bounded(std::deque<T>& items, T item, std::size_t most) {
  items.push_back(std::move(item));
  if (items.size() > most) items.pop_front();
}

}  // namespace

Mailbox::Mailbox(const EngineConfig& config)
    : max_queued_(config.scheduler.max_queued_requests),
      max_iterations_(config.iteration_stats_size),
      max_events_(config.kv_cache.event_buffer_size) {}

void Mailbox::throw_stopped() const {
  if (failure_) fail<EngineStopped>("the engine has died: {}", *failure_);
  fail<EngineStopped>("the engine has been shut down");
}

void Mailbox::require_other_thread() const {
  require(!on_engine_thread(), "a callback cannot wait for its engine, which is waiting for it");
}

std::int64_t Mailbox::queued() const {
  return static_cast<std::int64_t>(last_id_) - statistics_.active_requests -
         statistics_.finished_requests;
}

void Mailbox::check_room(std::size_t requests) const {
  if (closed_) throw_stopped();
  if (refusal_) throw EngineNotReady(*refusal_);
  require<QueueFull>(queued() + static_cast<std::int64_t>(requests) <= max_queued_,
                     "{} requests wait already, and {} more would pass max_queued_requests, {}",
                     queued(), requests, max_queued_);
}

std::vector<RequestId> Mailbox::post(std::vector<std::unique_ptr<RequestState>>& requests) {
  std::vector<RequestId> ids;
  ids.reserve(requests.size());
  const std::lock_guard lock(mutex_);
  check_room(requests.size());
  for (std::unique_ptr<RequestState>& state : requests) {
    state->id = ids.emplace_back(++last_id_);
    open_.insert(state->id);
    inbox_.requests.push_back(std::move(state));
  }
  has_work_.notify_one();
  return ids;
}

void Mailbox::cancel(const Cancellation& cancellation) {
  const std::lock_guard lock(mutex_);
  if (closed_ || !open_.contains(cancellation.request)) return;
  inbox_.cancellations.push_back(cancellation);
  has_work_.notify_one();
}

void Mailbox::run(Command command) {
  require_other_thread();
  auto outcome = command.outcome.get_future();
  std::unique_lock lock(mutex_);
  if (closed_) throw_stopped();
  command.last = last_id_;
  inbox_.commands.push_back(std::move(command));
  woken_ = true;
  has_work_.notify_one();
  lock.unlock();
  try {
    if (const std::optional<WireError> error = outcome.get()) error->raise();
  } catch (const std::future_error&) {
    lock.lock();
    throw_stopped();
  }
}

void Mailbox::request_stop() {
  const std::lock_guard lock(mutex_);
  closed_ = true;
  has_work_.notify_one();
}

template <class Ready>
void Mailbox::wait_for_mail(std::unique_lock<std::mutex>& lock, Timeout timeout,
                            const Ready& ready) {
  const auto done = [&] { return finished_ || ready(); };
  if (timeout && *timeout < kForever) {
    has_mail_.wait_for(lock, std::max(*timeout, std::chrono::milliseconds(0)), done);
  } else if (!done()) {
    require_other_thread();
    has_mail_.wait(lock, done);
  }
}

std::vector<Response> Mailbox::await(std::optional<RequestId> request, Timeout timeout) {
  std::unique_lock lock(mutex_);
  const auto ready = [&] {
    return request ? responses_.equal_range(*request)
                   : std::pair(responses_.begin(), responses_.end());
  };
  const auto spent = [&] { return request && !open_.contains(*request); };
  wait_for_mail(lock, timeout, [&] { return ready().first != ready().second || spent(); });
  const auto [first, end] = ready();
  if (first == end) {
    require(!spent(), "request {} is unknown, or its final response was already taken",
            request.value_or(0));
    if (finished_) throw_stopped();
  }
  std::vector<Response> taken;
  for (auto entry = first; entry != end; ++entry) taken.push_back(std::move(entry->second));
  responses_.erase(first, end);
  return taken;
}

Statistics Mailbox::statistics() const {
  const std::lock_guard lock(mutex_);
  Statistics statistics = statistics_;
  statistics.queued_requests = queued();
  return statistics;
}

std::vector<IterationStats> Mailbox::take_iteration_stats(Timeout timeout) {
  std::unique_lock lock(mutex_);
  wait_for_mail(lock, timeout, [&] { return !iterations_.empty() || max_iterations_ == 0; });
  return take_all(iterations_);
}

std::vector<KvCacheEvent> Mailbox::take_events(Timeout timeout) {
  std::unique_lock lock(mutex_);
  wait_for_mail(lock, timeout, [&] { return !events_.empty() || max_events_ == 0; });
  return take_all(events_);
}

std::vector<KernelTime> Mailbox::take_kernel_times() {
  const std::lock_guard lock(mutex_);
  return std::exchange(kernel_times_, {});
}

std::optional<std::string> Mailbox::failure() const {
  const std::lock_guard lock(mutex_);
  return failure_;
}

Readiness Mailbox::readiness() const {
  const std::lock_guard lock(mutex_);
  return readiness_;
}

void Mailbox::publish(const Readiness& readiness, bool holds) {
  const std::lock_guard lock(mutex_);
  readiness_ = readiness;
  refusal_ = holds ? std::nullopt : obstacle_to_requests(readiness);
}

void Mailbox::require_open() const {
  const std::lock_guard lock(mutex_);
  if (closed_) throw_stopped();
}

void Mailbox::require_room(std::size_t requests) const {
  const std::lock_guard lock(mutex_);
  check_room(requests);
}

void Mailbox::wake() {
  const std::lock_guard lock(mutex_);
  woken_ = true;
  has_work_.notify_one();
}

Mailbox::Inbox Mailbox::collect(bool wait) {
  std::unique_lock lock(mutex_);
  has_work_.wait(lock, [&] {
    return !wait || woken_ || closed_ || !inbox_.requests.empty() || !inbox_.cancellations.empty();
  });
  woken_ = false;
  inbox_.stop = closed_;
  return std::exchange(inbox_, {});
}

void Mailbox::deliver(Outbox outbox) {
  const bool wakes = !outbox.responses.empty() || outbox.iteration || !outbox.events.empty();
  std::unique_lock lock(mutex_);
  for (Response& response : outbox.responses) {
    const RequestId id = response.request;
    if (response.is_final) open_.erase(id);
    responses_.emplace(id, std::move(response));
  }
  statistics_ = outbox.statistics;
  if (outbox.iteration) push_bounded(iterations_, std::move(*outbox.iteration), max_iterations_);
  for (KvCacheEvent& event : outbox.events) push_bounded(events_, std::move(event), max_events_);
  for (const KernelTime& time : outbox.kernel_times) add_kernel_time(kernel_times_, time);
  lock.unlock();
  if (wakes) has_mail_.notify_all();
}

void Mailbox::close(const std::optional<std::string>& failure) {
  const std::lock_guard lock(mutex_);
  closed_ = true;
  failure_ = failure;
}

void Mailbox::finish() {
  const std::lock_guard lock(mutex_);
  for (const RequestId id : std::exchange(open_, {})) {
    responses_.emplace(id, Response{.request = id, .is_final = true, .error = failure_});
  }
  statistics_.active_requests = 0;
  statistics_.finished_requests = static_cast<std::int64_t>(last_id_);
  finished_ = true;
  has_mail_.notify_all();
}

}  // namespace tokenmill
