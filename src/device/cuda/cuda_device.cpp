#include <algorithm>
#include <array>
#include <future>
#include <optional>

#include "base/error.h"
#include "base/log.h"
#include "device/cuda/cuda_stream.h"
#include "device/cuda/virtual_memory.h"
#include "device/pinning.h"

namespace tokenmill {
namespace {

// The compute capabilities that this build's kernels were compiled for, oldest first. Code such as
// sm_90a, which runs on no other, is negative.
constexpr std::array kBuiltFor{TOKENMILL_CAPABILITIES};

// An H100 is bound by arithmetic from about 200 rows on. Others scale from there.
double balance_rows(int index, int capability, int sms) {
  const auto attribute = [&](cudaDeviceAttr name) {
    int value = 0;
    check_cuda(cudaDeviceGetAttribute(&value, name, index), "reading the GPU's properties");
    return std::max(static_cast<double>(value), 1.0);
  };
  // Products per cycle of an SM's 16-bit tensor cores.
  const int rate = capability / 10 == 10 ? 4096
                   : capability == 90    ? 2048
                   : capability == 80    ? 1024
                                         : 512;
  const double products = attribute(cudaDevAttrClockRate) * sms * rate;
  const double bytes =
      attribute(cudaDevAttrMemoryClockRate) * attribute(cudaDevAttrGlobalMemoryBusWidth) / 4;
  constexpr double kH100ProductsPerByte = 160;
  return std::clamp(200 * products / bytes / kH100ProductsPerByte, 50.0, 800.0);
}

DeviceProfile profile_of(int index, const cudaDeviceProp& gpu) {
  const int capability = gpu.major * 10 + gpu.minor;
  const bool portable = environment_flag("TOKENMILL_PORTABLE_KERNELS");
  // What the driver compiles from older PTX has only that PTX's features.
  const auto runs = [&](int built) {
    return !portable && (built == -capability || (built / 10 == gpu.major && built <= capability));
  };
  const bool from_sm90 = capability >= 90 && std::ranges::any_of(kBuiltFor, runs);
  constexpr int kTileRows = 128;
  constexpr int kTilesAcross = 4096 / 256;
  const bool wgmma = runs(-90) && std::ranges::count(kBuiltFor, -90) > 0;
  const int sms = gpu.multiProcessorCount;
  return {
      .wgmma = wgmma,
      .tma = from_sm90,
      .pdl = from_sm90,
      .fp8 = capability >= 89,
      .block_fp8 = wgmma,
      .sms = sms,
      .shared_bytes = portable ? kLeastSharedBytes : static_cast<int>(gpu.sharedMemPerBlockOptin),
      .tile_rows = kTileRows,
      .wave_rows = std::max(sms / kTilesAcross, 4) * kTileRows,
      .balance_rows = balance_rows(index, capability, sms)};
}

class CudaDevice final : public Device {
 public:
  CudaDevice(bool deterministic, bool sleeps) : deterministic_(deterministic) {
    int count = 0;
    const cudaError_t status = cudaGetDeviceCount(&count);
    require<DeviceError>(status != cudaErrorInsufficientDriver,
                         "there is no NVIDIA driver, or it is too old for CUDA {}",
                         CUDART_VERSION / 1000);
    require<DeviceError>(status != cudaErrorNoDevice, "no NVIDIA GPU is visible");
    check_cuda(status, "looking for a GPU");
    check_cuda(cudaGetDevice(&index_), "choosing a GPU");
    cudaDeviceProp properties{};
    check_cuda(cudaGetDeviceProperties(&properties, index_), "reading the GPU's properties");
    name_ = properties.name;
    total_bytes_ = static_cast<std::int64_t>(properties.totalGlobalMem);
    const int capability = properties.major * 10 + properties.minor;
    require<DeviceError>(capability >= std::abs(kBuiltFor[0]),
                         "{} is sm_{}, and this build needs sm_{} or later", name_, capability,
                         std::abs(kBuiltFor[0]));
    profile_ = profile_of(index_, properties);
    check_cuda(cudaSetDevice(index_), "opening the GPU");
    require(profile_.wgmma || !deterministic,
            "deterministic needs the kernels for Hopper GPUs, which cannot run on this {}", name_);
    pins_ = should_pin_host_memory();
    if (sleeps) virtual_memory_.emplace(index_);
  }

  DeviceKind kind() const override { return DeviceKind::kCuda; }
  std::string name() const override { return name_; }
  const DeviceProfile& profile() const override { return profile_; }
  bool pins_host_memory() const override { return pins_; }

