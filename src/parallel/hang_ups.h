#pragma once

#include <span>
#include <vector>

#include "parallel/launch/socket.h"

namespace tokenmill {

// The order in which connections ended. The kernel keeps it, so it holds however late it is asked
// for. For one thread at a time.
class HangUps {
 public:
  // A peer is an index into `sockets`, which may be moved but must stay open. Throws `Error`.
  explicit HangUps(std::span<const Socket> sockets);
  HangUps(const HangUps&) = delete;
  ~HangUps();

  // The peers that hung up before this one did, or so far if it has not; the first comes first.
  std::vector<int> before(int peer);

 private:
  int epoll_;
  std::vector<int> order_;
};

}  // namespace tokenmill
