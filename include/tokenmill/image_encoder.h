#pragma once

#include <memory>
#include <vector>

#include "tokenmill/config.h"
#include "tokenmill/export.h"
#include "tokenmill/segments.h"

namespace tokenmill {

/// A model's vision tower without its language model. Any thread may call it, and calls take turns.
class TOKENMILL_API ImageEncoder {
 public:
  /// Reads `model`, `config_overrides`, `device`, `dtype`, `load_format`, `cpu_threads`,
  /// `deterministic`, `max_seq_len` and `max_image_tokens`. Throws `CheckpointError` if the model
  /// has no tower.
  explicit ImageEncoder(const EngineConfig& config);
  ImageEncoder(const ImageEncoder&) = delete;
  ~ImageEncoder();

  const TowerInfo& info() const;
  /// From content of `SegmentKind::kPixels` or `kPatches` to the values of `kFeatures`.
  std::vector<float> encode(const SegmentContent& image);

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace tokenmill
