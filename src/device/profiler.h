#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "device/device.h"
#include "tokenmill/statistics.h"

namespace tokenmill {

// Adds `time` to the entry of its name.
void add_kernel_time(std::vector<KernelTime>& times, const KernelTime& time);

// Times the ops of one stream with an event after each.
class Profiler {
 public:
  Profiler(Device& device, Stream& stream) : device_(device), stream_(stream) {}

  // Charges the stream's time since the previous mark to `label`, or to nothing if that is null.
  void mark(const char* label, double bytes = 0, double flops = 0);
  // Adds the marks that the stream has passed to `times`, by name.
  void collect(std::vector<KernelTime>& times);

 private:
  struct Mark {
    std::unique_ptr<Event> event;
    const char* label;
    double bytes;
    double flops;
  };

  Device& device_;
  Stream& stream_;
  std::deque<Mark> marks_;
  std::vector<std::unique_ptr<Event>> spare_;
};

}  // namespace tokenmill
