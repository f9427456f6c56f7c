#pragma once

#include "kernels/common/token_log.h"
#include "layers/residual.h"

namespace tokenmill {

// The declared output of `EngineConfig::record_layers`. Row 0 of a token's entry is the residual
// that enters the first layer, and row i + 1 is what leaves layer i.
class LayerLog {
 public:
  LayerLog() = default;
  // `range` is its part of the entries of `outputs`, which has been placed.
  LayerLog(const OutputLayout& outputs, ByteRange range, int hidden, DType dtype);

  bool present() const { return log_.present(); }
  // The part of an entry that this stage writes.
  ByteRange written(const Placement& placement, int layers) const;
  // Does nothing unless it is present.
  void write(Step& step, const Residual& x, int row) const;

 private:
  TokenLog log_{};
  int offset_ = 0;
  int hidden_ = 0;
  int row_bytes_ = 0;
  DType dtype_ = DType::kBF16;
};

}  // namespace tokenmill
