#include "ranks/pulse.h"

#include <pthread.h>

#include <algorithm>

namespace tokenmill {

PulseServer::PulseServer(Channel& channel) : channel_(channel) {
  pthread_getcpuclockid(pthread_self(), &clock_);
  thread_ = std::jthread([this] {
    try {
      for (;;) {
        channel_.receive(channel_.engine(), Tag::kPulse);
        const Pulse pulse = take();
        channel_.send(channel_.engine(), Tag::kPulse, to_wire(pulse.progress, pulse.activity));
      }
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the channel has closed
    }
  });
}

PulseServer::~PulseServer() { channel_.stop_receiving({}); }

Pulse PulseServer::take() const {
  timespec time{};
  if (counts_time_) clock_gettime(clock_, &time);
  const bool awaits_rank =
      channel_.is_awaited(Tag::kCollective) || channel_.is_awaited(Tag::kActivations);
  return {notes_ + time.tv_sec * 1'000'000'000 + time.tv_nsec,
          awaits_rank ? RankActivity::kWaits : activity_.load()};
}

RankWatch::RankWatch(Channel& channel, const RankPatience& patience,
                     std::function<void(const WireError&)> on_hang)
    : channel_(channel), patience_(patience), ranks_(channel.ranks()) {
  thread_ = std::jthread([this, on_hang = std::move(on_hang)](const std::stop_token& stop) {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any stopped;
    while (
        !stopped.wait_for(lock, stop, patience_.interval, [&] { return stop.stop_requested(); })) {
      for (int rank = 0; rank < channel_.ranks(); ++rank) listen_to(rank);
      if (const std::optional<std::string> hang = find_hang()) {
        return on_hang(WireError::of(Error(*hang)));
      }
    }
  });
}

void RankWatch::listen_to(int rank) {
  Watched& watched = ranks_[rank];
  if (std::optional<Bytes> answer = channel_.try_receive(rank, Tag::kPulse)) {
    WireReader reader(std::move(*answer));
    const Pulse pulse{reader.read<std::int64_t>(), reader.read<RankActivity>()};
    const bool stalled =
        pulse.activity != RankActivity::kWaits && pulse.progress == watched.pulse.progress;
    watched = {.pulse = pulse, .stalled = stalled ? watched.stalled + 1 : 0};
  } else {
    ++watched.silent;
  }
  if (!watched.asked)
    watched.asked = channel_.try_signal(rank, Tag::kPulse, patience_.interval / 10);
}

std::optional<std::string> RankWatch::find_hang() const {
  const auto seconds = [&](int intervals) {
    return std::chrono::duration<double>(intervals * patience_.interval).count();
  };
  const auto name_those = [&](const auto& hangs) {
    std::string names;
    for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
      if (hangs(ranks_[rank])) names += text("{}rank {}", names.empty() ? "" : ", ", rank);
    }
    return names;
  };
  const std::string silent =
      name_those([&](const Watched& rank) { return rank.silent >= patience_.silent; });
  if (!silent.empty()) {
    return text("{} hung: no answer for {:g} s", silent, seconds(patience_.silent));
  }
  if (std::ranges::max(ranks_, {}, &Watched::stalled).stalled < patience_.stalled) {
    return std::nullopt;
  }
  // On GPUs the others wait for the culprit inside a collective, which looks like waiting for their
  // own device. So a rank that is stuck on the host comes first.
  const auto stuck_in = [&](RankActivity activity) {
    return name_those([&](const Watched& rank) {
      return rank.pulse.activity == activity && 2 * rank.stalled >= patience_.stalled;
    });
  };
  std::string stuck = stuck_in(RankActivity::kWorks);
  if (stuck.empty()) stuck = stuck_in(RankActivity::kAwaitsDevice);
  return text("{} hung: no progress in a step for {:g} s", stuck, seconds(patience_.stalled));
}

}  // namespace tokenmill
