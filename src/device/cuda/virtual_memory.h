#pragma once

#include <cuda.h>

#include <map>
#include <mutex>

#include "device/device.h"

namespace tokenmill {

// Ranges of a GPU's addresses whose memory can be taken away and put back, so that graphs stay
// valid. Any thread that is bound to the GPU may call any method.
class VirtualMemory {
 public:
  explicit VirtualMemory(int gpu);

  std::int64_t page_bytes() const { return static_cast<std::int64_t>(page_bytes_); }
  // Addresses with no memory yet.
  Buffer reserve(std::int64_t bytes);
  // These two take the start of such a buffer, and may be repeated. The first is false if memory
  // runs out.
  bool map(void* start);
  void unmap(void* start);

 private:
  struct Range {
    std::size_t bytes = 0;
    bool mapped = false;
  };

  void free(void* start);

  CUmemAllocationProp properties_{};
  std::size_t page_bytes_ = 0;
  std::mutex mutex_;
  std::map<void*, Range> ranges_;
};

}  // namespace tokenmill
