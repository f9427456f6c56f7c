#include "models/layer_log.h"

#include "kernels/step/log_rows.h"

namespace tokenmill {

LayerLog::LayerLog(const OutputLayout& outputs, ByteRange range, int hidden, DType dtype)
    : log_{outputs.state, 4 * outputs.words()},
      offset_(range.offset),
      hidden_(hidden),
      row_bytes_(hidden * static_cast<int>(size_of(dtype))),
      dtype_(dtype) {}

ByteRange LayerLog::written(const Placement& placement, int layers) const {
  const int first = placement.is_first() ? 0 : placement.first_layer(layers) + 1;
  return {offset_ + first * row_bytes_, (placement.end_layer(layers) + 1 - first) * row_bytes_};
}

void LayerLog::write(Step& step, const Residual& x, int row) const {
  if (!present()) return;
  const Step::Frame frame(step);
  const Matrix values = step.scratch(step.batch().rows, hidden_, dtype_);
  x.copy_to(step, values);
  TokenLog log = log_;
  log.state.offset += offset_ + row * row_bytes_;
  step.run(LogRows{step.batch(), values.at<std::byte>(0), row_bytes_, log});
}

}  // namespace tokenmill
