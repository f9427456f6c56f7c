#pragma once

#include <cstdint>
#include <functional>
#include <memory>

namespace tokenmill {

enum class DeviceKind { kCpu, kCuda };

// A point in a stream's work.
class Event {
 public:
  virtual ~Event() = default;
  virtual bool reached() = 0;
  virtual void synchronize() = 0;
  // Both events must be timed and reached.
  virtual double seconds_since(const Event& earlier) const = 0;
};

// Recorded work whose arguments are frozen: a replay sees new data only through device memory.
class Graph {
 public:
  virtual ~Graph() = default;
};

// An ordered queue of work, used by one thread at a time.
class Stream {
 public:
  explicit Stream(DeviceKind kind) : kind_(kind) {}
  virtual ~Stream() = default;

  DeviceKind kind() const { return kind_; }
  // Whether every op gives a token the same bits, whatever else is in the step and however its
  // sequence was cut into spans.
  virtual bool deterministic() const { return true; }

  // Either side may be host or device memory.
  virtual void copy(void* destination, const void* source, std::int64_t bytes) = 0;
  virtual void fill(void* destination, std::uint8_t value, std::int64_t bytes) = 0;
  virtual void record(Event& event) = 0;
  virtual void wait(Event& event) = 0;
  virtual void synchronize() = 0;

  // Records what `body` puts on this stream, without running it.
  virtual std::unique_ptr<Graph> capture(const std::function<void()>& body) = 0;
  virtual void replay(const Graph& graph) = 0;

 private:
  DeviceKind kind_;
};

}  // namespace tokenmill
