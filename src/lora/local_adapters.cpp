#include "lora/local_adapters.h"

namespace tokenmill {
namespace {

struct LocalImage final : StoredAdapter {
  AdapterImage image;
};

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

AdapterSize LocalAdapters::size_of_adapter(const PeftFiles& files) const {
  const AdapterPlan plan = layout_.plan(files);
  return {plan.rank, plan.pages, plan.experts};
}

AdapterSize LocalAdapters::describe(const AdapterRef& ref) {
  return size_of_adapter(open_adapter(ref));
}

std::shared_ptr<const StoredAdapter> LocalAdapters::read_part(const AdapterRef& ref,
                                                              const std::atomic<bool>& stop,
                                                              const SumRowSquares& sum) {
  const PeftFiles files = open_adapter(ref);
  device_.bind_thread();
  auto stored = std::make_shared<LocalImage>();
  stored->image = make_adapter_image(layout_, files, *device_.make_stream(), stop, sum);
  stored->size = size_of_adapter(files);
  stored->digest = stored->image.digest;
  return stored;
}

void LocalAdapters::upload(const StoredAdapter& adapter, const AdapterPlace& place) {
  device_.bind_thread();
  pool_->upload(static_cast<const LocalImage&>(adapter).image, place);
}

}  // namespace tokenmill
