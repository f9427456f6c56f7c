#include "parallel/launch/launcher.h"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <iostream>

#include "parallel/launch/mpi.h"

namespace tokenmill {
namespace {

// For all ranks to exit by themselves, once the engine has hung up.
constexpr std::chrono::seconds kExitPatience(2);

std::vector<std::string> rank_program(const ParallelConfig& config) {
  std::vector<std::string> command = config.rank_command;
  std::vector<std::string> candidates;
  if (command.empty()) {
    command = {"tokenmill-rank"};
    Dl_info library{};
    dladdr(reinterpret_cast<void*>(&launched_ticket), &library);
    const std::filesystem::path folder =
        std::filesystem::absolute(library.dli_fname != nullptr ? library.dli_fname : ".")
            .parent_path();
    // In a build tree, under lib, and under lib/<architecture>.
    for (const char* bin : {".", "../bin", "../../bin"}) {
      candidates.push_back(folder / bin / command.front());
    }
  }
  candidates.push_back(command.front());
  for (const std::string& candidate : candidates) {
    if (const std::optional<std::string> path = find_program(candidate)) {
      command.front() = *path;
      return command;
    }
  }
  fail("the ranks' program, {}, was not found; add it to PATH, or set rank_command",
       command.front());
}

// Without what would make the child take itself for a part of this process's own job.
std::vector<std::string> child_environment() {
  std::vector<std::string> environment;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const auto starts = [&](const char* prefix) {
      return std::string_view(*entry).starts_with(prefix);
    };
    if (std::ranges::none_of(std::array{"OMPI_", "PMIX_", "PMI_", "SLURM_", "PBS_"}, starts)) {
      environment.emplace_back(*entry);
    }
  }
  return environment;
}

}  // namespace

Launcher::Launcher(const ParallelConfig& config)
    : ranks_(config.tensor * config.pipeline), rendezvous_(config.rendezvous) {
  if (rendezvous_ != nullptr) return;
  const std::vector<std::string> program = rank_program(config);
  if (const std::optional<MpiPlace> place = mpi_place()) {
    require(place->size == ranks_, "mpirun has started {} processes, and the engine has {} ranks",
            place->size, ranks_);
    const char* stated = std::getenv("TOKENMILL_HOST");
    const std::string host = stated != nullptr ? stated : this_host_name();
    rendezvous_ = std::make_shared<Rendezvous>(place->is_local ? "" : host);
    broadcast_ticket(rendezvous_->ticket());
    // The first rank is a process of its own too, so that a fault never has to end this one.
    start(program, 0);
    return;
  }
  // Not through mpirun, whose control port listens on every interface and cannot be told otherwise.
  rendezvous_ = std::make_shared<Rendezvous>();
  for (int rank = 0; rank < ranks_; ++rank) start(program, rank);
}

Launcher::~Launcher() {
  const auto deadline = std::chrono::steady_clock::now() + kExitPatience;
  for (ChildProcess& child : children_) child.await_exit(deadline);
}

void Launcher::start(const std::vector<std::string>& program, int rank) {
  children_.emplace_back(
      ChildProcess::Command{program, child_environment(),
                            text("{}\n{}\n", rendezvous_->ticket(), rank)},
      [rendezvous = rendezvous_](const std::string& how) {
        rendezvous->cancel(text("{} before the ranks had joined; see its standard error", how));
      });
}

bool is_launched_rank(const ParallelConfig& config) {
  const std::optional<MpiPlace> place = mpi_place();
  return config.rendezvous == nullptr && place && place->rank > 0 &&
         place->size == config.tensor * config.pipeline;
}

std::pair<std::string, int> launched_ticket() {
  const std::optional<MpiPlace> place = mpi_place();
  int rank = place ? place->rank : 0;
  std::string ticket;
  if (rank == 0) {
    require(isatty(STDIN_FILENO) == 0, "this program is for the engine or mpirun to start");
    std::getline(std::cin, ticket);
  }
  if (place) return {broadcast_ticket(ticket), rank};
  std::cin >> rank;
  return {ticket, rank};
}

}  // namespace tokenmill
