#pragma once

namespace tokenmill {

// The one decision on whether host memory is pinned. It is not under confidential compute, which
// NVML reports, or when TOKENMILL_NO_PINNED_MEMORY=1 asks for the same behaviour.
bool should_pin_host_memory();

}  // namespace tokenmill
