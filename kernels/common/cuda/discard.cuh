#pragma once

#include <cstdint>

namespace tokenmill {

constexpr int kL2LineBytes = 128;

// Gives up a whole line that has been read for the last time, so that L2 need not write it to
// memory. Amid a stream of weights, such a write costs three times what a read does.
__device__ inline void discard_line(const void* line) {
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory");
}

// By a warp, once every read of them has ended: the whole lines among these bytes.
__device__ inline void discard_bytes(const void* first, int bytes) {
  const int skipped = static_cast<int>(-reinterpret_cast<std::uintptr_t>(first) % kL2LineBytes);
  for (int at = skipped + kL2LineBytes * static_cast<int>(threadIdx.x % 32);
       at + kL2LineBytes <= bytes; at += kL2LineBytes * 32) {
    discard_line(static_cast<const char*>(first) + at);
  }
}

}  // namespace tokenmill
