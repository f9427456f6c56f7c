#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <future>
#include <map>
#include <mutex>
#include <thread>
#include <unordered_set>

#include "parallel/channel.h"
#include "scheduler/request_state.h"
#include "tokenmill/engine.h"

namespace tokenmill {

class StepLoop;

constexpr std::chrono::hours kForever(24 * 365 * 10);  // a longer timeout would overflow the clock

// All that crosses between callers' threads and the engine's. No user's code runs under its lock:
// callbacks are neither called nor destroyed here.
class Mailbox {
 public:
  struct Cancellation {
    RequestId request = 0;
    std::optional<int> choice{};
  };
  // Work for the engine's thread. One that stops drops it unanswered.
  struct Command {
    enum class When : std::uint8_t {
      kBetweenSteps,
      kCommitted,  // with no step in flight
      kDrained,    // once the requests up to `last` have ended, and before any later one begins
    };
    When when = When::kBetweenSteps;
    std::function<void(StepLoop&, RequestId last)> run{};
    RequestId last = 0;  // that was accepted before it
    std::promise<std::optional<WireError>> outcome{};
  };
  struct Inbox {
    std::vector<std::unique_ptr<RequestState>> requests{};
    std::vector<Cancellation> cancellations{};
    std::vector<Command> commands{};
    bool stop = false;
  };
  struct Outbox {
    std::vector<Response> responses{};
    Statistics statistics{};
    std::optional<IterationStats> iteration{};
    std::vector<KvCacheEvent> events{};
    std::vector<KernelTime> kernel_times{};
  };

  explicit Mailbox(const EngineConfig& config);

  // For callers. `post` numbers the requests, and leaves them with the caller if it throws.
  std::vector<RequestId> post(std::vector<std::unique_ptr<RequestState>>& requests);
  void cancel(const Cancellation& cancellation);
  // Returns when it has run, and throws what it threw.
  void run(Command command);
  void request_stop();
  std::vector<Response> await(std::optional<RequestId> request, Timeout timeout);
  Statistics statistics() const;
  std::vector<IterationStats> take_iteration_stats(Timeout timeout);
  std::vector<KvCacheEvent> take_events(Timeout timeout);
  std::vector<KernelTime> take_kernel_times();
  std::optional<std::string> failure() const;
  Readiness readiness() const;
  void require_open() const;
  void require_room(std::size_t requests) const;  // throws what `post` would now
  bool on_engine_thread() const { return engine_thread_ == std::this_thread::get_id(); }

  // Ends the wait in `collect`, or else the next.
  void wake();

  // For the engine's thread, which calls this first.
  void attend() { engine_thread_ = std::this_thread::get_id(); }
  Inbox collect(bool wait);
  void deliver(Outbox outbox);
  // Unless it is ready or `holds` them, requests are refused.
  void publish(const Readiness& readiness, bool holds);
  // Refuses all further requests.
  void close(const std::optional<std::string>& failure);
  // Ends, with the failure, whatever has had no final response, and wakes everyone.
  void finish();

 private:
  template <class Ready>
  void wait_for_mail(std::unique_lock<std::mutex>& lock, Timeout timeout, const Ready& ready);
  [[noreturn]] void throw_stopped() const;
  void require_other_thread() const;
  std::int64_t queued() const;
  void check_room(std::size_t requests) const;

  std::int64_t max_queued_;
  std::size_t max_iterations_;
  std::size_t max_events_;
  std::atomic<std::thread::id> engine_thread_{std::thread::id()};

  mutable std::mutex mutex_;
  std::condition_variable has_work_;
  std::condition_variable has_mail_;
  Inbox inbox_;
  RequestId last_id_ = 0;
  std::unordered_set<RequestId> open_;  // without a final response
  std::multimap<RequestId, Response> responses_;
  Statistics statistics_;
  std::deque<IterationStats> iterations_;
  std::deque<KvCacheEvent> events_;
  std::vector<KernelTime> kernel_times_;
  std::optional<std::string> failure_;
  Readiness readiness_;
  std::optional<std::string> refusal_;
  bool woken_ = false;
  bool closed_ = false;
  bool finished_ = false;
};

}  // namespace tokenmill
