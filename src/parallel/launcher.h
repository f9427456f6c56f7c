#pragma once

#include "parallel/child_process.h"
#include "parallel/rendezvous.h"

namespace tokenmill {

// Brings a job's ranks together, in whichever way `ParallelConfig` asks, and owns the processes
// that it started for that. Hang up on them before destroying it.
class Launcher {
 public:
  explicit Launcher(const ParallelConfig& config);

  Meeting gather() { return Rendezvous::Impl::of(*rendezvous_).gather(ranks_); }

 private:
  // A new folder, which goes with all that it holds.
  struct Folder {
    Folder();
    Folder(const Folder&) = delete;
    ~Folder();
    std::string path;
  };

  void start(std::vector<std::string> arguments, const std::vector<std::string>& settings);

  int ranks_;
  std::shared_ptr<Rendezvous> rendezvous_;
  std::optional<Folder> session_;
  std::optional<ChildProcess> child_;
};

// Whether mpirun has started this process to be a rank of that engine, and not to have it.
bool is_launched_rank(const ParallelConfig& config);

// In a process that a `Launcher` or mpirun has started: its ticket and its rank.
std::pair<std::string, int> launched_ticket();

}  // namespace tokenmill
