#pragma once

#include "checkpoint/safetensors.h"

namespace tokenmill {

// The tensors of a state dict that torch.save wrote as a zip archive. Its pickle is read as data:
// nothing that it names is run, and anything but a dictionary of dense tensors is refused.
TensorIndex read_torch_file(const std::string& path);

}  // namespace tokenmill
