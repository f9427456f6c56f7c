#pragma once

#include <atomic>
#include <ctime>
#include <thread>

#include "parallel/channel.h"
#include "ranks/ranks.h"

// How the engine finds a rank that lives and hangs: it asks each for its pulse at every interval.

namespace tokenmill {

enum class RankActivity : std::uint8_t { kWaits, kWorks, kAwaitsDevice };

struct Pulse {
  std::int64_t progress = 0;  // it changes while the rank gets on
  RankActivity activity = RankActivity::kWaits;
};

// A rank's side: a thread that answers for the one that constructs it and runs the steps.
class PulseServer {
 public:
  explicit PulseServer(Channel& channel);
  PulseServer(const PulseServer&) = delete;
  // Nothing can be received on the channel afterwards.
  ~PulseServer();

  // A step on the CPU may take any time, so there the thread's processor time counts as progress.
  // It cannot on a GPU, where waiting spins.
  void count_processor_time() { counts_time_ = true; }
  void note(RankActivity activity) {
    activity_ = activity;
    ++notes_;
  }

 private:
  Pulse take() const;

  Channel& channel_;
  clockid_t clock_{};
  std::atomic<bool> counts_time_ = false;
  std::atomic<RankActivity> activity_ = RankActivity::kWaits;
  std::atomic<std::int64_t> notes_ = 0;
  std::jthread thread_;
};

// The engine's side. `on_hang` is called at most once, from another thread.
class RankWatch {
 public:
  RankWatch(Channel& channel, const RankPatience& patience,
            std::function<void(const WireError&)> on_hang);

 private:
  struct Watched {
    Pulse pulse{};
    bool asked = false;
    int silent = 0;  // intervals
    int stalled = 0;
  };

  void listen_to(int rank);
  std::optional<std::string> find_hang() const;

  Channel& channel_;
  RankPatience patience_;
  std::vector<Watched> ranks_;
  std::jthread thread_;
};

}  // namespace tokenmill
