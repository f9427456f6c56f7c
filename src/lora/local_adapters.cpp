#include "lora/local_adapters.h"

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
            device.free_bytes()} {}

void LocalAdapters::open(const AdapterCapacity& capacity) {
  pool_.emplace(layout_, device_, capacity, reserve_);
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

void LocalAdapters::upload(const StoredAdapter& adapter, const AdapterPlace& place) {
  device_.bind_thread();
  pool_->upload(static_cast<const AdapterImage&>(adapter), place);
}

}  // namespace tokenmill
