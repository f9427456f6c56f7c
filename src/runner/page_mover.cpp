#include "runner/page_mover.h"

namespace tokenmill {

PageMover::PageMover(Device& device, const SlabLayout& layout, int depth)
    : device_(device), layout_(layout) {
  for (Direction& direction : directions_) {
    direction.stream = device.make_stream();
    for (int ticket = 0; ticket < depth; ++ticket) direction.done.push_back(device.make_event());
    direction.started.resize(depth);
  }
}

void PageMover::allocate(std::int64_t device_slabs, std::int64_t host_slabs) {
  pool_ = device_.allocate_releasable(device_slabs * layout_.slab_bytes(), "the KV cache");
  host_pool_ = device_.allocate_host(host_slabs * layout_.slab_bytes(), "the KV cache's host tier");
}

void PageMover::copy_pages(const StepPlan& plan, Stream& compute) {
  for (const PageCopy& copy : plan.copies) {
    compute.copy(pool_.data() + layout_.offset(copy.kind, copy.to),
                 pool_.data() + layout_.offset(copy.kind, copy.from),
                 layout_.kind(copy.kind).page_bytes);
  }
}

void PageMover::start_transfers(const StepPlan& plan, int ticket) {
  for (const bool to_device : {false, true}) {
    Direction& direction = directions_[to_device ? 1 : 0];
    const std::vector<PageTransfer>& transfers = to_device ? plan.onboards : plan.offloads;
    for (const PageTransfer& transfer : transfers) {
      std::byte* device = pool_.data() + layout_.offset(transfer.kind, transfer.device);
      std::byte* host = host_pool_.data() + layout_.offset(transfer.kind, transfer.host);
      direction.stream->copy(to_device ? device : host, to_device ? host : device,
                             layout_.kind(transfer.kind).page_bytes);
    }
    direction.started[ticket] = !transfers.empty();
    if (!transfers.empty()) direction.stream->record(*direction.done[ticket]);
  }
}

void PageMover::wait(int ticket) {
  for (Direction& direction : directions_) {
    if (direction.started[ticket]) direction.done[ticket]->synchronize();
  }
}

}  // namespace tokenmill
