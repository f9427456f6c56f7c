#pragma once

#include "checkpoint/model_config.h"

namespace tokenmill {

// Whether it is known never to change what a text model computes, as a dropout rate is.
bool is_outside_equations(const std::string& key);

// The config's other keys that have a value, and that nothing has asked for so far.
std::vector<std::string> unread_keys(const ModelConfig& config);

}  // namespace tokenmill
