#include "parallel/channel.h"

#include <poll.h>

#include <algorithm>

namespace tokenmill {
namespace {

// The last is the base of the others.
template <class... Kinds>
struct ErrorKinds {
  static int index_of(const std::exception& error) {
    int index = 0;
    static_cast<void>(((dynamic_cast<const Kinds*>(&error) == nullptr && ++index > 0) && ...));
    return index;
  }
  static void raise(int index, const std::string& message) {
    ((index-- == 0 ? throw Kinds(message) : void()), ...);
  }
};
using TravellingErrors = ErrorKinds<InvalidArgument, CheckpointError, OutOfMemory, DeviceError,
                                    EngineNotReady, EngineStopped, Error>;

}  // namespace

WireError WireError::of(const std::exception& error) {
  return {TravellingErrors::index_of(error), error.what()};
}

void WireError::raise() const {
  TravellingErrors::raise(kind, message);
  throw Error(message);
}

Channel::Channel(std::vector<Socket> sockets, OnFailure on_failure)
    : peers_(sockets.size()), hang_ups_(sockets), on_failure_(std::move(on_failure)) {
  for (std::size_t peer = 0; peer < sockets.size(); ++peer) {
    peers_[peer].socket = std::move(sockets[peer]);
  }
  reader_ = std::thread([this] { read_all(); });
}

Channel::~Channel() {
  hang_up();
  reader_.join();
}

void Channel::hang_up() {
  for (const Peer& peer : peers_) peer.socket.hang_up();
}

void Channel::send(int peer, Tag tag, std::span<const std::byte> message) {
  const FrameHead head{static_cast<std::uint64_t>(tag), message.size()};
  const std::lock_guard lock(peers_[peer].sending);
  peers_[peer].socket.write(std::as_bytes(std::span(&head, 1)), message);
}

bool Channel::try_signal(int peer, Tag tag, std::chrono::milliseconds patience) {
  const FrameHead head{static_cast<std::uint64_t>(tag)};
  // The Thread sanitizer does not see a lock that is timed by the steady clock.
  const std::unique_lock lock(peers_[peer].sending, std::chrono::system_clock::now() + patience);
  return lock.owns_lock() && peers_[peer].socket.write(std::as_bytes(std::span(&head, 1)));
}

std::optional<Bytes> Channel::try_receive(int peer, Tag tag) {
  const std::lock_guard lock(mutex_);
  std::deque<Bytes>& inbox = peers_[peer].inbox[static_cast<int>(tag)];
  if (inbox.empty()) return std::nullopt;
  Bytes message = std::move(inbox.front());
  inbox.pop_front();
  return message;
}

bool Channel::is_awaited(Tag tag) const {
  const std::lock_guard lock(mutex_);
  return waiters_[static_cast<int>(tag)] > 0;
}

Bytes Channel::receive(int peer, Tag tag) {
  std::unique_lock lock(mutex_);
  std::deque<Bytes>& inbox = peers_[peer].inbox[static_cast<int>(tag)];
  ++waiters_[static_cast<int>(tag)];
  arrived_[static_cast<int>(tag)].wait(
      lock, [&] { return stopped_ || !inbox.empty() || peers_[peer].gone; });
  --waiters_[static_cast<int>(tag)];
  if (stopped_) stopped_->raise();
  if (inbox.empty()) departure_of(peer).raise();
  Bytes message = std::move(inbox.front());
  inbox.pop_front();
  return message;
}

void Channel::await_departure(int peer, std::chrono::steady_clock::time_point deadline) {
  std::unique_lock lock(mutex_);
  arrived_.back().wait_until(lock, deadline, [&] { return peers_[peer].gone; });
}

void Channel::stop_receiving(const WireError& reason) {
  const std::lock_guard lock(mutex_);
  if (!stopped_) stopped_ = reason;
  for (std::condition_variable& arrived : arrived_) arrived.notify_all();
}

void Channel::require_open() const {
  const std::lock_guard lock(mutex_);
  if (stopped_) stopped_->raise();
}

WireError Channel::departure_of(int peer) const {
  return WireError::of(
      Error(peer == engine() ? "the engine has gone" : text("rank {} died", peer)));
}

void Channel::read_all() {
  std::vector<pollfd> watched;
  watched.reserve(peers_.size());
  for (const Peer& peer : peers_) watched.push_back({peer.socket.handle(), POLLIN, 0});
  const auto see_off = [&](int peer, const Parting& parting) {
    if (parting.failure) on_failure_(*this, peer, *parting.failure);
    watched[peer] = {.fd = -1, .events = 0, .revents = 0};
    const std::lock_guard lock(mutex_);
    peers_[peer].gone = true;
    for (std::condition_variable& arrived : arrived_) arrived.notify_all();
  };
  while (std::ranges::any_of(watched, [](const pollfd& one) { return one.fd >= 0; })) {
    if (poll(watched.data(), watched.size(), -1) < 0) continue;
    for (int peer = 0; peer < std::ssize(watched); ++peer) {
      if (watched[peer].revents == 0) continue;
      const std::optional<Parting> parting = read_message(peer);
      if (!parting) continue;
      // One death brings others, and this thread may wake only after all of them.
      for (const int earlier : hang_ups_.before(peer)) {
        while (watched[earlier].fd >= 0) {
          if (const std::optional<Parting> own = read_message(earlier)) see_off(earlier, *own);
        }
      }
      see_off(peer, *parting);
    }
  }
}

std::optional<Channel::Parting> Channel::read_message(int peer) {
  Peer& from = peers_[peer];
  const FrameHead& head = from.head;
  while (from.received < sizeof(head) + from.body.size()) {
    const std::ptrdiff_t got = from.socket.read_some(
        from.received < sizeof(head)
            ? std::as_writable_bytes(std::span(&from.head, 1)).subspan(from.received)
            : std::span(from.body).subspan(from.received - sizeof(head)));
    if (got == 0) return std::nullopt;
    if (got < 0) return Parting{departure_of(peer)};
    from.received += got;
    if (from.received == sizeof(head)) from.body.resize(head.bytes);
  }
  from.received = 0;
  Bytes message = std::exchange(from.body, {});
  if (head.tag >= arrived_.size()) return Parting{departure_of(peer)};
  const auto tag = static_cast<Tag>(head.tag);
  if (tag == Tag::kFailure) return Parting{from_wire<WireError>(std::move(message))};
  if (tag == Tag::kGoodbye) return Parting{};
  {
    const std::lock_guard lock(mutex_);
    peers_[peer].inbox[head.tag].push_back(std::move(message));
  }
  arrived_[head.tag].notify_all();
  return std::nullopt;
}

}  // namespace tokenmill
