#pragma once

#include <map>

#include "lora/local_adapters.h"
#include "parallel/collectives.h"
#include "ranks/protocol.h"

namespace tokenmill {

// A rank's side of `RemoteAdapters`: a thread for each kind of request, so that a long read holds
// up no check, no upload and no step. Destroying it ends all receiving on the channel.
class AdapterServer {
 public:
  // `stage` is the ranks that share its layers.
  AdapterServer(Channel& channel, const RankGroup& stage, LocalAdapters& adapters);
  AdapterServer(const AdapterServer&) = delete;
  ~AdapterServer();

 private:
  // These fill in their reply, and return whether one is due.
  using Handler = bool (AdapterServer::*)(Bytes, AdapterReply&);
  bool check(Bytes request, AdapterReply& reply);
  bool read(Bytes request, AdapterReply& reply);
  bool upload(Bytes request, AdapterReply& reply);
  void sum(RowSquares& squares);
  void serve(Tag tag, Handler handler);

  Channel& channel_;
  RankGroup stage_;
  LocalAdapters& adapters_;
  std::atomic<bool> stopping_ = false;
  std::mutex mutex_;
  std::map<std::uint64_t, std::shared_ptr<const StoredAdapter>> images_;  // by number
  std::array<std::jthread, 3> threads_;
};

}  // namespace tokenmill
