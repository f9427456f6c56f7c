#pragma once

#include "checkpoint/model_config.h"
#include "layers/block.h"

// A vision tower as data. Its layers are those of any model, with `EncoderAttentionSpec`.

namespace tokenmill {

// A matrix product that makes a row of each patch.
struct PatchEmbeddingSpec {
  std::string name{};
  Shape shape{};  // of a patch, as the stored weight has it after its first dimension
  int side = 0;   // in pixels
  int depth = 1;  // pictures of a video
  bool bias = false;
  bool channels_last = false;  // a patch's values are by row, column and channel
  bool in_squares = false;     // patches arrive square by square of `merge`, and not row by row
};

// A learned table, whose rows are added to the patches'.
struct PositionTableSpec {
  enum Kind : std::uint8_t {
    kNone,
    kFixed,      // [class tokens + side * side]; a frame must have that side
    kStretched,  // [side * side], bilinear from corner to corner of the frame
    kCropped,    // [1, side * side], bilinear over a square of which the frame is the top left
    kPerAxis,    // [2, side]: one for the column, plus one for the row
  };

  Kind kind = kNone;
  std::string tensor{};
  int side = 0;
};

// RoPE by a patch's row for half of a head's pairs, and by its column for the others.
struct GridRopeSpec {
  std::vector<float> frequencies{};  // of one axis; none is no RoPE
  // Each half of a head is rotated as a head by itself, and the column's comes first.
  bool split = false;
};

// Merges each square of patches, and brings it to the language model's width. Its members apply in
// their order, and their names are relative to `name`.
struct ProjectorSpec {
  std::string name{};  // whole
  int layers = 0;      // it reads the stream after so many
  std::optional<NormSpec> patch_norm{};
  // If positive, a square's patches are summed and multiplied by this. Otherwise they are
  // concatenated.
  float pooling_factor = 0;
  // Two tensors under the tower's root, or empty: (x - shift) * scale.
  std::string shift{};
  std::string scale{};
  std::optional<NormSpec> norm{};
  std::string inner{};  // a linear layer before the activation; empty is neither
  int inner_width = 0;
  Activation activation{};
  std::string output{};  // the last linear layer
  bool bias = false;
  bool bare_output = false;  // that names a tensor, [inputs, outputs]
};

struct TowerSpec {
  std::string root{};  // whole; the names below are relative to it
  int hidden = 0;
  int merge = 1;       // see `TowerInfo`
  int max_tokens = 0;  // if the family has a limit that its positions do not set
  PatchEmbeddingSpec patches{};
  std::string class_token{};  // a tensor, [hidden], that leads the patches through the layers
  int class_rows = 0;         // if positive, it is [class_rows, hidden] instead
  PositionTableSpec positions{};
  std::optional<NormSpec> first_norm{};
  GridRopeSpec rope{};
  std::string layers_name{};
  std::vector<LayerSpec> layers{};
  bool optional_scales = false;  // a layer scale that is not stored is all 1
  bool clamped_linears = false;  // of the layers: see `BuildContext`
  // Layers for which `windowed` holds attend within squares of `window` tokens a side.
  int window = 0;
  std::vector<bool> windowed{};
  std::optional<NormSpec> last_norm{};      // before each projector
  std::vector<ProjectorSpec> projectors{};  // one for each part of `TowerInfo::width`

  int class_tokens() const { return class_token.empty() ? 0 : std::max(class_rows, 1); }
};

// Unset if the family has none that tokenmill knows, or the config states none. Throws
// `CheckpointError` for one that cannot run.
std::optional<TowerSpec> describe_tower(const ModelConfig& config);

}  // namespace tokenmill
