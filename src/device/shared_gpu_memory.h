#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include "device/device.h"

// CUDA IPC: another process on this machine maps a GPU's allocation. Only builds with CUDA have
// these functions.

namespace tokenmill {

struct SharedGpuAddress {
  std::string handle{};  // the same for all addresses in one allocation
  std::int64_t offset = 0;
};

// It makes the address's GPU this thread's. It gives nothing for memory that cudaMalloc did not
// give, such as torch's expandable segments.
std::optional<SharedGpuAddress> share_gpu_address(const void* address);
// On this thread's GPU. It has no data if that GPU cannot reach the memory, or the memory is this
// process's. Its size is not known.
Buffer map_shared_gpu_memory(const std::string& handle);

}  // namespace tokenmill
