#pragma once

#include <optional>
#include <string>
#include <vector>

#include "checkpoint/transfer.h"
#include "kernels/common/weight.h"

namespace tokenmill {

// What makes a target one projection of all the routed experts that this rank holds.
struct ExpertTarget {
  Slice held{};
  std::string role{};       // "gate_proj", "up_proj" or "down_proj", whatever the checkpoint's name
  std::string parameter{};  // transformers 5's tensor of all experts, such as "gate_up_proj"
  Slice parameter_outputs{};  // the projection's, of one expert's in that tensor
  int parameter_step = 1;     // from one of those to the next
  bool transposed = false;    // these two are as in `StackedLayout`
  bool unmarked = false;
  bool bias = false;
};

// What makes a target an embedding or a head, for whose tokens an adapter may have its own rows.
struct TokenTarget {
  std::int64_t most_added = 0;  // tokens, by an adapter
  std::int64_t added = 0;       // those that follow this rank's: all on the last rank, or else none
  bool tied = false;            // it is a head with the first embedding's weight
  Matrix bias{};                // a head's, of all ranks' tokens; it may be absent
};

// Neighbouring outputs of a layer that come from one stored module, which an adapter may change.
struct AdapterTarget {
  // Such as "model.layers.0.self_attn.q_proj". Of experts it lacks their number, as in
  // "model.layers.0.block_sparse_moe.experts.w1", and the sizes below are those of one.
  std::string module{};
  Slice inputs{};
  std::vector<Slice> outputs{};  // of the module, in the layer's order
  std::int64_t width = 0;        // of those together
  bool embedding = false;        // its inputs are token ids
  bool elsewhere = false;        // on another stage of the pipeline
  Weight weight{};               // the whole layer's, on the device
  std::int64_t first_row = 0;    // of that; of experts, the first's
  std::optional<ExpertTarget> experts{};
  std::optional<TokenTarget> tokens{};
  std::string piece{};  // these two are as in `LinearPart`
  std::vector<Slice> piece_outputs{};
  int padding = 0;  // as in `LinearSpec`

  const Slice& held_tokens() const { return embedding ? inputs : outputs.front(); }
  // What an update has room for, with added tokens.
  std::int64_t input_room() const {
    return inputs.count + padding + (tokens && embedding ? tokens->added : 0);
  }
  std::int64_t output_room() const { return width + (tokens && !embedding ? tokens->added : 0); }
};

}  // namespace tokenmill
