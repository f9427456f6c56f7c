#include "device/readback.h"

#include <algorithm>
#include <atomic>

#include "support/device_test.h"
#include "support/hooked_device.h"
#include "tokenmill/error.h"

namespace tokenmill {
namespace {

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
