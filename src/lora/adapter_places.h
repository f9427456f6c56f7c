#pragma once

#include <cstdint>
#include <vector>

#include "tokenmill/lora.h"

namespace tokenmill {

// What decides the size of the device's cache of adapters.
struct AdapterRoom {
  std::int64_t page_bytes = 0;
  std::int64_t most_pages = 0;  // see `AdapterLayout`
  std::int64_t free_bytes = 0;  // of the device
};

struct AdapterCapacity {
  std::int64_t slots = 0;
  std::int64_t pages = 0;
};

AdapterCapacity adapter_capacity(const LoraConfig& config, const AdapterRoom& room);

// Its numbers are the same on every rank.
struct AdapterPlace {
  int slot = -1;
  std::vector<std::int64_t> pages{};
};

// Which of that cache's slots and pages are free. For one thread at a time.
class AdapterPlaces {
 public:
  explicit AdapterPlaces(const AdapterCapacity& capacity)
      : capacity_(capacity), slots_{capacity.slots}, pages_{capacity.pages} {}

  const AdapterCapacity& capacity() const { return capacity_; }  // for any thread
  std::int64_t free_slots() const { return slots_.free(); }
  std::int64_t free_pages() const { return pages_.free(); }
  AdapterPlace take(std::int64_t pages);
  void give_back(const AdapterPlace& place);

 private:
  // The numbers below `count`. Those given back are taken again first, so little memory is touched.
  struct Numbers {
    std::int64_t count = 0;
    std::int64_t next = 0;
    std::vector<std::int64_t> returned{};

    std::int64_t free() const { return count - next + std::ssize(returned); }
    std::int64_t take();
  };

  AdapterCapacity capacity_;
  Numbers slots_;
  Numbers pages_;
};

}  // namespace tokenmill
