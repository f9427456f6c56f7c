#include "parallel/launch/mpi.h"

#include <array>
#include <atomic>
#include <cstdlib>

#include "parallel/library.h"

namespace tokenmill {

std::optional<MpiPlace> mpi_place() {
  const auto number = [](const char* name) {
    const char* value = std::getenv(name);
    return value != nullptr ? static_cast<int>(std::strtol(value, nullptr, 10)) : 0;
  };
  const int size = number("OMPI_COMM_WORLD_SIZE");
  if (size < 2) return std::nullopt;
  return MpiPlace{number("OMPI_COMM_WORLD_RANK"), size,
                  number("OMPI_COMM_WORLD_LOCAL_SIZE") == size};
}

// Declared as OpenMPI 3 to 5 have them, where a handle is the address of an exported object.
std::string broadcast_ticket(const std::string& ticket) {
  static std::atomic<bool> used = false;
  require(!used.exchange(true), "mpirun's processes serve one engine, and have served it");
  // Global, for its plug-ins.
  const LoadedLibrary mpi({"libmpi.so.40"}, RTLD_NOW | RTLD_GLOBAL,
                          "install OpenMPI, or add its folder to LD_LIBRARY_PATH");
  const auto call = [&]<class... Args>(const char* name, Args... args) {
    const int status = mpi.find<int(Args...)>(name)(args...);
    require<Error>(status == 0, "{} failed with error {}", name, status);
  };
  int started = 0;  // by the program, which then ends it too
  call("MPI_Initialized", &started);
  if (started == 0) call("MPI_Init", static_cast<void*>(nullptr), static_cast<void*>(nullptr));
  std::array<char, 512> shared{};
  ticket.copy(shared.data(), shared.size() - 1);
  call("MPI_Bcast", shared.data(), static_cast<int>(shared.size()), mpi.find<void>("ompi_mpi_byte"),
       /*root=*/0, mpi.find<void>("ompi_mpi_comm_world"));
  if (started == 0) call("MPI_Finalize");
  return shared.data();
}

}  // namespace tokenmill
