#pragma once

#include <list>

#include "parallel/launch/child_process.h"
#include "parallel/launch/rendezvous.h"

namespace tokenmill {

// Brings a job's ranks together, in whichever way `ParallelConfig` asks, and owns the processes
// that it started for that. Hang up on them before destroying it.
class Launcher {
 public:
  explicit Launcher(const ParallelConfig& config);
  Launcher(const Launcher&) = delete;
  ~Launcher();

  Meeting gather() { return Rendezvous::Impl::of(*rendezvous_).gather(ranks_); }

 private:
  // It gets its ticket and its rank on its standard input, a line each.
  void start(const std::vector<std::string>& program, int rank);

  int ranks_;
  std::shared_ptr<Rendezvous> rendezvous_;
  std::list<ChildProcess> children_;
};

// Whether mpirun has started this process to be a rank of that engine, and not to have it.
bool is_launched_rank(const ParallelConfig& config);

// In a process that a `Launcher` or mpirun has started: its ticket and its rank.
std::pair<std::string, int> launched_ticket();

}  // namespace tokenmill
