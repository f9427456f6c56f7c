#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

// A segment is a range of a prompt whose rows replace the embeddings of its tokens.

namespace tokenmill {

enum class SegmentKind : std::uint8_t {
  /// Rows that stand for text, as transformers' `inputs_embeds` do: a prompt table, for instance.
  /// [tokens, `EngineInfo::embedding_width`]
  kEmbeddings,
  /// What the model's tower gives for an image or a video. [tokens, `TowerInfo::width`]
  kFeatures,
  /// What the tower reads. [patches, `TowerInfo::patch_values`]
  kPatches,
  /// A resized image or video, of which the device makes the patches. See `Pixels`.
  kPixels,
};

/// The extent of an image or a video in patches, as in transformers' `image_grid_thw`.
struct PatchGrid {
  int frames = 1;
  int rows = 0;
  int columns = 0;

  std::int64_t patches() const { return std::int64_t{frames} * rows * columns; }
};

struct Pixels {
  /// RGB, [pictures, grid.rows * `TowerInfo::patch_side`, grid.columns * `patch_side`, 3]. Each
  /// frame of the grid takes `TowerInfo::patch_depth` pictures. The last may have fewer, and then
  /// its last picture is repeated: so a still image is one picture.
  std::vector<std::uint8_t> bytes{};
  /// By channel. The tower reads byte * scale + shift.
  std::array<float, 3> scale{1, 1, 1};
  std::array<float, 3> shift{};
};

/// Requests may share one. It must not change while any of them is open.
struct SegmentContent {
  SegmentKind kind = SegmentKind::kEmbeddings;
  std::vector<float> values{};  ///< Row by row.
  PatchGrid grid{};             ///< Of patches, or of those that features were made from.
  float frame_step = 1;         ///< With M-RoPE, the positions from one frame to the next.
  /// If set, the caches take this in place of the values' SHA-256. Under one cache salt, contents
  /// with the same digest must have the same values.
  std::string digest{};
  Pixels pixels{};  ///< For `kPixels`, in place of `values`.

  bool needs_tower() const { return kind == SegmentKind::kPatches || kind == SegmentKind::kPixels; }
};

struct InputSegment {
  /// Prompt positions [begin, end). The tokens there may be any of the vocabulary's. Penalties and
  /// drafters still see them.
  int begin = 0;
  int end = 0;
  std::shared_ptr<const SegmentContent> content{};
};

/// A model's vision tower, with its projector.
struct TowerInfo {
  int patch_values = 0;  ///< In one patch.
  int merge = 1;         ///< A square of this many patches a side becomes one token.
  int side = 0;          ///< If positive, every grid is one frame of this many patches a side.
  int max_tokens = 0;    ///< Of one segment.
  /// Of a token's features: its embedding, and with DeepStack one more such part for each of the
  /// first layers, which is added after that layer.
  int width = 0;
  int patch_side = 0;   ///< In pixels.
  int patch_depth = 1;  ///< The pictures of a video that one patch spans.

  std::int64_t tokens(const PatchGrid& grid) const { return grid.patches() / merge / merge; }
};

}  // namespace tokenmill
