#include "lora/local_adapters.h"

#include <cstring>

namespace tokenmill {
namespace {

PeftFiles open_adapter(const AdapterRef& ref) {
  return ref.weights ? PeftFiles::open(*ref.weights, ref.id) : PeftFiles::open(ref.path);
}

}  // namespace

LocalAdapters::LocalAdapters(const LoraConfig& config, std::vector<AdapterTarget> targets,
                             DType dtype, Device& device)
    : layout_(config, std::move(targets), dtype),
      device_(device),
      reserve_(config.reserve),
      room_{layout_.page_bytes(), config.max_device_adapters ? layout_.most_pages() : 0,
            device.free_bytes()},
      tables_{.targets = static_cast<int>(layout_.targets().size()),
              .max_groups = layout_.max_groups()} {}

void LocalAdapters::open(const AdapterCapacity& capacity) {
  capacity_ = capacity;
  if (reserve_) allocate();
}

void LocalAdapters::allocate() {
  const std::int64_t pool_bytes = capacity_.pages * layout_.page_bytes();
  memory_ = device_.allocate(pool_bytes + capacity_.slots * slot_bytes(),
                             "adapters (set enable_lora, so that the KV cache leaves room for "
                             "them, or lower max_loras or max_lora_rank)");
  tables_.pool = memory_.data();
  tables_.directory = memory_.data() + pool_bytes;
}

AdapterSize LocalAdapters::describe(const AdapterRef& ref) {
  return layout_.plan(open_adapter(ref)).size;
}

std::shared_ptr<const StoredAdapter> LocalAdapters::read_part(const AdapterRef& ref,
                                                              const std::atomic<bool>& stop,
                                                              const SumRowSquares& sum) {
  device_.bind_thread();
  return std::make_shared<AdapterImage>(
      make_adapter_image(layout_, open_adapter(ref), *device_.make_stream(), stop, sum));
}

// The place may have pages to spare.
void LocalAdapters::upload(const StoredAdapter& adapter, const AdapterPlace& place) {
  device_.bind_thread();
  const auto& image = static_cast<const AdapterImage&>(adapter);
  const std::int64_t page_bytes = layout_.page_bytes();
  if (tables_.pool == nullptr) allocate();
  if (stream_ == nullptr) stream_ = device_.make_stream();
  const std::int64_t page_units = page_bytes / kAdapterUnit;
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
  for (std::int64_t i = 0; i < image.pages.bytes() / page_bytes; ++i) {
    stream_->copy(tables_.pool + place.pages[i] * page_bytes, image.pages.data() + i * page_bytes,
                  page_bytes);
    // Copies share one engine, so a step's own upload must never find many queued ahead of it.
    stream_->synchronize();
  }
  for (const auto& [offset, table] : expert_tables) {
    stream_->copy(tables_.at(offset), table.data(), std::ssize(table));
    stream_->synchronize();
  }
}

}  // namespace tokenmill
