#include "device/trace.h"

#ifdef TOKENMILL_CUDA
#include <nvtx3/nvToolsExt.h>
#endif

namespace tokenmill {

TraceRange::TraceRange([[maybe_unused]] const char* name) {
#ifdef TOKENMILL_CUDA
  nvtxRangePushA(name);
#endif
}

TraceRange::~TraceRange() {  // NOLINT(modernize-use-equals-default): it has a body under CUDA
#ifdef TOKENMILL_CUDA
  nvtxRangePop();
#endif
}

}  // namespace tokenmill
