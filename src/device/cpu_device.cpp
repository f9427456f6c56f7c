#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <limits>

#include "base/error.h"
#include "device/control_group.h"
#include "device/cpu_features.h"
#include "device/cpu_stream.h"
#include "device/device.h"

namespace tokenmill {
namespace {

struct CpuEvent final : Event {
  bool reached() override { return true; }
  void synchronize() override {}
  double seconds_since(const Event& earlier) const override {
    return std::chrono::duration<double>(time - static_cast<const CpuEvent&>(earlier).time).count();
  }
  std::chrono::steady_clock::time_point time;
};

struct CpuGraph final : Graph {
  std::vector<std::function<void()>> work;
};

class CpuDevice final : public Device {
 public:
  CpuDevice(int threads, const DeviceProfile& profile)
      : profile_(profile), pool_(threads > 0 ? threads : ThreadPool::available_cores()) {}

  DeviceKind kind() const override { return DeviceKind::kCpu; }
  std::string name() const override {
    return text("CPU, {} thread{}, {}", pool_.size(), pool_.size() == 1 ? "" : "s",
                name_of(cpu_level()));
  }
  const DeviceProfile& profile() const override { return profile_; }

  std::int64_t free_bytes() const override {
    const std::optional<std::int64_t> kibibytes = read_counter("/proc/meminfo", "MemAvailable:");
    const std::int64_t free =
        kibibytes ? *kibibytes * 1024 : std::numeric_limits<std::int64_t>::max();
    return std::min(free, control_group_free_bytes().value_or(free));
  }
  std::int64_t total_bytes() const override {
    return std::int64_t{sysconf(_SC_PHYS_PAGES)} * sysconf(_SC_PAGESIZE);
  }

  Buffer allocate(std::int64_t bytes, const char* purpose) override {
    return map_host_memory(bytes, purpose);
  }
  Buffer allocate_host(std::int64_t bytes, const char* purpose) override {
    return map_host_memory(bytes, purpose);
  }
  bool pins_host_memory() const override { return false; }
  Buffer allocate_releasable(std::int64_t bytes, const char* purpose) override {
    return map_host_memory(bytes, purpose);
  }
  void release(std::span<std::byte> buffer) override {
    madvise(buffer.data(), buffer.size(), MADV_DONTNEED);
  }
  void restore(std::span<std::byte> /*buffer*/) override {}  // pages come back when touched
  std::unique_ptr<Stream> make_stream() override { return std::make_unique<CpuStream>(pool_); }
  std::unique_ptr<Event> make_event(bool /*timed*/) override {
    return std::make_unique<CpuEvent>();
  }
  void bind_thread() override {}

 private:
  DeviceProfile profile_;
  ThreadPool pool_;
};

}  // namespace

void CpuStream::copy(void* destination, const void* source, std::int64_t bytes) {
  if (bytes > 0) enqueue([=] { std::memcpy(destination, source, bytes); });
}

void CpuStream::fill(void* destination, std::uint8_t value, std::int64_t bytes) {
  if (bytes > 0) enqueue([=] { std::memset(destination, value, bytes); });
}

void CpuStream::record(Event& event) {
  static_cast<CpuEvent&>(event).time = std::chrono::steady_clock::now();
}

std::unique_ptr<Graph> CpuStream::capture(const std::function<void()>& body) {
  auto graph = std::make_unique<CpuGraph>();
  recording_ = &graph->work;
  try {
    body();
  } catch (...) {
    recording_ = nullptr;
    throw;
  }
  recording_ = nullptr;
  return graph;
}

void CpuStream::replay(const Graph& graph) {
  for (const auto& work : static_cast<const CpuGraph&>(graph).work) work();
}

Buffer map_host_memory(std::int64_t bytes, const char* purpose) {
  if (bytes == 0) return {};
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  require<OutOfMemory>(data != MAP_FAILED, "cannot allocate {} of host memory for {}",
                       byte_size(bytes), purpose);
  return {data, bytes, [bytes](void* memory) { munmap(memory, bytes); }};
}

std::unique_ptr<Device> open_cpu_device(int threads, const DeviceProfile& profile) {
  return std::make_unique<CpuDevice>(threads, profile);
}

#ifndef TOKENMILL_CUDA
std::unique_ptr<Device> open_cuda_device(bool /*deterministic*/, bool /*sleeps*/) {
  fail<DeviceError>("this build has no CUDA support; install the CUDA toolkit and build again");
}
std::vector<std::string> visible_gpus() { return {}; }
void select_gpu(int /*index*/) {}
void synchronize_gpu(int /*index*/) { open_cuda_device(); }
void copy_from_gpu(int /*index*/, void* /*destination*/, const void* /*source*/,
                   std::int64_t /*bytes*/) {
  open_cuda_device();
}
#endif

}  // namespace tokenmill
