#include "device/readback.h"

#include <utility>

#include "base/error.h"
#include "base/log.h"

namespace tokenmill {

Readback::Readback(Device& device, Stream& compute, int depth, bool use_worker)
    : device_(device), compute_(compute), transfers_(depth), copies_(device.make_stream()) {
  for (Transfer& transfer : transfers_) {
    transfer.computed = device.make_event();
    if (!use_worker) transfer.copied = device.make_event();
  }
  if (use_worker) worker_ = std::thread([this] { work(); });
}

Readback::~Readback() {
  if (worker_.joinable()) {
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
    }
    queued_.notify_one();
    worker_.join();
    return;
  }
  try {
    copies_->synchronize();
  } catch (const std::exception& error) {
    log_line(Severity::kDebug, "a read-back that nobody awaited failed: {}", error.what());
  }
}

Readback::Transfer& Readback::transfer_of(int ticket) {
  require(ticket >= 0 && ticket < std::ssize(transfers_), "read-back ticket {} is not in [0, {})",
          ticket, transfers_.size());
  return transfers_[ticket];
}

void Readback::start(int ticket, void* host, const void* device_memory, std::int64_t bytes) {
  Transfer& transfer = transfer_of(ticket);
  require(!transfer.started, "read-back ticket {} is still in use: wait for it first", ticket);
  compute_.record(*transfer.computed);
  if (worker_.joinable()) {
    {
      const std::lock_guard lock(mutex_);
      transfer.host = host;
      transfer.device_memory = device_memory;
      transfer.bytes = bytes;
      transfer.finished = false;
      queue_.push_back(&transfer);
    }
    queued_.notify_one();
  } else {
    copies_->wait(*transfer.computed);
    copies_->copy(host, device_memory, bytes);
    copies_->record(*transfer.copied);
  }
  transfer.started = true;
}

void Readback::wait(int ticket) {
  Transfer& transfer = transfer_of(ticket);
  if (!std::exchange(transfer.started, false)) return;
  if (!worker_.joinable()) {
    transfer.copied->synchronize();
    return;
  }
  std::unique_lock lock(mutex_);
  finished_.wait(lock, [&] { return transfer.finished; });
  if (transfer.error) std::rethrow_exception(std::exchange(transfer.error, nullptr));
}

void Readback::work() {
  bool bound = false;
  std::unique_lock lock(mutex_);
  while (true) {
    queued_.wait(lock, [&] { return stopping_ || !queue_.empty(); });
    if (queue_.empty()) return;
    Transfer& transfer = *queue_.front();
    queue_.pop_front();
    lock.unlock();
    std::exception_ptr error;
    try {
      if (!bound) device_.bind_thread();
      bound = true;
      // On the host: a blocking copy that waited on the device would stall other threads' launches.
      transfer.computed->synchronize();
      copies_->copy(transfer.host, transfer.device_memory, transfer.bytes);
      copies_->synchronize();
    } catch (...) {
      error = std::current_exception();
    }
    lock.lock();
    transfer.error = std::move(error);
    transfer.finished = true;
    finished_.notify_one();
  }
}

}  // namespace tokenmill
