#include "parallel/launch/socket.h"

#include <arpa/inet.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <unistd.h>

#include <array>
#include <memory>
#include <system_error>

#include "base/error.h"

namespace tokenmill {

std::string last_system_error() { return std::generic_category().message(errno); }

std::string this_host_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

Socket::~Socket() {
  if (is_open()) close(handle_);
}

void Socket::tune() const {
  const auto set = [&](int level, int option, int value) {
    setsockopt(handle_, level, option, &value, sizeof(value));
  };
  set(IPPROTO_TCP, TCP_NODELAY, 1);
  set(SOL_SOCKET, SO_KEEPALIVE, 1);
  set(IPPROTO_TCP, TCP_KEEPIDLE, 2);
  set(IPPROTO_TCP, TCP_KEEPINTVL, 1);
  set(IPPROTO_TCP, TCP_USER_TIMEOUT, 7000);
}

Socket Socket::listen(bool loopback_only) {
  Socket socket(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  sockaddr_in address{};
  address.sin_family = AF_INET;
  address.sin_addr.s_addr = htonl(loopback_only ? INADDR_LOOPBACK : INADDR_ANY);
  if (!socket.is_open() ||
      bind(socket.handle_, reinterpret_cast<sockaddr*>(&address), sizeof(address)) != 0 ||
      ::listen(socket.handle_, SOMAXCONN) != 0) {
    fail<Error>("cannot listen for ranks: {}", last_system_error());
  }
  return socket;
}

Socket Socket::connect(const std::string& host, int port) {
  addrinfo wanted{};
  wanted.ai_family = AF_INET;
  wanted.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  if (const int status = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &wanted, &found)) {
    fail<Error>("cannot find the host {}: {}; set TOKENMILL_HOST to the engine's address", host,
                gai_strerror(status));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, freeaddrinfo);
  for (;;) {
    Socket socket(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
    socket.tune();
    if (::connect(socket.handle_, found->ai_addr, found->ai_addrlen) == 0) return socket;
    if (errno != EINTR) fail<Error>("cannot reach {}:{}: {}", host, port, last_system_error());
  }
}

Socket Socket::accept() const {
  Socket socket(accept4(handle_, nullptr, nullptr, SOCK_CLOEXEC));
  if (socket.is_open()) socket.tune();
  return socket;
}

int Socket::port() const {
  sockaddr_in address{};
  socklen_t size = sizeof(address);
  getsockname(handle_, reinterpret_cast<sockaddr*>(&address), &size);
  return ntohs(address.sin_port);
}

std::string Socket::peer_address() const {
  sockaddr_in address{};
  socklen_t size = sizeof(address);
  getpeername(handle_, reinterpret_cast<sockaddr*>(&address), &size);
  std::array<char, INET_ADDRSTRLEN> name{};
  return inet_ntop(AF_INET, &address.sin_addr, name.data(), name.size());
}

bool Socket::write(std::span<const std::byte> head, std::span<const std::byte> body) const {
  while (!head.empty() || !body.empty()) {
    std::array<iovec, 2> parts{{{const_cast<std::byte*>(head.data()), head.size()},
                                {const_cast<std::byte*>(body.data()), body.size()}}};
    msghdr message{};
    message.msg_iov = parts.data();
    message.msg_iovlen = parts.size();
    const ssize_t sent = sendmsg(handle_, &message, MSG_NOSIGNAL);
    if (sent < 0 && errno == EINTR) continue;
    if (sent < 0) return false;
    const std::size_t of_head = std::min<std::size_t>(sent, head.size());
    head = head.subspan(of_head);
    body = body.subspan(sent - of_head);
  }
  return true;
}

bool Socket::read(std::span<std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t got = recv(handle_, bytes.data(), bytes.size(), 0);
    if (got < 0 && errno == EINTR) continue;
    if (got <= 0) return false;
    bytes = bytes.subspan(got);
  }
  return true;
}

std::ptrdiff_t Socket::read_some(std::span<std::byte> bytes) const {
  const ssize_t got = recv(handle_, bytes.data(), bytes.size(), MSG_DONTWAIT);
  if (got < 0 && (errno == EAGAIN || errno == EINTR)) return 0;
  return got > 0 ? got : -1;
}

void Socket::hang_up() const {
  if (is_open()) shutdown(handle_, SHUT_RDWR);
}

}  // namespace tokenmill
