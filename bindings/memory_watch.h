#pragma once

#include <malloc.h>
#include <sys/resource.h>

#include <atomic>
#include <chrono>

#include "base/error.h"
#include "device/control_group.h"

namespace tokenmill::bindings {

// llguidance aborts the process when an allocation fails, and one short pattern can take 100 MB for
// each choice. It does not say what it holds, but growing takes time. So after every few
// milliseconds of slow calls into one grammar, the next call needs memory to spare, or throws.
class MemoryWatch {
 public:
  // From any thread.
  template <class Call>
  auto run(const Call& call) {
    if (unchecked_.load() >= kCheckInterval.count()) {
      require<Error>(has_spare_memory(),
                     "its grammar is costly, and less than {} of memory is left",
                     byte_size(kLeastSpareBytes));
      unchecked_ = 0;
    }
    const auto start = std::chrono::steady_clock::now();
    const auto result = call();
    const std::chrono::nanoseconds time = std::chrono::steady_clock::now() - start;
    if (time > kQuickCall) unchecked_ += time.count();
    return result;
  }

 private:
  static constexpr std::chrono::nanoseconds kQuickCall = std::chrono::microseconds(250);
  static constexpr std::chrono::nanoseconds kCheckInterval = std::chrono::milliseconds(10);
  static constexpr std::int64_t kLeastSpareBytes = std::int64_t{128} << 20;

  static bool has_spare_memory() {
    if (spare_bytes() >= kLeastSpareBytes) return true;
    malloc_trim(0);  // what ended requests have freed
    return spare_bytes() >= kLeastSpareBytes;
  }

  static std::int64_t spare_bytes() {
    constexpr std::int64_t kPlenty = std::int64_t{1} << 50;
    std::int64_t spare = read_counter("/proc/meminfo", "MemAvailable:").value_or(kPlenty) * 1024;
    spare = std::min(spare, control_group_free_bytes().value_or(spare));
    for (const auto& [kind, key] : {std::pair{RLIMIT_DATA, "VmData:"}, {RLIMIT_AS, "VmSize:"}}) {
      rlimit limit{};
      if (getrlimit(kind, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) continue;
      const std::int64_t used = read_counter("/proc/self/status", key).value_or(0) * 1024;
      spare = std::min(spare, static_cast<std::int64_t>(limit.rlim_cur) - used);
    }
    return spare;
  }

  std::atomic<std::int64_t> unchecked_ = 0;  // nanoseconds
};

}  // namespace tokenmill::bindings
