#include "checkpoint/upload.h"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <thread>

#include "base/portable.h"
#include "device/thread_pool.h"

namespace tokenmill {
namespace {

void copy_resident(const std::vector<Upload>& uploads, Device& device, Stream& stream) {
  std::int64_t scratch_bytes = 0;
  for (const Upload& upload : uploads) {
    if (!upload.fetch || upload.target != nullptr) continue;
    scratch_bytes = std::max(scratch_bytes, upload.bytes + upload.spare_bytes);
  }
  // Kernels read a copy, because the source may be unaligned or another GPU's.
  const Buffer scratch =
      scratch_bytes > 0 ? device.allocate(scratch_bytes, "converting weights") : Buffer();
  for (const Upload& upload : uploads) {
    if (!upload.fetch) continue;
    upload.fetch(upload.target != nullptr ? static_cast<std::byte*>(upload.target) : scratch.data(),
                 stream);
    if (upload.target == nullptr) upload.convert(scratch.data(), stream);
  }
  stream.synchronize();
}

void read_and_copy(const std::vector<Upload>& uploads, Device& device, Stream& stream) {
  constexpr std::size_t kReaderThreads = 8;
  std::int64_t slot_bytes = 0;
  std::int64_t scratch_bytes = 0;
  for (const Upload& upload : uploads) {
    slot_bytes = std::max(slot_bytes, round_up(upload.bytes, 256));
    scratch_bytes = std::max(scratch_bytes, upload.bytes + upload.spare_bytes);
  }
  // On the CPU the buffers compete with the model for memory.
  const bool on_cpu = device.kind() == DeviceKind::kCpu;
  const std::size_t readers_wanted =
      on_cpu ? std::clamp<std::size_t>(ThreadPool::available_cores(), 2, kReaderThreads)
             : kReaderThreads;
  const auto threads = static_cast<int>(std::min(readers_wanted, uploads.size()));
  const Buffer slots = device.allocate_host(slot_bytes * threads, "reading weights");
  // The stream's order lets all readers share it.
  const Buffer scratch = device.allocate(scratch_bytes, "converting weights");
  std::atomic<std::size_t> next = 0;
  std::mutex mutex;  // for the stream and the error
  std::exception_ptr error;

  const auto read = [&](std::byte* slot) {
    try {
      device.bind_thread();
      const std::unique_ptr<Event> copied = device.make_event();
      for (std::size_t index = next++; index < uploads.size(); index = next++) {
        const Upload& upload = uploads[index];
        if (upload.fetch) continue;
        upload.read(slot);
        std::unique_lock lock(mutex);
        if (on_cpu && upload.target == nullptr && upload.spare_bytes == 0) {
          upload.convert(slot, stream);
          continue;
        }
        stream.copy(upload.target != nullptr ? upload.target : scratch.data(), slot, upload.bytes);
        stream.record(*copied);
        if (upload.target == nullptr) upload.convert(scratch.data(), stream);
        lock.unlock();
        copied->synchronize();
      }
    } catch (...) {
      next = uploads.size();
      const std::scoped_lock lock(mutex);
      if (!error) error = std::current_exception();
    }
  };
  std::vector<std::jthread> readers(threads);
  for (int i = 0; i < threads; ++i) readers[i] = std::jthread(read, slots.data() + i * slot_bytes);
  readers.clear();
  stream.synchronize();
  if (error) std::rethrow_exception(error);
}

}  // namespace

void run_uploads(const std::vector<Upload>& uploads, Device& device, Stream& stream) {
  const auto resident =
      std::ranges::count_if(uploads, [](const Upload& one) { return one.fetch != nullptr; });
  if (resident < std::ssize(uploads)) read_and_copy(uploads, device, stream);
  if (resident > 0 || uploads.empty()) copy_resident(uploads, device, stream);
}

}  // namespace tokenmill