  std::int64_t free_bytes() const override {
    std::size_t free = 0;
    std::size_t total = 0;
    check_cuda(cudaMemGetInfo(&free, &total), "reading free memory");
    return static_cast<std::int64_t>(free);
  }
  std::int64_t total_bytes() const override { return total_bytes_; }

  Buffer allocate(std::int64_t bytes, const char* purpose) override {
    if (bytes == 0) return {};
    void* data = nullptr;
    require_memory(!ran_out(cudaMalloc(&data, bytes)), bytes, purpose);
    return {data, bytes, [](void* memory) { cudaFree(memory); }};
  }

  Buffer allocate_releasable(std::int64_t bytes, const char* purpose) override {
    if (!virtual_memory_ || bytes == 0) return allocate(bytes, purpose);
    Buffer buffer = virtual_memory_->reserve(bytes);
    require_memory(virtual_memory_->map(buffer.data()), bytes, purpose);
    return buffer;
  }
  void release(std::span<std::byte> buffer) override {
    if (!buffer.empty()) virtual_memory_.value().unmap(buffer.data());
  }
  void restore(std::span<std::byte> buffer) override {
    if (buffer.empty()) return;
    require_memory(virtual_memory_.value().map(buffer.data()), std::ssize(buffer), "waking");
  }

  Buffer allocate_host(std::int64_t bytes, const char* purpose) override {
    if (!pins_ || bytes == 0) return map_host_memory(bytes, purpose);
    void* data = nullptr;
    if (ran_out(cudaMallocHost(&data, bytes))) {
      fail<OutOfMemory>("cannot pin {} of host memory for {}", byte_size(bytes), purpose);
    }
    return {data, bytes, [](void* memory) { cudaFreeHost(memory); }};
  }

  std::unique_ptr<Stream> make_stream() override {
    return std::make_unique<CudaStream>(*this, deterministic_);
  }
  std::unique_ptr<Event> make_event(bool timed) override { return make_cuda_event(timed); }
  void bind_thread() override { check_cuda(cudaSetDevice(index_), "binding a thread to the GPU"); }

 private:
  void require_memory(bool got, std::int64_t bytes, const char* purpose) const {
    if (got) return;
    fail<OutOfMemory>("cannot allocate {} on {} for {}: {} is free", byte_size(bytes), name_,
                      purpose, byte_size(free_bytes()));
  }

  static bool ran_out(cudaError_t status) {
    if (status != cudaErrorMemoryAllocation) {
      check_cuda(status, "allocating memory");
      return false;
    }
    cudaGetLastError();
    return true;
  }

  int index_ = 0;
  std::string name_;
  std::int64_t total_bytes_ = 0;
  DeviceProfile profile_;
  bool deterministic_;
  bool pins_ = false;
  std::optional<VirtualMemory> virtual_memory_;
};

// The caller's thread keeps its current GPU. Switching back would make a context there.
void with_gpu(int index, const std::function<void()>& call) {
  int current = 0;
  check_cuda(cudaGetDevice(&current), "finding the current GPU");
  if (current == index) return call();
  const auto elsewhere = [&] {
    select_gpu(index);
    call();
  };
  std::async(std::launch::async, elsewhere).get();
}

}  // namespace

std::unique_ptr<Device> open_cuda_device(bool deterministic, bool sleeps) {
  return std::make_unique<CudaDevice>(deterministic, sleeps);
}

std::vector<std::string> visible_gpus() {
  int count = 0;
  if (cudaGetDeviceCount(&count) != cudaSuccess) {
    cudaGetLastError();
    return {};
  }
  std::vector<std::string> ids;
  for (int index = 0; index < count; ++index) {
    cudaDeviceProp properties{};
    check_cuda(cudaGetDeviceProperties(&properties, index), "reading a GPU's properties");
    std::string& id = ids.emplace_back("GPU");
    for (int i = 0; i < 16; ++i) {
      if (i == 0 || i == 4 || i == 6 || i == 8 || i == 10) id += '-';
      id += text("{:02x}", static_cast<unsigned char>(properties.uuid.bytes[i]));
    }
  }
  return ids;
}

void select_gpu(int index) { check_cuda(cudaSetDevice(index), "choosing a GPU"); }

void synchronize_gpu(int index) {
  with_gpu(index, [] { check_cuda(cudaDeviceSynchronize(), "running queued work"); });
}

void copy_from_gpu(int index, void* destination, const void* source, std::int64_t bytes) {
  with_gpu(index, [&] {
    check_cuda(cudaMemcpy(destination, source, bytes, cudaMemcpyDeviceToHost), "reading a tensor");
  });
}

}  // namespace tokenmill
