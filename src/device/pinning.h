#pragma once

namespace tokenmill {

// The one decision on whether host memory is pinned. It is not under confidential compute, which
// NVML reports, or when TOKENMILL_NO_PINNED_MEMORY=1 asks for the same behaviour.
bool should_pin_host_memory();

// Asks the NVML at `library`, a name or a path. If it is absent or fails, that is logged and the
// answer is no. `should_pin_host_memory` asks the driver's once per process.
bool confidential_compute_is_on(const char* library);

}  // namespace tokenmill
