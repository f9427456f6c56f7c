#include "lora/adapter_pool.h"

#include <cstring>
#include <utility>

namespace tokenmill {
namespace {

constexpr double kDefaultAdapterFraction = 0.02;
constexpr std::int64_t kDefaultAdapterSlots = 1024;
constexpr std::int64_t kAddressableAdapterBytes =
    std::int64_t{AdapterEntry::kNoGains} * kAdapterUnit;

std::int64_t adapter_pool_pages(const LoraConfig& config, const AdapterLayout& layout,
                                const Device& device) {
  std::int64_t pages = kAddressableAdapterBytes / layout.page_bytes();
  if (config.max_device_adapters) {
    pages = std::min(pages, *config.max_device_adapters * layout.most_pages());
    if (!config.device_memory_fraction) return pages;
  }
  const double bytes = static_cast<double>(device.free_bytes()) *
                       config.device_memory_fraction.value_or(kDefaultAdapterFraction);
  return std::clamp<std::int64_t>(bytes / static_cast<double>(layout.page_bytes()), 0, pages);
}

}  // namespace

std::int64_t AdapterPool::Numbers::take() {
  if (returned.empty()) return next++;
  const std::int64_t number = returned.back();
  returned.pop_back();
  return number;
}

AdapterPool::AdapterPool(const LoraConfig& config, const AdapterLayout& layout, Device& device)
    : device_(device),
      page_bytes_(layout.page_bytes()),
      capacity_(adapter_pool_pages(config, layout, device)),
      slots_{config.max_device_adapters.value_or(std::min(capacity_, kDefaultAdapterSlots))},
      pages_{capacity_},
      tables_{.targets = static_cast<int>(layout.targets().size()),
              .max_groups = layout.max_groups()} {
  if (config.reserve) allocate();
}

void AdapterPool::allocate() {
  const std::int64_t pool_bytes = capacity_ * page_bytes_;
  memory_ = device_.allocate(pool_bytes + slots_.count * slot_bytes(),
                             "adapters (set enable_lora, so that the KV cache leaves room for "
                             "them, or lower max_loras or max_lora_rank)");
  tables_.pool = memory_.data();
  tables_.directory = memory_.data() + pool_bytes;
}

AdapterPool::Place AdapterPool::take(std::int64_t pages) {
  Place place{static_cast<int>(slots_.take()), std::vector<std::int64_t>(pages)};
  for (std::int64_t& page : place.pages) page = pages_.take();
  return place;
}

void AdapterPool::give_back(const Place& place) {
  slots_.returned.push_back(place.slot);
  pages_.returned.insert(pages_.returned.end(), place.pages.begin(), place.pages.end());
}

void AdapterPool::upload(const AdapterImage& image, const Place& place) {
  if (tables_.pool == nullptr) allocate();
  if (stream_ == nullptr) stream_ = device_.make_stream();
  const std::int64_t page_units = page_bytes_ / kAdapterUnit;
  const auto moved = [&](std::uint32_t offset) {
    return static_cast<std::uint32_t>(place.pages[offset / page_units] * page_units +
                                      offset % page_units);
  };
  std::vector<std::byte> directory(slot_bytes());  // zeros say that a target is unchanged
  std::vector<std::pair<std::uint32_t, std::vector<std::byte>>> expert_tables;  // and their places
  int table_groups = 0;  // of the last of those
  for (AdapterImage::Entry one : image.entries) {
    if (one.entry.gains != AdapterEntry::kNoGains) one.entry.gains = moved(one.entry.gains);
    for (AdapterEntry::RankGroup& group : one.groups) group = {moved(group.down), moved(group.up)};
    if (one.table_bytes > 0) {
      expert_tables.emplace_back(one.groups.front().down, one.table_bytes);
      table_groups = one.entry.groups;
    }
    std::byte* out = &directory[std::int64_t{one.target} * AdapterEntry::bytes(tables_.max_groups)];
    if (one.expert >= 0) {
      out = &expert_tables.back()
                 .second[std::int64_t{one.expert} * AdapterEntry::bytes(table_groups)];
    }
    std::memcpy(out, &one.entry, sizeof(one.entry));
    std::memcpy(out + sizeof(one.entry), one.groups.data(),
                one.groups.size() * sizeof(AdapterEntry::RankGroup));
  }
  stream_->copy(tables_.directory + place.slot * slot_bytes(), directory.data(), slot_bytes());
  for (std::int64_t i = 0; i < std::ssize(place.pages); ++i) {
    stream_->copy(tables_.pool + place.pages[i] * page_bytes_, image.pages.data() + i * page_bytes_,
                  page_bytes_);
    // Copies share one engine, so a step's own upload must never find many queued ahead of it.
    stream_->synchronize();
  }
  for (const auto& [offset, table] : expert_tables) {
    stream_->copy(tables_.at(offset), table.data(), std::ssize(table));
    stream_->synchronize();
  }
}

}  // namespace tokenmill
