#pragma once

namespace tokenmill {

// An NVTX range, for Nsight. It costs next to nothing without a profiler, and nothing without CUDA.
class TraceRange {
 public:
  explicit TraceRange(const char* name);
  TraceRange(const TraceRange&) = delete;
  ~TraceRange();
};

}  // namespace tokenmill
