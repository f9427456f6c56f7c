#include "layers/attention/rotary.h"

#include "base/error.h"
#include "kernels/attention/rope.h"

namespace tokenmill {

Rotary::Rotary(const Scope& scope, const RopeSpec& spec)
    : rotated_(2 * std::ssize(spec.frequencies)), factor_(spec.factor) {
  std::vector<float> all = spec.frequencies;
  if (const std::optional<LongRopeSpec>& longer = spec.when_long) {
    int& short_context = scope.context().short_context;
    require(short_context == 0 || short_context == longer->short_context,
            "{}: LongRoPE must have one original length in all layers", scope.path());
    short_context = longer->short_context;
    long_factor_ = longer->factor;
    all.insert(all.end(), longer->frequencies.begin(), longer->frequencies.end());
  }
  const std::int64_t first_axis = std::ssize(all);
  for (const int axis : spec.axes) all.push_back(static_cast<float>(axis));
  std::string key = text("rope {} {} {} ", factor_, long_factor_.value_or(0), first_axis);
  key.append(reinterpret_cast<const char*>(all.data()), all.size() * sizeof(float));
  frequencies_ = scope.shared(key, [&] { return scope.context().weights.upload(all); });
  if (!spec.axes.empty() && frequencies_ != nullptr) axes_ = frequencies_ + first_axis;
}

Matrix Rotary::angles(Step& step) const {
  Matrix angles{nullptr, DType::kF32, step.batch().rows, rotated_};
  angles.data = step.once(frequencies_, [&] {
    angles.data = step.keep_bytes(angles.bytes());
    step.run(RopeAngles{.batch = step.batch(),
                        .frequencies = frequencies_,
                        .factor = factor_,
                        .out = angles,
                        .long_frequencies = long_factor_ ? frequencies_ + rotated_ / 2 : nullptr,
                        .long_factor = long_factor_.value_or(1),
                        .axes = axes_});
    return angles.data;
  });
  return angles;
}

}  // namespace tokenmill
