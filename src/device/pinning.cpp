#include "device/pinning.h"

#include "base/log.h"

namespace tokenmill {

bool should_pin_host_memory() { return !environment_flag("TOKENMILL_NO_PINNED_MEMORY"); }

}  // namespace tokenmill
