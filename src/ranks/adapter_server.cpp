#include "ranks/adapter_server.h"

namespace tokenmill {
namespace {

AdapterRef ref_of(AdapterRequest& request) {
  AdapterRef ref{request.id, request.path};
  if (request.weights) ref.weights = std::make_shared<AdapterWeights>(std::move(*request.weights));
  return ref;
}

}  // namespace

AdapterServer::AdapterServer(Channel& channel, const RankGroup& stage, LocalAdapters& adapters)
    : channel_(channel),
      stage_(stage),
      adapters_(adapters),
      threads_{std::jthread([this] { serve(Tag::kAdapterCheck, &AdapterServer::check); }),
               std::jthread([this] { serve(Tag::kAdapterRead, &AdapterServer::read); }),
               std::jthread([this] { serve(Tag::kAdapterUpload, &AdapterServer::upload); })} {}

AdapterServer::~AdapterServer() {
  stopping_ = true;
  channel_.stop_receiving({});
}

void AdapterServer::serve(Tag tag, Handler handler) {
  for (;;) {
    Bytes request;
    try {
      request = channel_.receive(channel_.engine(), tag);
    } catch (const Error&) {
      return;
    }
    AdapterReply reply;
    try {
      if (!(this->*handler)(std::move(request), reply)) continue;
    } catch (const std::exception& error) {
      reply.error = WireError::of(error);
    }
    channel_.send(channel_.engine(), tag, to_wire(reply));
  }
}

bool AdapterServer::check(Bytes request, AdapterReply& reply) {
  auto wanted = from_wire<AdapterRequest>(std::move(request));
  const AdapterRef ref = ref_of(wanted);
  reply.size = wanted.only_vocab ? AdapterSize{.vocab = adapters_.vocab_of(ref)}
                                 : adapters_.describe(ref, stopping_);
  return true;
}

bool AdapterServer::read(Bytes request, AdapterReply& reply) {
  auto wanted = from_wire<AdapterRequest>(std::move(request));
  std::shared_ptr<const StoredAdapter> image;
  bool summed = false;
  try {
    image = adapters_.read_part(ref_of(wanted), stopping_, [&](RowSquares& squares) {
      summed = true;
      sum(squares);
    });
  } catch (const std::exception&) {
    if (RowSquares none; !summed) sum(none);  // the other ranks wait for it
    throw;
  }
  reply.size = image->size;
  reply.digest = image->digest;
  const std::lock_guard lock(mutex_);
  images_[wanted.number] = image;
  return true;
}

void AdapterServer::sum(RowSquares& squares) {
  const Bytes own = to_wire(squares);
  for (int peer = 0; peer < stage_.size; ++peer) {
    if (peer != stage_.own) channel_.send(stage_.member(peer), Tag::kAdapterRead, own);
  }
  for (auto& [key, sums] : squares) std::ranges::fill(sums, 0);
  for (int peer = 0; peer < stage_.size; ++peer) {
    const auto parts = from_wire<RowSquares>(
        peer == stage_.own ? own : channel_.receive(stage_.member(peer), Tag::kAdapterRead));
    for (const auto& [key, part] : parts) {
      const auto sums = squares.find(key);
      if (sums == squares.end()) continue;  // of an expert that another group holds
      std::ranges::transform(sums->second, part, sums->second.begin(), std::plus());
    }
  }
}

bool AdapterServer::upload(Bytes request, AdapterReply& /*reply*/) {
  const auto [number, place] = from_wire<UploadRequest>(std::move(request));
  std::unique_lock lock(mutex_);
  if (!place) {
    images_.erase(number);
    return false;
  }
  const std::shared_ptr<const StoredAdapter> image = images_.at(number);
  lock.unlock();
  adapters_.upload(*image, *place);
  return true;
}

}  // namespace tokenmill
