#include "device/cpu_features.h"

#include <cstdlib>
#include <string_view>

#include "base/error.h"

namespace tokenmill {
namespace {

CpuLevel best_cpu_level() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq")) {
    return CpuLevel::kAvx512;
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return CpuLevel::kAvx2;
#endif
  return CpuLevel::kGeneric;
}

CpuLevel chosen_cpu_level() {
  const CpuLevel best = best_cpu_level();
  const char* wanted = std::getenv("TOKENMILL_CPU_LEVEL");
  if (wanted == nullptr || *wanted == '\0') return best;
  for (const CpuLevel level : {CpuLevel::kGeneric, CpuLevel::kAvx2, CpuLevel::kAvx512}) {
    if (std::string_view(wanted) == name_of(level)) return level < best ? level : best;
  }
  fail("TOKENMILL_CPU_LEVEL={} is none of generic, avx2, avx512", wanted);
}

}  // namespace

CpuLevel cpu_level() {
  static const CpuLevel level = chosen_cpu_level();
  return level;
}

const char* name_of(CpuLevel level) {
  if (level == CpuLevel::kAvx512) return "avx512";
  return level == CpuLevel::kAvx2 ? "avx2" : "generic";
}

}  // namespace tokenmill
