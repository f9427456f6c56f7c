#pragma once

#include <optional>
#include <string>

// In a job that mpirun has started, OpenMPI hands the ranks their ticket. It is loaded for that
// alone: a receive that waits in it spins on a core, and does not return when its peer dies.

namespace tokenmill {

struct MpiPlace {
  int rank = 0;
  int size = 1;
  bool is_local = true;  // all of them are on this machine
};

// None unless mpirun has started this process. It only reads the environment.
std::optional<MpiPlace> mpi_place();

// All of mpirun's processes call it, once, and get the first one's ticket.
std::string broadcast_ticket(const std::string& ticket);

}  // namespace tokenmill
