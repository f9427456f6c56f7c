#pragma once

#include "ranks/protocol.h"
#include "ranks/pulse.h"

namespace tokenmill {

// A rank's side of `RemoteRunner`.
class StepServer {
 public:
  struct Role {
    bool reports = false;  // it is its stage's first rank
    bool samples = false;  // that stage is the last
    // A step has run by the time it is launched. It is then reported at once: if that waited to be
    // asked for, it would also wait for the steps that are queued behind it.
    bool synchronous = false;
  };

  StepServer(Channel& channel, PulseServer& pulse, Ranks& rank, const RunnerSetup& setup,
             const Role& role)
      : channel_(channel),
        pulse_(pulse),
        rank_(rank),
        runner_(rank.runner()),
        vocab_(setup.limits.vocab),
        role_(role),
        reported_words_(setup.depth) {}

  // Returns when the engine says so.
  void run();

 private:
  void obey(StepCommand command, WireReader& message);
  void report(int ticket);

  Channel& channel_;
  PulseServer& pulse_;
  Ranks& rank_;
  StepRunner& runner_;
  std::size_t vocab_;
  Role role_;
  StepPlan plan_;                    // that is being launched
  std::vector<int> reported_words_;  // per ticket
};

}  // namespace tokenmill
