#include "ranks/remote_adapters.h"

#include <filesystem>

namespace tokenmill {
namespace {

// A lease can keep one for longer than the engine lives.
struct RemoteImage final : StoredAdapter {
  ~RemoteImage() override {
    const std::shared_ptr<Channel> open = channel.lock();
    for (int rank = 0; open != nullptr && rank < open->ranks(); ++rank) {
      open->send(rank, Tag::kAdapterUpload, drop);
    }
  }

  std::weak_ptr<Channel> channel;
  std::uint64_t number = 0;
  Bytes drop;
};

Bytes adapter_request(const AdapterRef& ref, std::uint64_t number, bool only_vocab = false) {
  AdapterRequest request{.id = ref.id, .number = number, .only_vocab = only_vocab};
  if (ref.weights) {
    request.weights = *ref.weights;
  } else {
    request.path = std::filesystem::absolute(ref.path);
  }
  return to_wire(request);
}

}  // namespace

AdapterReply RemoteAdapters::ask(Tag tag, const Bytes& request) {
  for (int rank = 0; rank < channel_->ranks(); ++rank) channel_->send(rank, tag, request);
  AdapterReply all;
  for (int rank = 0; rank < channel_->ranks(); ++rank) {
    const auto reply = from_wire<AdapterReply>(channel_->receive(rank, tag));
    if (!all.error) all.error = reply.error;
    all.size.rank = std::max(all.size.rank, reply.size.rank);
    all.size.pages = std::max(all.size.pages, reply.size.pages);
    all.size.vocab = reply.size.vocab;
    all.size.experts |= reply.size.experts;
    all.size.many_rows |= reply.size.many_rows;
    all.size.reads_model |= reply.size.reads_model;
    all.size.tower = std::max(all.size.tower, reply.size.tower);
    all.digest += reply.digest;
  }
  if (all.error) all.error->raise();
  return all;
}

int RemoteAdapters::vocab_of(const AdapterRef& ref) {
  const std::lock_guard lock(describing_);
  return ask(Tag::kAdapterCheck, adapter_request(ref, 0, /*only_vocab=*/true)).size.vocab;
}

AdapterSize RemoteAdapters::describe(const AdapterRef& ref, const std::atomic<bool>& /*stop*/) {
  const std::lock_guard lock(describing_);
  return ask(Tag::kAdapterCheck, adapter_request(ref, 0)).size;
}

std::shared_ptr<const StoredAdapter> RemoteAdapters::read(const AdapterRef& ref,
                                                          const std::atomic<bool>& stop) {
  const std::lock_guard lock(reading_);
  require<EngineStopped>(!stop, "the engine has stopped");
  // Made first, so that a failure on one rank drops what the others have read.
  auto image = std::make_shared<RemoteImage>();
  image->channel = channel_;
  image->number = ++reads_;
  image->drop = to_wire(UploadRequest{image->number});
  AdapterReply reply = ask(Tag::kAdapterRead, adapter_request(ref, image->number));
  image->size = reply.size;
  image->digest = std::move(reply.digest);
  return image;
}

void RemoteAdapters::upload(const StoredAdapter& adapter, const AdapterPlace& place) {
  ask(Tag::kAdapterUpload,
      to_wire(UploadRequest{static_cast<const RemoteImage&>(adapter).number, place}));
}

}  // namespace tokenmill
