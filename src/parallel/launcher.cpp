#include "parallel/launcher.h"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <iostream>

#include "parallel/mpi.h"

namespace tokenmill {
namespace {

// For ranks on one machine. They only pass a ticket, so MPI needs none of its networks.
constexpr std::array kMpiSettings{
    "OMPI_MCA_pml=ob1",
    "OMPI_MCA_btl=self,vader",
    "OMPI_MCA_btl_vader_single_copy_mechanism=none",  // containers forbid the others
    "OMPI_MCA_oob_tcp_if_include=lo",
    "OMPI_MCA_plm_rsh_agent=false",  // or it insists on finding ssh
    "OMPI_MCA_odls_base_sigkill_timeout=0",
    "PMIX_MCA_gds=hash",  // the shared-memory stores fail in some containers
};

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
std::vector<std::string> child_environment(const std::vector<std::string>& settings) {
  std::vector<std::string> environment = settings;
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

Launcher::Folder::Folder() : path(std::filesystem::temp_directory_path() / "tokenmill-XXXXXX") {
  if (mkdtemp(path.data()) == nullptr) fail<Error>("cannot make {}: {}", path, last_system_error());
}

Launcher::Folder::~Folder() {
  std::error_code ignored;
  std::filesystem::remove_all(path, ignored);
}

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
    start(program, {});
    return;
  }
  const std::optional<std::string> mpirun = find_program("mpirun");
  require<Error>(mpirun.has_value(),
                 "{} ranks need OpenMPI, and mpirun is not on PATH; install it (apt-get install "
                 "openmpi-bin), or use Ray",
                 ranks_);
  rendezvous_ = std::make_shared<Rendezvous>();
  std::vector<std::string> arguments{
      *mpirun, "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "--quiet",
      "-n",    std::to_string(ranks_)};
  arguments.insert(arguments.end(), program.begin(), program.end());
  std::vector<std::string> settings(kMpiSettings.begin(), kMpiSettings.end());
  // Jobs that start together would race to make the usual one.
  settings.push_back("OMPI_MCA_orte_tmpdir_base=" + session_.emplace().path);
  start(std::move(arguments), settings);
}

// mpirun passes its standard input on to the first rank.
void Launcher::start(std::vector<std::string> arguments, const std::vector<std::string>& settings) {
  child_.emplace(
      ChildProcess::Command{std::move(arguments), child_environment(settings),
                            rendezvous_->ticket() + "\n"},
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
  const int rank = place ? place->rank : 0;
  std::string ticket;
  if (rank == 0) {
    require(isatty(STDIN_FILENO) == 0, "this program is for the engine or mpirun to start");
    std::getline(std::cin, ticket);
  }
  return {place ? broadcast_ticket(ticket) : ticket, rank};
}

}  // namespace tokenmill
