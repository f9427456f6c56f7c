#pragma once

#include <future>
#include <optional>

#include "base/task_threads.h"
#include "device/device.h"

namespace tokenmill {

// The one door through which results leave the device, used by one thread. Copies run on a stream
// of their own, so they hold up no later compute work. Where a copy blocks its caller, as it does
// to memory that is not pinned, `use_worker` moves it to a thread that sleeps between copies.
class Readback {
 public:
  // Tickets are in [0, depth). The device and the stream must outlive this.
  Readback(Device& device, Stream& compute, int depth, bool use_worker);
  // Finishes every copy that was started, so their memory must still exist.
  ~Readback();
  Readback(const Readback&) = delete;

  // Orders a copy after what is on `compute` now, without blocking. The ticket and both sides of
  // the copy are in use until `wait`.
  void start(int ticket, void* host, const void* device_memory, std::int64_t bytes);
  // Returns once the ticket's copy has arrived, or throws what made it fail. Either way the ticket
  // is free again. For a free ticket it returns at once.
  void wait(int ticket);

 private:
  struct Transfer {
    std::unique_ptr<Event> computed;
    std::unique_ptr<Event> copied;            // without the worker
    std::future<std::exception_ptr> outcome;  // valid while the ticket is in use
  };

  Transfer& transfer_of(int ticket);

  Device& device_;
  Stream& compute_;
  std::vector<Transfer> transfers_;
  std::unique_ptr<Stream> copies_;  // the worker's alone, if there is one
  bool bound_ = false;              // the worker has bound its thread
  std::optional<TaskThreads> worker_;
};

}  // namespace tokenmill
