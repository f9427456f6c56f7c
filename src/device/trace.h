#pragma once

#ifdef TOKENMILL_CUDA
#include <nvtx3/nvToolsExt.h>
#endif

namespace tokenmill {

// An NVTX range, for Nsight. It costs next to nothing without a profiler, and nothing without CUDA.
class TraceRange {
 public:
#ifdef TOKENMILL_CUDA
  explicit TraceRange(const char* name) { nvtxRangePushA(name); }
  ~TraceRange() { nvtxRangePop(); }
#else
  explicit TraceRange(const char* /*name*/) {}
#endif
  TraceRange(const TraceRange&) = delete;
};

}  // namespace tokenmill
