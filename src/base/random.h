#pragma once

#include <cstdint>
#include <random>

namespace tokenmill {

// From the system each time: a generator's state would be the same in all children of a fork.
inline std::uint64_t random_bits() {
  thread_local std::random_device entropy;
  return std::uniform_int_distribution<std::uint64_t>()(entropy);
}

}  // namespace tokenmill
