#pragma once

#include <array>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <exception>
#include <mutex>
#include <optional>
#include <thread>

#include "base/wire.h"
#include "parallel/hang_ups.h"
#include "parallel/launch/socket.h"

namespace tokenmill {

// Messages keep their order within a tag, and never wait for those of another.
enum class Tag : std::uint8_t {
  kStartUp,
  kStep,        // plans, and the host's work on them
  kResults,     // of a step
  kLogits,      // for logits processors
  kCollective,  // on the CPU, like the next
  kActivations,
  kAdapterCheck,
  kAdapterRead,
  kAdapterUpload,
  kWeights,  // all of an update or of sleep, but the command that begins it
  kPulse,    // the engine asks, and a rank says how it is doing
  kFailure,  // the channel's own, like the next
  kGoodbye,
};

// An exception as it travels: its class among those of error.h, and its message.
struct WireError {
  static WireError of(const std::exception& error);
  [[noreturn]] void raise() const;

  int kind = 0;
  std::string message{};
};
TM_WIRE_MEMBERS(WireError, kind, message)

// Tagged messages among a job's processes: its ranks, and the engine, which comes after them. Any
// thread may call any method. A thread of its own reads all that arrives, so a sender never waits
// for its receiver's turn, and a death is noticed at once.
class Channel {
 public:
  // Runs on that thread, for a peer that has reported a failure or has gone without a goodbye.
  // Peers that hung up earlier come first, so the first call is for the cause of the others.
  using OnFailure = std::function<void(Channel&, int peer, const WireError&)>;

  // A socket for each peer; this process's own is not open.
  Channel(std::vector<Socket> sockets, OnFailure on_failure);
  Channel(const Channel&) = delete;
  ~Channel();

  int ranks() const { return static_cast<int>(peers_.size()) - 1; }
  int engine() const { return ranks(); }

  // What cannot be delivered is dropped: the next `receive` tells why.
  void send(int peer, Tag tag, std::span<const std::byte> message);
  // Sends an empty message, unless another to that peer is still on its way after `patience`.
  bool try_signal(int peer, Tag tag, std::chrono::milliseconds patience);
  // Throws once the peer has gone and left nothing, or after `stop_receiving`.
  Bytes receive(int peer, Tag tag);
  std::optional<Bytes> try_receive(int peer, Tag tag);
  // Whether a thread waits in `receive` for this tag.
  bool is_awaited(Tag tag) const;
  void await_departure(int peer, std::chrono::steady_clock::time_point deadline);

  // From now on `receive` and `require_open` throw this. The first reason stays.
  void stop_receiving(const WireError& reason);
  void require_open() const;
  void hang_up();

 private:
  struct FrameHead {
    std::uint64_t tag = 0;
    std::uint64_t bytes = 0;
  };

  struct Peer {
    Socket socket;
    std::timed_mutex sending;
    // The reader's: the message that is arriving, and how much of it and its head is here.
    FrameHead head;
    Bytes body;
    std::size_t received = 0;
    // Under `mutex_`.
    std::array<std::deque<Bytes>, static_cast<int>(Tag::kFailure)> inbox;
    bool gone = false;
  };

  struct Parting {
    std::optional<WireError> failure{};  // none after a goodbye
  };

  void read_all();
  // Returns nothing while more may come. It never waits, so a peer that stops in the middle of a
  // message does not silence the others.
  std::optional<Parting> read_message(int peer);
  WireError departure_of(int peer) const;

  std::vector<Peer> peers_;
  HangUps hang_ups_;
  OnFailure on_failure_;
  mutable std::mutex mutex_;
  std::array<std::condition_variable, static_cast<int>(Tag::kGoodbye) + 1> arrived_;  // per tag
  std::array<int, static_cast<int>(Tag::kFailure)> waiters_{};                        // per tag
  std::optional<WireError> stopped_;
  std::thread reader_;
};

}  // namespace tokenmill
