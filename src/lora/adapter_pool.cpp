#include "lora/adapter_pool.h"

#include <cstring>
#include <utility>

namespace tokenmill {

AdapterPool::AdapterPool(const AdapterLayout& layout, Device& device,
                         const AdapterCapacity& capacity, bool reserve)
    : device_(device),
      page_bytes_(layout.page_bytes()),
      capacity_(capacity),
      tables_{.targets = static_cast<int>(layout.targets().size()),
              .max_groups = layout.max_groups()} {
  if (reserve) allocate();
}

void AdapterPool::allocate() {
  const std::int64_t pool_bytes = capacity_.pages * page_bytes_;
  memory_ = device_.allocate(pool_bytes + capacity_.slots * slot_bytes(),
                             "adapters (set enable_lora, so that the KV cache leaves room for "
                             "them, or lower max_loras or max_lora_rank)");
  tables_.pool = memory_.data();
  tables_.directory = memory_.data() + pool_bytes;
}

void AdapterPool::upload(const AdapterImage& image, const AdapterPlace& place) {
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
  stream_->synchronize();  // A stage of a pipeline may have no pages of this adapter.
  for (std::int64_t i = 0; i < image.pages.bytes() / page_bytes_; ++i) {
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
