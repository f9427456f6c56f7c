#include "base/error.h"
#include "base/log.h"
#include "device/cuda/cuda_stream.h"
#include "device/pinning.h"

namespace tokenmill {
namespace {

// What this build's kernels were compiled for.
constexpr int kLeastCapability = TOKENMILL_LEAST_CAPABILITY;
constexpr bool kBuiltForHopper = TOKENMILL_HOPPER_KERNELS;

class CudaDevice final : public Device {
 public:
  explicit CudaDevice(bool deterministic) {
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
    gpu_.sm_count = properties.multiProcessorCount;
    gpu_.capability = properties.major * 10 + properties.minor;
    const bool portable = environment_flag("TOKENMILL_PORTABLE_KERNELS");
    gpu_.max_shared_bytes =
        portable ? kLeastSharedBytes : static_cast<int>(properties.sharedMemPerBlockOptin);
    gpu_.hopper = kBuiltForHopper && gpu_.capability == 90 && !portable;
    require<DeviceError>(gpu_.capability >= kLeastCapability,
                         "{} is sm_{}, and this build needs sm_{} or later", name_, gpu_.capability,
                         kLeastCapability);
    check_cuda(cudaSetDevice(index_), "opening the GPU");
    require(gpu_.hopper || !deterministic,
            "deterministic needs the kernels for Hopper GPUs, which cannot run on this {}", name_);
    gpu_.deterministic = deterministic;
    pins_ = should_pin_host_memory();
  }

  DeviceKind kind() const override { return DeviceKind::kCuda; }
  std::string name() const override { return name_; }
  bool has_fp8() const override { return gpu_.capability >= 89; }
  bool has_block_fp8() const override { return gpu_.hopper; }
  bool pins_host_memory() const override { return pins_; }

  std::int64_t free_bytes() const override {
    std::size_t free = 0;
    std::size_t total = 0;
    check_cuda(cudaMemGetInfo(&free, &total), "reading free memory");
    return static_cast<std::int64_t>(free);
  }

  Buffer allocate(std::int64_t bytes, const char* purpose) override {
    if (bytes == 0) return {};
    void* data = nullptr;
    if (ran_out(cudaMalloc(&data, bytes))) {
      fail<OutOfMemory>("cannot allocate {} on {} for {}: {} is free", byte_size(bytes), name_,
                        purpose, byte_size(free_bytes()));
    }
    return {data, bytes, [](void* memory) { cudaFree(memory); }};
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
    return std::make_unique<CudaStream>(*this, gpu_);
  }
  std::unique_ptr<Event> make_event(bool timed) override { return make_cuda_event(timed); }
  void bind_thread() override { check_cuda(cudaSetDevice(index_), "binding a thread to the GPU"); }

 private:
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
  GpuTraits gpu_;
  bool pins_ = false;
};

}  // namespace

std::unique_ptr<Device> open_cuda_device(bool deterministic) {
  return std::make_unique<CudaDevice>(deterministic);
}

}  // namespace tokenmill
