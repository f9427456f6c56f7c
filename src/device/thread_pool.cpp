#include "device/thread_pool.h"

#include <sched.h>

#include <algorithm>

#include "base/error.h"
#include "device/control_group.h"

namespace tokenmill {
namespace {

constexpr int kSpinsBeforeSleep = 1 << 13;

// Yields now and then, so that more threads than cores still make progress.
void relax(int spins) {
  if (spins % 256 == 255) {
    std::this_thread::yield();
    return;
  }
#ifdef __x86_64__
  __builtin_ia32_pause();
#endif
}

}  // namespace

ThreadPool::ThreadPool(int threads) {
  try {
    for (int thread = 1; thread < threads; ++thread) {
      workers_.emplace_back([this, thread] { work(thread); });
    }
  } catch (const std::exception& error) {
    stop();
    fail<OutOfMemory>("only {} of {} threads could start: {}; lower cpu_threads", size(), threads,
                      error.what());
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping_ = true;
  ++round_;
  round_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

int ThreadPool::available_cores() {
  cpu_set_t allowed;
  auto cores = static_cast<std::int64_t>(std::thread::hardware_concurrency());
  if (sched_getaffinity(0, sizeof(allowed), &allowed) == 0) cores = CPU_COUNT(&allowed);
  cores = std::min(cores, control_group_cores().value_or(cores));
  return static_cast<int>(std::max<std::int64_t>(cores, 1));
}

void ThreadPool::run(std::int64_t tasks, const void* context, Call call) {
  if (tasks <= 1 || workers_.empty()) {
    for (std::int64_t task = 0; task < tasks; ++task) call(context, task, 0);
    return;
  }
  context_ = context;
  call_ = call;
  tasks_ = tasks;
  unfinished_ = tasks;
  untaken_ = tasks;
  ++round_;
  round_.notify_all();
  drain(0);
  for (unsigned spins = 0; unfinished_ != 0; ++spins) relax(static_cast<int>(spins % 256));
}

void ThreadPool::drain(int thread) {
  std::int64_t left = untaken_;
  while (left > 0) {
    if (!untaken_.compare_exchange_weak(left, left - 1)) continue;
    call_(context_, tasks_ - left, thread);
    --unfinished_;
    left = untaken_;
  }
}

void ThreadPool::work(int thread) {
  for (std::uint32_t seen = 0; !stopping_;) {
    for (int spins = 0; round_ == seen && spins < kSpinsBeforeSleep; ++spins) relax(spins);
    round_.wait(seen);
    seen = round_;
    drain(thread);
  }
}

}  // namespace tokenmill
