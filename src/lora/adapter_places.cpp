#include "lora/adapter_places.h"

#include "kernels/lora/lora.h"

namespace tokenmill {
namespace {

constexpr double kDefaultAdapterFraction = 0.02;
constexpr std::int64_t kDefaultAdapterSlots = 1024;
constexpr std::int64_t kAddressableAdapterBytes =
    std::int64_t{AdapterEntry::kNoGains} * kAdapterUnit;

std::int64_t adapter_pool_pages(const LoraConfig& config, const AdapterRoom& room) {
  std::int64_t pages = kAddressableAdapterBytes / room.page_bytes;
  if (config.max_device_adapters) {
    pages = std::min(pages, *config.max_device_adapters * room.most_pages);
    if (!config.device_memory_fraction) return pages;
  }
  const double bytes = static_cast<double>(room.free_bytes) *
                       config.device_memory_fraction.value_or(kDefaultAdapterFraction);
  return std::clamp<std::int64_t>(bytes / static_cast<double>(room.page_bytes), 0, pages);
}

}  // namespace

AdapterCapacity adapter_capacity(const LoraConfig& config, const AdapterRoom& room) {
  const std::int64_t pages = adapter_pool_pages(config, room);
  return {config.max_device_adapters.value_or(std::min(pages, kDefaultAdapterSlots)), pages};
}

std::int64_t AdapterPlaces::Numbers::take() {
  if (returned.empty()) return next++;
  const std::int64_t number = returned.back();
  returned.pop_back();
  return number;
}

AdapterPlace AdapterPlaces::take(std::int64_t pages) {
  AdapterPlace place{static_cast<int>(slots_.take()), std::vector<std::int64_t>(pages)};
  for (std::int64_t& page : place.pages) page = pages_.take();
  return place;
}

void AdapterPlaces::give_back(const AdapterPlace& place) {
  slots_.returned.push_back(place.slot);
  pages_.returned.insert(pages_.returned.end(), place.pages.begin(), place.pages.end());
}

}  // namespace tokenmill
