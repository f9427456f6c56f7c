#include "parallel/hang_ups.h"

#include <sys/epoll.h>
#include <unistd.h>

#include <algorithm>

#include "base/error.h"

namespace tokenmill {

// epoll queues sockets as they become ready. Data must not count, or it would give a socket its
// place in the queue ahead of its end.
HangUps::HangUps(std::span<const Socket> sockets) : epoll_(epoll_create1(EPOLL_CLOEXEC)) {
  if (epoll_ < 0) fail<Error>("cannot watch the ranks: {}", last_system_error());
  for (int peer = 0; peer < std::ssize(sockets); ++peer) {
    epoll_event wanted{.events = EPOLLRDHUP | EPOLLONESHOT, .data = {.fd = peer}};
    if (sockets[peer].is_open() &&
        epoll_ctl(epoll_, EPOLL_CTL_ADD, sockets[peer].handle(), &wanted) != 0) {
      const std::string reason = last_system_error();
      close(epoll_);
      fail<Error>("cannot watch the ranks: {}", reason);
    }
  }
}

HangUps::~HangUps() { close(epoll_); }

std::vector<int> HangUps::before(int peer) {
  for (epoll_event event{}; epoll_wait(epoll_, &event, 1, 0) > 0;) {
    order_.push_back(int{event.data.fd});
  }
  return {order_.begin(), std::ranges::find(order_, peer)};
}

}  // namespace tokenmill
