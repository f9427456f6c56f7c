#pragma once

#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

namespace tokenmill {

// The CPU back end's threads. Ops last microseconds, so workers spin briefly between them and sleep
// only when no more come.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);  // throws `OutOfMemory` if the system refuses one
  ~ThreadPool();

  int size() const { return static_cast<int>(workers_.size()) + 1; }

  // Calls `body(task, thread)` for each task in [0, tasks), on this thread and the workers;
  // `thread` is below `size()`. One caller at a time, and `body` must not throw.
  template <class Body>
  void for_each(std::int64_t tasks, const Body& body) {
    run(tasks, &body, [](const void* context, std::int64_t task, int thread) {
      (*static_cast<const Body*>(context))(task, thread);
    });
  }

  // The cores that affinity and the control group's quota leave this process.
  static int available_cores();

 private:
  using Call = void (*)(const void*, std::int64_t, int);

  void run(std::int64_t tasks, const void* context, Call call);
  void work(int thread);
  void drain(int thread);
  void stop();

  const void* context_ = nullptr;
  Call call_ = nullptr;
  std::int64_t tasks_ = 0;
  // A round ends when its tasks have, not when every worker has looked in: a worker that lost its
  // core holds up nothing that it has not taken.
  alignas(64) std::atomic<std::int64_t> untaken_ = 0;
  alignas(64) std::atomic<std::int64_t> unfinished_ = 0;
  alignas(64) std::atomic<std::uint32_t> round_ = 0;
  std::atomic<bool> stopping_ = false;
  std::vector<std::thread> workers_;
};

}  // namespace tokenmill
