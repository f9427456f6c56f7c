#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "device/profile.h"
#include "device/stream.h"

namespace tokenmill {

// Owns uninitialised memory, aligned to at least 256 bytes. It must not outlive its device.
class Buffer {
 public:
  Buffer() = default;
  Buffer(void* data, std::int64_t bytes, std::function<void(void*)> release)
      : data_(data, std::move(release)), bytes_(bytes) {}

  template <class T = std::byte>
  T* data() const {
    return static_cast<T*>(data_.get());
  }
  std::int64_t bytes() const { return bytes_; }
  std::span<std::byte> span() const { return {data(), static_cast<std::size_t>(bytes_)}; }

 private:
  std::unique_ptr<void, std::function<void(void*)>> data_;
  std::int64_t bytes_ = 0;
};

// The CPU or one GPU. Failures throw `OutOfMemory` or `DeviceError`.
class Device {
 public:
  virtual ~Device() = default;

  virtual DeviceKind kind() const = 0;
  virtual std::string name() const = 0;
  virtual std::int64_t free_bytes() const = 0;
  virtual std::int64_t total_bytes() const = 0;
  virtual const DeviceProfile& profile() const = 0;

  // `purpose` names the memory in an error. On the CPU, pages cost nothing until they are touched.
  virtual Buffer allocate(std::int64_t bytes, const char* purpose) = 0;
  // Host memory for copies to and from this device; pinned if `pins_host_memory()`.
  virtual Buffer allocate_host(std::int64_t bytes, const char* purpose) = 0;
  // If false on a GPU, copies to the host block, and so may large ones from it.
  virtual bool pins_host_memory() const = 0;

  // Like `allocate`. `release` gives back the memory of such a buffer, which no work may be using,
  // and keeps its addresses. `restore` puts uninitialised memory there again. Either may be
  // repeated. A GPU must have been opened to sleep for those two.
  virtual Buffer allocate_releasable(std::int64_t bytes, const char* purpose) = 0;
  virtual void release(std::span<std::byte> buffer) = 0;
  virtual void restore(std::span<std::byte> buffer) = 0;

  virtual std::unique_ptr<Stream> make_stream() = 0;
  virtual std::unique_ptr<Event> make_event(bool timed = false) = 0;
  // Call once on every other thread that will use this device.
  virtual void bind_thread() = 0;
};

// `threads` of 0 takes the cores that this process may use.
// Its ops take FP8 too, so under a GPU's profile it runs that GPU's paths.
std::unique_ptr<Device> open_cpu_device(int threads = 0, const DeviceProfile& profile = {});
// Throws `DeviceError` with the reason if no GPU can be used.
std::unique_ptr<Device> open_cuda_device(bool deterministic = false, bool sleeps = false);
// The UUIDs, as nvidia-smi spells them, of the GPUs that CUDA_VISIBLE_DEVICES leaves. Empty without
// a driver.
std::vector<std::string> visible_gpus();
// Makes one of those the GPU that `open_cuda_device` opens on this thread.
void select_gpu(int index);
// Waits for all work on that GPU, whichever library of this process queued it.
void synchronize_gpu(int index);
// From that GPU's memory to the host's. It returns when the bytes are there.
void copy_from_gpu(int index, void* destination, const void* source, std::int64_t bytes);

// Pageable host memory, for either kind of device.
Buffer map_host_memory(std::int64_t bytes, const char* purpose);

}  // namespace tokenmill
