#pragma once

#include "lora/adapter_image.h"

namespace tokenmill {

// The device's memory for adapters: pages, and a directory with a slot for each adapter.
class AdapterPool {
 public:
  struct Place {
    int slot = -1;
    std::vector<std::int64_t> pages{};
  };

  AdapterPool(const LoraConfig& config, const AdapterLayout& layout, Device& device);

  std::int64_t capacity() const { return capacity_; }  // in pages
  // Its addresses are set once, by the constructor or before the first `upload` returns.
  const AdapterTables& tables() const { return tables_; }

  // Bookkeeping, for one thread at a time.
  std::int64_t free_slots() const { return slots_.free(); }
  std::int64_t free_pages() const { return pages_.free(); }
  Place take(std::int64_t pages);
  void give_back(const Place& place);

  // For one thread at a time, which may run beside the bookkeeping. Returns once it has arrived.
  void upload(const AdapterImage& image, const Place& place);

 private:
  // The numbers below `count`. Those given back are taken again first, so little memory is touched.
  struct Numbers {
    std::int64_t count = 0;
    std::int64_t next = 0;
    std::vector<std::int64_t> returned{};

    std::int64_t free() const { return count - next + std::ssize(returned); }
    std::int64_t take();
  };

  std::int64_t slot_bytes() const {
    return std::int64_t{tables_.targets} * AdapterEntry::bytes(tables_.max_groups);
  }
  void allocate();

  Device& device_;
  std::int64_t page_bytes_;
  std::int64_t capacity_;
  Numbers slots_;
  Numbers pages_;
  AdapterTables tables_;
  Buffer memory_;
  std::unique_ptr<Stream> stream_;
};

}  // namespace tokenmill
