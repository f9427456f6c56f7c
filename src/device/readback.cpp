#include "device/readback.h"

#include "base/error.h"
#include "base/log.h"

namespace tokenmill {

Readback::Readback(Device& device, Stream& compute, int depth, bool use_worker)
    : device_(device), compute_(compute), transfers_(depth), copies_(device.make_stream()) {
  for (Transfer& transfer : transfers_) {
    transfer.computed = device.make_event();
    if (!use_worker) transfer.copied = device.make_event();
  }
  if (use_worker) worker_.emplace(1);
}

Readback::~Readback() {
  for (int ticket = 0; ticket < std::ssize(transfers_); ++ticket) {
    try {
      wait(ticket);
    } catch (const std::exception& error) {
      log_line(Severity::kDebug, "a read-back that nobody awaited failed: {}", error.what());
    }
  }
}

Readback::Transfer& Readback::transfer_of(int ticket) {
  require(ticket >= 0 && ticket < std::ssize(transfers_), "read-back ticket {} is not in [0, {})",
          ticket, transfers_.size());
  return transfers_[ticket];
}

void Readback::start(int ticket, void* host, const void* device_memory, std::int64_t bytes) {
  Transfer& transfer = transfer_of(ticket);
  require(!transfer.outcome.valid(), "read-back ticket {} is still in use: wait for it first",
          ticket);
  compute_.record(*transfer.computed);
  if (!worker_) {
    copies_->wait(*transfer.computed);
    copies_->copy(host, device_memory, bytes);
    copies_->record(*transfer.copied);
    transfer.outcome = std::async(std::launch::deferred, [&transfer] {
      transfer.copied->synchronize();
      return std::exception_ptr();
    });
    return;
  }
  // An error travels as a value, so that the thread which reads it is the one that frees it.
  const auto outcome = std::make_shared<std::promise<std::exception_ptr>>();
  transfer.outcome = outcome->get_future();
  worker_->post([=, this, &transfer] {
    std::exception_ptr error;
    try {
      if (!bound_) device_.bind_thread();
      bound_ = true;
      // On the host: a blocking copy that waited on the device would stall other threads' launches.
      transfer.computed->synchronize();
      copies_->copy(host, device_memory, bytes);
      copies_->synchronize();
    } catch (...) {
      error = std::current_exception();
    }
    outcome->set_value(std::move(error));
  });
}

void Readback::wait(int ticket) {
  std::future<std::exception_ptr>& outcome = transfer_of(ticket).outcome;
  if (!outcome.valid()) return;
  if (const std::exception_ptr error = outcome.get()) std::rethrow_exception(error);
}

}  // namespace tokenmill
