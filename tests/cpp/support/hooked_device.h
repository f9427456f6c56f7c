#pragma once

#include <atomic>
#include <functional>

#include "device/device.h"

namespace tokenmill {

// Another device, by default a CPU of its own, with hooks that can stall or fail what it does and
// with its abilities misreported. The CPU's ops take FP8, so it can run the paths of a GPU that has
// it.
class HookedDevice final : public Device {
 public:
  explicit HookedDevice(bool fp8 = false, Device* real = nullptr)
      : real_(real != nullptr ? *real : *cpu_) {
    pretended = real_.profile();
    pretended.fp8 = pretended.block_fp8 = fp8;
  }

  DeviceProfile pretended;
  std::int64_t free = std::int64_t{1} << 30;
  std::function<void()> before_allocate = [] {};  // on the host too
  std::function<void()> before_copy;
  int plain_streams =
      0;  // with `before_copy`, only this many first streams lack it and can run ops
  std::atomic<int> allocations = 0;
  std::atomic<int> bound_threads = 0;
  std::atomic<int> stream_waits = 0;

  DeviceKind kind() const override { return real_.kind(); }
  std::string name() const override { return real_.name(); }
  std::int64_t free_bytes() const override { return free; }
  std::int64_t total_bytes() const override { return real_.total_bytes(); }
  const DeviceProfile& profile() const override { return pretended; }
  Buffer allocate(std::int64_t bytes, const char* purpose) override {
    before_allocate();
    ++allocations;
    return real_.allocate(bytes, purpose);
  }
  Buffer allocate_host(std::int64_t bytes, const char* purpose) override {
    before_allocate();
    return real_.allocate_host(bytes, purpose);
  }
  bool pins_host_memory() const override { return real_.pins_host_memory(); }
  Buffer allocate_releasable(std::int64_t bytes, const char* purpose) override {
    before_allocate();
    ++allocations;
    return real_.allocate_releasable(bytes, purpose);
  }
  void release(std::span<std::byte> buffer) override { real_.release(buffer); }
  void restore(std::span<std::byte> buffer) override {
    before_allocate();
    real_.restore(buffer);
  }
  std::unique_ptr<Stream> make_stream() override {
    if (!before_copy || plain_streams-- > 0) return real_.make_stream();
    return std::make_unique<HookedStream>(*this);
  }
  std::unique_ptr<Event> make_event(bool timed) override { return real_.make_event(timed); }
  void bind_thread() override {
    ++bound_threads;
    real_.bind_thread();
  }

 private:
  struct HookedStream final : Stream {
    explicit HookedStream(HookedDevice& owner)
        : Stream(DeviceKind::kCpu), device(owner), inner(owner.real_.make_stream()) {}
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
  Device& real_;
};

}  // namespace tokenmill
