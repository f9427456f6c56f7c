#pragma once

#include <cuda_runtime_api.h>

#include <map>
#include <memory>
#include <typeindex>

#include "device/device.h"

namespace tokenmill {

// Throws `DeviceError`, naming `what`, unless the status is success.
void check_cuda(cudaError_t status, const char* what);

// A function of the driver as CUDA 12.0 has it. It is found through the runtime, so that nothing
// links the driver.
void* find_driver_function(const char* name);

// The shared memory that a block can have on sm_86, sm_89 and sm_120. Portable kernels fit in it.
constexpr int kLeastSharedBytes = 99 * 1024;

class CudaStream final : public Stream {
 public:
  CudaStream(Device& device, bool deterministic);
  ~CudaStream() override;

  cudaStream_t handle() const { return handle_; }
  Device& device() const { return device_; }
  const DeviceProfile& gpu() const { return device_.profile(); }
  bool deterministic() const override { return deterministic_; }

  // An op family's state for this stream, such as a library handle or a fixed workspace: built as
  // `T(stream)` on first use, and destroyed with the stream. First use may come during a capture.
  template <class T>
  T& attachment() {
    std::shared_ptr<void>& state = attachments_[typeid(T)];
    if (!state) state = std::make_shared<T>(*this);
    return *static_cast<T*>(state.get());
  }

  void copy(void* destination, const void* source, std::int64_t bytes) override;
  void fill(void* destination, std::uint8_t value, std::int64_t bytes) override;
  void record(Event& event) override;
  void wait(Event& event) override;
  void synchronize() override;
  std::unique_ptr<Graph> capture(const std::function<void()>& body) override;
  void replay(const Graph& graph) override;

 private:
  Device& device_;
  bool deterministic_;
  cudaStream_t handle_ = nullptr;
  std::map<std::type_index, std::shared_ptr<void>> attachments_;
};

std::unique_ptr<Event> make_cuda_event(bool timed);

}  // namespace tokenmill
