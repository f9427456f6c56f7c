#pragma once

#include <string>
#include <string_view>

namespace tokenmill {

// Checkpoints and transformers' classes disagree on what the root of a text model is called, and
// version 5 renames some modules as it loads them. This is the same for either name of a module, or
// of a tensor.
std::string common_module_name(std::string module);

// Whether it belongs to an encoder of images or sound, or to what joins that to the text model.
bool is_of_tower(std::string_view name);

}  // namespace tokenmill
