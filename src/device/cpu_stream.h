#pragma once

#include <functional>
#include <vector>

#include "device/stream.h"
#include "device/thread_pool.h"

namespace tokenmill {

// Runs work at once, on the caller's thread and the pool. Its graphs replay frozen arguments as
// CUDA's do, so that tests without a GPU find what a capture would get wrong.
class CpuStream final : public Stream {
 public:
  explicit CpuStream(ThreadPool& pool) : Stream(DeviceKind::kCpu), pool_(pool) {}

  ThreadPool& pool() const { return pool_; }

  template <class Work>
  void enqueue(const Work& work) {
    if (recording_ != nullptr) {
      recording_->emplace_back(work);
    } else {
      work();
    }
  }

  void copy(void* destination, const void* source, std::int64_t bytes) override;
  void fill(void* destination, std::uint8_t value, std::int64_t bytes) override;
  void record(Event& event) override;
  void wait(Event& /*event*/) override {}
  void synchronize() override {}
  std::unique_ptr<Graph> capture(const std::function<void()>& body) override;
  void replay(const Graph& graph) override;

 private:
  ThreadPool& pool_;
  std::vector<std::function<void()>>* recording_ = nullptr;
};

}  // namespace tokenmill
