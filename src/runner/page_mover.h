#pragma once

#include <array>

#include "device/device.h"
#include "plan/plan.h"

namespace tokenmill {

// Owns the memory of the two pools, and carries out a plan's copies within and between them.
class PageMover {
 public:
  PageMover(Device& device, const SlabLayout& layout, int depth);

  void allocate(std::int64_t device_slabs, std::int64_t host_slabs);
  const Buffer& pool() const { return pool_; }

  void copy_pages(const StepPlan& plan, Stream& compute);
  // Each direction has its own stream, so that both run beside the step and each other.
  void start_transfers(const StepPlan& plan, int ticket);
  void wait(int ticket);

 private:
  struct Direction {
    std::unique_ptr<Stream> stream;
    std::vector<std::unique_ptr<Event>> done;  // per ticket, like the next
    std::vector<bool> started;
  };

  Device& device_;
  const SlabLayout& layout_;
  Buffer pool_;
  Buffer host_pool_;
  std::array<Direction, 2> directions_;  // to the host, to the device
};

}  // namespace tokenmill
