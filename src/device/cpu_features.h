#pragma once

namespace tokenmill {

enum class CpuLevel { kGeneric, kAvx2, kAvx512 };  // kAvx2 includes FMA and F16C

// The best level that this processor has, lowered to TOKENMILL_CPU_LEVEL (generic, avx2 or avx512)
// if that is set.
CpuLevel cpu_level();
const char* name_of(CpuLevel level);

}  // namespace tokenmill
