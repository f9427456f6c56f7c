#include "sampling/readback.h"

#include <algorithm>
#include <atomic>

#include "support/device_test.h"
#include "tokenmill/error.h"

namespace tokenmill {
namespace {

// The CPU, except that each copy first calls `before_copy`.
class HookedDevice final : public Device {
 public:
  std::function<void()> before_copy = [] {};
  std::atomic<int> bound_threads = 0;
  std::atomic<int> stream_waits = 0;

  DeviceKind kind() const override { return cpu_->kind(); }
  std::string name() const override { return cpu_->name(); }
  std::int64_t free_bytes() const override { return cpu_->free_bytes(); }
  bool has_fp8() const override { return false; }
  Buffer allocate(std::int64_t bytes, const char* purpose) override {
    return cpu_->allocate(bytes, purpose);
  }
  Buffer allocate_host(std::int64_t bytes, const char* purpose) override {
    return cpu_->allocate_host(bytes, purpose);
  }
  bool pins_host_memory() const override { return false; }
  std::unique_ptr<Stream> make_stream() override { return std::make_unique<HookedStream>(*this); }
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

class ReadbackTest : public DeviceTest {};
TM_TEST_ON_EACH_DEVICE(ReadbackTest);

TEST_P(ReadbackTest, EachTicketBringsWhatWasComputedBeforeIt) {
  constexpr int kDepth = 3;
  constexpr std::int64_t kBytes = 1 << 16;
  // On a GPU this keeps the compute stream behind the host, so that an early copy would show.
  const std::int64_t delay_bytes = on_gpu() ? 1 << 28 : 1;
  void* delay = poisoned(delay_bytes);
  auto* results = static_cast<std::uint8_t*>(poisoned(kDepth * kBytes));
  const Buffer host = device().allocate_host(kDepth * kBytes, "a test");
  for (const bool use_worker : {false, true}) {
    Readback readback(device(), stream(), kDepth, use_worker);
    for (int step = 0; step < 30; ++step) {
      const int ticket = step % kDepth;
      std::uint8_t* arrived = host.data<std::uint8_t>() + ticket * kBytes;
      readback.wait(ticket);
      if (step >= kDepth) {
        ASSERT_EQ(std::count(arrived, arrived + kBytes, step - kDepth), kBytes);
      }
      stream().fill(delay, 0, delay_bytes);
      stream().fill(results + ticket * kBytes, step, kBytes);
      readback.start(ticket, arrived, results + ticket * kBytes, kBytes);
    }
  }
}

TEST_P(ReadbackTest, RefusesATicketThatIsUnknownOrInUse) {
  Readback readback(device(), stream(), 1, true);
  EXPECT_THROW(readback.wait(1), InvalidArgument);
  readback.start(0, nullptr, nullptr, 0);
  EXPECT_THROW(readback.start(0, nullptr, nullptr, 0), InvalidArgument);
}

TEST(ReadbackWorker, TheNextStepLaunchesWhileACopyIsStalled) {
  HookedDevice device;
  std::atomic<int> copies = 0;
  std::atomic<bool> released = false;
  device.before_copy = [&] {
    ++copies;
    copies.notify_all();
    released.wait(false);
  };
  const auto compute = device.make_stream();
  std::uint8_t results[2] = {};
  std::uint8_t host[2] = {};
  Readback readback(device, *compute, 2, true);
  compute->fill(&results[0], 5, 1);
  readback.start(0, &host[0], &results[0], 1);
  copies.wait(0);

  compute->fill(&results[1], 6, 1);
  readback.start(1, &host[1], &results[1], 1);
  EXPECT_EQ(host[0], 0);

  released = true;
  released.notify_all();
  readback.wait(1);
  readback.wait(0);
  EXPECT_EQ(host[0], 5);
  EXPECT_EQ(host[1], 6);
  EXPECT_EQ(device.bound_threads, 1);
  EXPECT_EQ(device.stream_waits, 0);
}

TEST(ReadbackWorker, AFailureComesOutOfItsOwnWait) {
  HookedDevice device;
  int copies = 0;
  device.before_copy = [&] {
    if (++copies == 1) throw DeviceError("the link is down");
  };
  const auto compute = device.make_stream();
  const int result = 7;
  int host[2] = {};
  Readback readback(device, *compute, 2, true);
  readback.start(0, &host[0], &result, sizeof(int));
  readback.start(1, &host[1], &result, sizeof(int));
  readback.wait(1);
  EXPECT_EQ(host[1], 7);
  EXPECT_THROW(readback.wait(0), DeviceError);
  readback.start(0, &host[0], &result, sizeof(int));
  readback.wait(0);
  EXPECT_EQ(host[0], 7);
}

TEST(ReadbackWorker, DrainsWhenDestroyed) {
  HookedDevice device;
  device.before_copy = [] { std::this_thread::sleep_for(std::chrono::milliseconds(2)); };
  const auto compute = device.make_stream();
  const int result = 7;
  int host[4] = {};
  {
    Readback readback(device, *compute, 4, true);
    for (int i = 0; i < 4; ++i) readback.start(i, &host[i], &result, sizeof(int));
  }
  EXPECT_EQ(std::count(host, host + 4, 7), 4);
}

}  // namespace
}  // namespace tokenmill
