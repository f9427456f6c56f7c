#pragma once

#include "lora/adapter_image.h"
#include "lora/adapter_places.h"

namespace tokenmill {

// The device's memory for adapters: pages, and a directory with a slot for each adapter.
class AdapterPool {
 public:
  // Without `reserve`, the first upload takes the memory.
  AdapterPool(const AdapterLayout& layout, Device& device, const AdapterCapacity& capacity,
              bool reserve);

  // Its addresses are set once, by the constructor or before the first `upload` returns.
  const AdapterTables& tables() const { return tables_; }

  // For one thread at a time. Returns once it has arrived. The place may have pages to spare.
  void upload(const AdapterImage& image, const AdapterPlace& place);

 private:
  std::int64_t slot_bytes() const {
    return std::int64_t{tables_.targets} * AdapterEntry::bytes(tables_.max_groups);
  }
  void allocate();

  Device& device_;
  std::int64_t page_bytes_;
  AdapterCapacity capacity_;
  AdapterTables tables_;
  Buffer memory_;
  std::unique_ptr<Stream> stream_;
};

}  // namespace tokenmill
