#pragma once

#include "checkpoint/model_config.h"

namespace tokenmill {

// The config's keys that have a value and that nothing has asked for so far, less those that never
// change what a text model computes, such as dropout rates and the ids of special tokens.
std::vector<std::string> unread_keys(const ModelConfig& config);

}  // namespace tokenmill
