#include "device/cuda/virtual_memory.h"

#include "base/error.h"
#include "base/portable.h"
#include "device/cuda/cuda_stream.h"

#define TM_DRIVER(function) reinterpret_cast<decltype(&(function))>(find_driver_function(#function))

namespace tokenmill {
namespace {

struct MemoryCalls {
  decltype(&cuGetErrorString) describe = TM_DRIVER(cuGetErrorString);
  decltype(&cuMemGetAllocationGranularity) granularity = TM_DRIVER(cuMemGetAllocationGranularity);
  decltype(&cuMemAddressReserve) reserve = TM_DRIVER(cuMemAddressReserve);
  decltype(&cuMemAddressFree) unreserve = TM_DRIVER(cuMemAddressFree);
  decltype(&cuMemCreate) create = TM_DRIVER(cuMemCreate);
  decltype(&cuMemRelease) release = TM_DRIVER(cuMemRelease);
  decltype(&cuMemMap) map = TM_DRIVER(cuMemMap);
  decltype(&cuMemUnmap) unmap = TM_DRIVER(cuMemUnmap);
  decltype(&cuMemSetAccess) set_access = TM_DRIVER(cuMemSetAccess);
};

const MemoryCalls& memory_calls() {
  static const MemoryCalls calls;
  return calls;
}

void check_driver(CUresult status, const char* what) {
  if (status == CUDA_SUCCESS) return;
  const char* reason = nullptr;
  memory_calls().describe(status, &reason);
  fail<DeviceError>("CUDA failed while {}: {}", what, reason != nullptr ? reason : "unknown error");
}

}  // namespace

VirtualMemory::VirtualMemory(int gpu) {
  properties_.type = CU_MEM_ALLOCATION_TYPE_PINNED;  // to the device: it does not migrate
  properties_.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  properties_.location.id = gpu;
  check_driver(
      memory_calls().granularity(&page_bytes_, &properties_, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED),
      "preparing for sleep");
}

Buffer VirtualMemory::reserve(std::int64_t bytes) {
  const auto rounded = static_cast<std::size_t>(round_up(bytes, page_bytes()));
  CUdeviceptr address = 0;
  check_driver(memory_calls().reserve(&address, rounded, page_bytes_, 0, 0), "reserving addresses");
  auto* start = reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
  const std::lock_guard lock(mutex_);
  ranges_[start] = {rounded};
  return {start, bytes, [this](void* memory) { free(memory); }};
}

bool VirtualMemory::map(void* start) {
  const std::lock_guard lock(mutex_);
  Range& range = ranges_.at(start);
  if (range.mapped) return true;
  const MemoryCalls& driver = memory_calls();
  const auto address = reinterpret_cast<CUdeviceptr>(start);
  CUmemGenericAllocationHandle memory = 0;
  const CUresult created = driver.create(&memory, range.bytes, &properties_, 0);
  if (created == CUDA_ERROR_OUT_OF_MEMORY) return false;
  check_driver(created, "allocating memory");
  const CUresult mapped = driver.map(address, range.bytes, 0, memory, 0);
  driver.release(memory);  // it now lasts as long as it is mapped
  check_driver(mapped, "mapping memory");
  const CUmemAccessDesc access{properties_.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  const CUresult allowed = driver.set_access(address, range.bytes, &access, 1);
  range.mapped = allowed == CUDA_SUCCESS;
  if (!range.mapped) driver.unmap(address, range.bytes);
  if (allowed != CUDA_ERROR_OUT_OF_MEMORY) check_driver(allowed, "mapping memory");
  return range.mapped;
}

void VirtualMemory::unmap(void* start) {
  const std::lock_guard lock(mutex_);
  Range& range = ranges_.at(start);
  if (!range.mapped) return;
  check_driver(memory_calls().unmap(reinterpret_cast<CUdeviceptr>(start), range.bytes),
               "giving memory back");
  range.mapped = false;
}

// Like cudaFree, it waits for work that may use the memory, and reports no error.
void VirtualMemory::free(void* start) {
  cudaDeviceSynchronize();
  const std::lock_guard lock(mutex_);
  const Range range = ranges_.extract(start).mapped();
  const auto address = reinterpret_cast<CUdeviceptr>(start);
  if (range.mapped) memory_calls().unmap(address, range.bytes);
  memory_calls().unreserve(address, range.bytes);
}

}  // namespace tokenmill

#undef TM_DRIVER
