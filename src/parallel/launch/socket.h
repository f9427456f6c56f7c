#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <utility>

namespace tokenmill {

inline constexpr const char* kLoopback = "127.0.0.1";

// Owns a TCP socket over IPv4. A peer whose machine stops answering counts as gone after 7 s.
class Socket {
 public:
  Socket() = default;
  Socket(Socket&& other) noexcept : handle_(std::exchange(other.handle_, -1)) {}
  Socket& operator=(Socket&& other) noexcept {
    std::swap(handle_, other.handle_);
    return *this;
  }
  ~Socket();

  // These throw `Error`. The port is any that is free.
  static Socket listen(bool loopback_only);
  static Socket connect(const std::string& host, int port);
  // Never waits: the result is not open if no one is there.
  Socket accept() const;

  bool is_open() const { return handle_ >= 0; }
  int handle() const { return handle_; }
  int port() const;
  std::string peer_address() const;

  // Whole, or false because the connection has ended.
  bool write(std::span<const std::byte> head, std::span<const std::byte> body = {}) const;
  bool read(std::span<std::byte> bytes) const;
  // What has arrived, without waiting; -1 once the connection has ended.
  std::ptrdiff_t read_some(std::span<std::byte> bytes) const;
  // Ends the connection, which wakes whoever waits on it here or there.
  void hang_up() const;

 private:
  explicit Socket(int handle) : handle_(handle) {}
  void tune() const;

  int handle_ = -1;
};

// What `errno` says.
std::string last_system_error();
std::string this_host_name();

}  // namespace tokenmill
