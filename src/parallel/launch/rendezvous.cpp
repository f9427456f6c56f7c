#include "parallel/launch/rendezvous.h"

#include <poll.h>
#include <sys/random.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <deque>
#include <sstream>

#include "tokenmill/engine.h"

namespace tokenmill {
namespace {

constexpr std::size_t kSecretDigits = 64;
// Strangers that say nothing are dropped, oldest first, beyond this many.
constexpr std::size_t kMostCallers = 2 * kMaxRanks;
constexpr std::chrono::minutes kMeetingPatience(5);

struct Greeting {
  std::array<char, kSecretDigits> secret{};
  std::array<char, 32> version{};
  std::array<char, 256> host{};
  std::int32_t rank = 0;
  std::int32_t port = 0;
};

template <std::size_t kSize>
std::string words_of(const std::array<char, kSize>& field) {
  return {field.data(), strnlen(field.data(), kSize)};
}

std::string make_secret() {
  std::array<std::uint8_t, kSecretDigits / 2> bytes{};
  if (getrandom(bytes.data(), bytes.size(), 0) != std::ssize(bytes)) {
    fail<Error>("cannot draw a secret for the ranks: {}", last_system_error());
  }
  std::string digits;
  for (const std::uint8_t byte : bytes) digits += text("{:02x}", byte);
  return digits;
}

// Takes as long whichever digit is wrong.
bool knows_secret(const Greeting& greeting, const std::string& secret) {
  int difference = 0;
  for (std::size_t i = 0; i < kSecretDigits; ++i) difference |= greeting.secret[i] ^ secret[i];
  return difference == 0;
}

struct Caller {
  Socket socket;
  Greeting greeting{};
  std::size_t received = 0;
};

// Admits the ranks from `first` up to `end`, in order. `check` throws to give up.
std::vector<Caller> admit_ranks(const Socket& listener, const std::string& secret, int first,
                                int end, const std::function<void()>& check) {
  const auto deadline = std::chrono::steady_clock::now() + kMeetingPatience;
  std::vector<Caller> admitted(end - first);
  std::deque<Caller> callers;
  for (int missing = end - first; missing > 0;) {
    check();
    if (std::chrono::steady_clock::now() > deadline) {
      const auto absent = std::ranges::find_if(
          admitted, [](const Caller& caller) { return !caller.socket.is_open(); });
      fail<Error>("rank {} has not joined after {} minutes; {} of {} ranks are missing",
                  first + (absent - admitted.begin()), kMeetingPatience.count(), missing, end);
    }
    std::vector<pollfd> watched{{listener.handle(), POLLIN, 0}};
    for (const Caller& caller : callers) watched.push_back({caller.socket.handle(), POLLIN, 0});
    poll(watched.data(), watched.size(), /*timeout=*/50);
    if (Socket socket = listener.accept(); socket.is_open()) callers.push_back({std::move(socket)});
    if (callers.size() > kMostCallers) callers.pop_front();
    for (Caller& caller : callers) {
      const Greeting& greeting = caller.greeting;
      const std::ptrdiff_t got = caller.socket.read_some(
          std::as_writable_bytes(std::span(&caller.greeting, 1)).subspan(caller.received));
      if (got >= 0 && (caller.received += got) < sizeof(Greeting)) continue;
      Socket socket = std::move(caller.socket);
      if (got < 0 || !knows_secret(greeting, secret)) continue;
      require<Error>(words_of(greeting.version) == version(),
                     "rank {} runs tokenmill {}, and the engine {}; install one version everywhere",
                     greeting.rank, words_of(greeting.version), version());
      require(greeting.rank >= first && greeting.rank < end &&
                  !admitted[greeting.rank - first].socket.is_open(),
              "rank {} has joined twice, or is not one of the engine's {}", greeting.rank, end);
      admitted[greeting.rank - first] = {std::move(socket), greeting};
      --missing;
    }
    std::erase_if(callers, [](const Caller& caller) { return !caller.socket.is_open(); });
  }
  return admitted;
}

}  // namespace

Rendezvous::Impl::Impl(const std::string& host)
    : host_(host.empty() ? kLoopback : host),
      secret_(make_secret()),
      listener_(Socket::listen(host_ == kLoopback)),
      port_(listener_.port()) {}

std::string Rendezvous::Impl::ticket() const { return text("{} {} {}", host_, port_, secret_); }

void Rendezvous::Impl::cancel(const std::string& reason) {
  const std::lock_guard lock(mutex_);
  if (!cancelled_) cancelled_ = reason;
}

Meeting Rendezvous::Impl::gather(int ranks) {
  const Socket listener = std::move(listener_);
  require(listener.is_open(), "this rendezvous has served an engine already; make another");
  const auto check = [&] {
    const std::lock_guard lock(mutex_);
    if (cancelled_) throw Error(*cancelled_);
  };
  Meeting meeting{.is_local = host_ == kLoopback};
  for (Caller& caller : admit_ranks(listener, secret_, 0, ranks, check)) {
    // A rank that came over loopback is on this machine, which others know by the ticket's name.
    const std::string address = caller.socket.peer_address();
    meeting.members.push_back({words_of(caller.greeting.host),
                               address.starts_with("127.") ? host_ : address,
                               caller.greeting.port});
    meeting.sockets.push_back(std::move(caller.socket));
  }
  const Bytes members = to_wire(meeting.members);
  for (const Socket& socket : meeting.sockets) socket.write(to_wire(members.size()), members);
  meeting.sockets.emplace_back();
  return meeting;
}

Meeting join_meeting(const std::string& ticket, int rank) {
  std::string host;
  int port = 0;
  std::string secret;
  std::istringstream(ticket) >> host >> port >> secret;
  require(secret.size() == kSecretDigits, "the rank was not given a ticket of a Rendezvous");
  Meeting meeting{.is_local = host == kLoopback};
  const Socket listener = Socket::listen(meeting.is_local);
  Greeting greeting{.rank = rank, .port = listener.port()};
  secret.copy(greeting.secret.data(), greeting.secret.size());
  std::string(version()).copy(greeting.version.data(), greeting.version.size());
  this_host_name().copy(greeting.host.data(), greeting.host.size());
  const auto call = [&](const std::string& address, int at) {
    Socket socket = Socket::connect(address, at);
    socket.write(std::as_bytes(std::span(&greeting, 1)));
    return socket;
  };

  Socket engine = call(host, port);
  const auto hear = [&](std::size_t size) {
    Bytes bytes(size);
    require<Error>(engine.read(bytes), "the engine has turned rank {} away, or has gone", rank);
    return bytes;
  };
  meeting.members =
      from_wire<std::vector<Member>>(hear(from_wire<std::size_t>(hear(sizeof(std::size_t)))));
  for (int peer = 0; peer < rank; ++peer) {
    meeting.sockets.push_back(call(meeting.members[peer].address, meeting.members[peer].port));
  }
  meeting.sockets.emplace_back();
  const auto check = [&] {
    pollfd ended{engine.handle(), POLLRDHUP, 0};
    require<Error>(poll(&ended, 1, 0) <= 0, "the engine has gone");
  };
  const auto ranks = static_cast<int>(meeting.members.size());
  for (Caller& caller : admit_ranks(listener, secret, rank + 1, ranks, check)) {
    meeting.sockets.push_back(std::move(caller.socket));
  }
  meeting.sockets.push_back(std::move(engine));
  return meeting;
}

Rendezvous::Rendezvous(const std::string& host) : impl_(std::make_unique<Impl>(host)) {}
Rendezvous::~Rendezvous() = default;
std::string Rendezvous::ticket() const { return impl_->ticket(); }
void Rendezvous::cancel(const std::string& reason) { impl_->cancel(reason); }

}  // namespace tokenmill
