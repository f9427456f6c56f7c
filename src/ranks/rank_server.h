#pragma once

#include "ranks/ranks.h"

namespace tokenmill {

struct RankOptions {
  std::optional<int> gpu{};  // as for `serve_rank`
  // Otherwise it is a thread of a test, on the CPU, and returns after a fault.
  bool owns_process = true;
  TestHooks hooks{};
};

// A rank's whole life: it meets the engine, starts up as it is told, and serves steps.
void run_rank(const std::string& ticket, int rank, const RankOptions& options);

}  // namespace tokenmill
