#pragma once

#include <array>
#include <cstring>
#include <string_view>

#include "scheduler/request_state.h"

// Ties the outputs that models declare to the public API.

namespace tokenmill {

template <auto kValues>
void append_output(ChoiceOutput& choice, std::span<const std::byte> bytes) {
  auto& values = choice.*kValues;
  const std::size_t before = values.size();
  values.resize(before + bytes.size() / sizeof(values[0]));
  std::memcpy(&values[before], bytes.data(), bytes.size());
}

// Those of the model's outputs that a request asks for.
inline std::vector<WantedOutput> wanted_outputs(const OutputParams& params,
                                                const OutputLayout& layout) {
  struct Row {
    std::string_view name;
    bool OutputParams::*wanted;  // null if the engine's config asks for it
    WantedOutput::Append append;
  };
  static constexpr std::array kRows{
      Row{"routed_experts", &OutputParams::routed_experts,
          append_output<&ChoiceOutput::routed_experts>},
      Row{"layer_outputs", nullptr, append_output<&ChoiceOutput::layer_outputs>}};
  std::vector<WantedOutput> outputs;
  for (const auto& [name, range] : layout.outputs) {
    for (const Row& row : kRows) {
      if (row.name == name && (row.wanted == nullptr || params.*row.wanted))
        outputs.push_back({range, row.append});
    }
  }
  return outputs;
}

}  // namespace tokenmill
