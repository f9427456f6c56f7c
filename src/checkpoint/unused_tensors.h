#pragma once

#include <set>
#include <string>

#include "checkpoint/safetensors.h"

namespace tokenmill {

// Throws `CheckpointError` if the config leaves out weights of the decoder's layers, because the
// model would then not be the one that was trained. Other tensors that are not in `used`, such as
// a vision tower's, are only logged. With `cut_short`, the caller has asked for fewer layers.
void check_unused_tensors(const TensorIndex& tensors, const std::set<std::string>& used,
                          bool cut_short);

}  // namespace tokenmill
