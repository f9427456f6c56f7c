#pragma once

#include <mutex>

#include "base/wire.h"
#include "parallel/launch/socket.h"
#include "tokenmill/parallel.h"

// How a job's processes find each other. Every connection opens with the job's secret, and nothing
// else that comes over it is read before that has matched. No port stays open once all have met.

namespace tokenmill {

constexpr int kMaxRanks = 256;

struct Member {
  std::string host{};     // the same for ranks on one machine
  std::string address{};  // where the other ranks reach it
  int port = 0;
};
TM_WIRE_MEMBERS(Member, host, address, port)

struct Meeting {
  std::vector<Member> members{};  // the ranks
  std::vector<Socket> sockets{};  // as `Channel` takes them
  bool is_local = false;          // on loopback alone
};

class __attribute__((visibility("hidden"))) Rendezvous::Impl {
 public:
  explicit Impl(const std::string& host);
  static Impl& of(Rendezvous& rendezvous) { return *rendezvous.impl_; }

  std::string ticket() const;
  void cancel(const std::string& reason);
  // The engine's side: waits for all the ranks.
  Meeting gather(int ranks);

 private:
  std::string host_;
  std::string secret_;
  Socket listener_;
  int port_;
  std::mutex mutex_;
  std::optional<std::string> cancelled_;
};

// A rank's side. Throws `Error` if it is turned away, or the engine goes meanwhile.
Meeting join_meeting(const std::string& ticket, int rank);

}  // namespace tokenmill
