#include "lora/local_adapters.h"

#include <cstring>
#include <future>

#include "kernels/lora/token_rows.h"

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
  memory_ =
      device_.allocate_releasable(pool_bytes + capacity_.slots * slot_bytes(),
                                  "adapters (set enable_lora, so that the KV cache leaves room for "
                                  "them, or lower max_loras or max_lora_rank)");
  tables_.pool = memory_.data();
  tables_.directory = memory_.data() + pool_bytes;
}

int LocalAdapters::vocab_of(const AdapterRef& ref) { return layout_.vocab(open_adapter(ref)); }

// The caller's thread may have another current device, which must stay so.
AdapterSize LocalAdapters::describe(const AdapterRef& ref, const std::atomic<bool>& stop) {
  const auto plan = [&] {
    device_.bind_thread();
    return layout_.plan(open_adapter(ref), *device_.make_stream(), stop).size;
  };
  return std::async(std::launch::async, plan).get();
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
  // Of experts and of own rows, which hold addresses; and their places.
  std::vector<std::pair<std::uint32_t, std::vector<std::byte>>> tables;
  int table_groups = 0;  // of the last table of experts
  for (AdapterImage::Entry one : image.entries) {
    if (one.entry.gains != AdapterEntry::kNoGains) one.entry.gains = moved(one.entry.gains);
    for (AdapterEntry::RankGroup& group : one.groups) group = {moved(group.down), moved(group.up)};
    if (one.table_bytes > 0) {
      tables.emplace_back(one.groups.front().down, one.table_bytes);
      table_groups = one.entry.groups;
    }
    if (one.entry.row_groups > 0) {
      std::vector<RowGroup> groups(one.entry.row_groups);
      const std::span bytes = std::as_writable_bytes(std::span(groups));
      std::copy_n(image.pages.data() + std::int64_t{one.entry.rows} * kAdapterUnit, bytes.size(),
                  bytes.begin());
      for (RowGroup& group : groups) group.values = moved(group.values);
      one.entry.rows = moved(one.entry.rows);
      tables.emplace_back(one.entry.rows, std::vector(bytes.begin(), bytes.end()));
    }
    std::byte* out = &directory[std::int64_t{one.target} * AdapterEntry::bytes(tables_.max_groups)];
    if (one.expert >= 0) {
      out = &tables.back().second[std::int64_t{one.expert} * AdapterEntry::bytes(table_groups)];
    }
    std::memcpy(out, &one.entry, sizeof(one.entry));
    std::ranges::copy(std::as_bytes(std::span(one.groups)), out + sizeof(one.entry));
  }
  stream_->copy(tables_.directory + place.slot * slot_bytes(), directory.data(), slot_bytes());
  stream_->synchronize();  // A stage of a pipeline may have no pages of this adapter.
  for (std::int64_t i = 0; i < image.pages.bytes() / page_bytes; ++i) {
    stream_->copy(tables_.pool + place.pages[i] * page_bytes, image.pages.data() + i * page_bytes,
                  page_bytes);
    // Copies share one engine, so a step's own upload must never find many queued ahead of it.
    stream_->synchronize();
  }
  for (const auto& [offset, table] : tables) {
    stream_->copy(tables_.at(offset), table.data(), std::ssize(table));
    stream_->synchronize();
  }
}

}  // namespace tokenmill
