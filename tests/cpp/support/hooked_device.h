#pragma once

#include <atomic>
#include <functional>

#include "device/device.h"

namespace tokenmill {

// The CPU, with hooks that can stall or fail what it does.
class HookedDevice final : public Device {
 public:
  std::function<void()> before_copy = [] {};
  std::function<void()> before_allocate = [] {};
  int plain_streams = 0;  // this many come first, unhooked: only those can run ops
  std::atomic<int> bound_threads = 0;
  std::atomic<int> stream_waits = 0;

  DeviceKind kind() const override { return cpu_->kind(); }
  std::string name() const override { return cpu_->name(); }
  std::int64_t free_bytes() const override { return cpu_->free_bytes(); }
  const DeviceProfile& profile() const override { return cpu_->profile(); }
  Buffer allocate(std::int64_t bytes, const char* purpose) override {
    before_allocate();
    return cpu_->allocate(bytes, purpose);
  }
  Buffer allocate_host(std::int64_t bytes, const char* purpose) override {
    return allocate(bytes, purpose);
  }
  bool pins_host_memory() const override { return false; }
  std::unique_ptr<Stream> make_stream() override {
    if (plain_streams-- > 0) return cpu_->make_stream();
    return std::make_unique<HookedStream>(*this);
  }
  std::unique_ptr<Event> make_event(bool timed) override { return cpu_->make_event(timed); }
  void bind_thread() override { ++bound_threads; }

 private:
  struct HookedStream final : Stream {
    explicit HookedStream(HookedDevice& owner)
        : Stream(DeviceKind::kCpu), device(owner), inner(owner.cpu_->make_stream()) {}
    void copy(void* destination, const void* source, std::int64_t bytes) override {
      device.before_copy();
      inner->copy(destination, source, bytes);
    }
    void fill(void* destination, std::uint8_t value, std::int64_t bytes) override {
      inner->fill(destination, value, bytes);
    }
    void record(Event& event) override { inner->record(event); }
    void wait(Event& /*event*/) override { ++device.stream_waits; }
    void synchronize() override {}
    std::unique_ptr<Graph> capture(const std::function<void()>& body) override {
      return inner->capture(body);
    }
    void replay(const Graph& graph) override { inner->replay(graph); }

    HookedDevice& device;
    std::unique_ptr<Stream> inner;
  };

  std::unique_ptr<Device> cpu_ = open_cpu_device(1);
};

}  // namespace tokenmill
