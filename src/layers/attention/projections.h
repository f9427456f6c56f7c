#pragma once

#include "layers/attention/attention_spec.h"

// Where a rank finds attention's projections in the checkpoint.

namespace tokenmill {

// In the order of this rank's heads. Those that the layer lacks are empty.
struct QkvParts {
  std::vector<LinearPart> queries;
  std::vector<LinearPart> keys;
  std::vector<LinearPart> values;
  std::vector<LinearPart> gates;  // that are stored among the queries
};

// `scope` is attention's own module.
QkvParts qkv_parts(const Scope& scope, const AttentionSpec& spec);
// All of those, in turn.
LinearSpec qkv_projection(const Scope& scope, const AttentionSpec& spec);
LinearSpec gate_projection(const Scope& scope, const AttentionSpec& spec,
                           const OutputGateSpec& gate);
LinearSpec output_projection(const Scope& scope, const AttentionSpec& spec);

}  // namespace tokenmill
