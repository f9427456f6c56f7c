#include "layers/attention/rotary.h"

#include "base/format.h"
#include "kernels/attention/rope.h"

namespace tokenmill {

Rotary::Rotary(const Scope& scope, const RopeSpec& spec)
    : rotated_(2 * std::ssize(spec.frequencies)), factor_(spec.factor) {
  std::string key = text("rope {} ", factor_);
  key.append(reinterpret_cast<const char*>(spec.frequencies.data()), rotated_ / 2 * sizeof(float));
  frequencies_ =
      scope.shared(key, [&] { return scope.context().weights.upload(spec.frequencies); });
}

Matrix Rotary::angles(Step& step) const {
  Matrix angles{nullptr, DType::kF32, step.batch().rows, rotated_};
  angles.data = step.once(frequencies_, [&] {
    angles.data = step.keep_bytes(angles.bytes());
    step.run(RopeAngles{
        .batch = step.batch(), .frequencies = frequencies_, .factor = factor_, .out = angles});
    return angles.data;
  });
  return angles;
}

}  // namespace tokenmill
