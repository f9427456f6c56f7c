#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <vector>

#include "device/device.h"
#include "kernels/pointwise/pointwise.h"

namespace tokenmill {

constexpr int kTimedLayers = 4;

// Memory for one case, and its clock.
class Rig {
 public:
  explicit Rig(Device& device) : device_(device), stream_(device.make_stream()) {}

  Stream& stream() const { return *stream_; }
  void* bytes(std::int64_t count) {
    return buffers_.emplace_back(device_.allocate(count, "the benchmark")).data();
  }
  Matrix random(std::int64_t rows, std::int64_t cols, DType dtype, float deviation = 1) {
    const Matrix matrix{bytes(rows * cols * size_of(dtype)), dtype, rows, cols};
    run(FillRandom{matrix, buffers_.size(), 0, deviation * std::sqrt(3.0F)}, stream());
    return matrix;
  }
  // FP8 values fill their range, and `headroom` multiplies their scales.
  Operand operand(std::int64_t rows, std::int64_t cols, Scaling scaling, float deviation,
                  float headroom = 1) {
    if (scaling == Scaling::kNone) return {random(rows, cols, DType::kBF16, deviation)};
    const float stored = kFp8Max / std::sqrt(3.0F);
    return {random(rows, cols, DType::kFp8, stored), scaling,
            upload(std::vector(scale_count(scaling, rows, cols), headroom * deviation / stored))};
  }
  template <class T>
  T* upload(const std::vector<T>& values) {
    void* memory = bytes(values.size() * sizeof(T));
    stream_->copy(memory, values.data(), values.size() * sizeof(T));
    stream_->synchronize();
    return static_cast<T*>(memory);
  }

  // The median over replays, per layer.
  double seconds(const std::function<void(int)>& layer) {
    constexpr int kRounds = 4;
    layer(0);
    const auto graph = stream_->capture([&] {
      for (int index = 0; index < kRounds * kTimedLayers; ++index) layer(index % kTimedLayers);
    });
    std::vector<std::unique_ptr<Event>> events(6);
    for (auto& event : events) event = device_.make_event(true);
    for (auto& event : events) {
      stream_->replay(*graph);
      stream_->record(*event);
    }
    stream_->synchronize();
    std::vector<double> times;
    for (std::size_t i = 1; i < events.size(); ++i) {
      times.push_back(events[i]->seconds_since(*events[i - 1]));
    }
    std::ranges::sort(times);
    return times[times.size() / 2] / (kRounds * kTimedLayers);
  }

 private:
  Device& device_;
  std::vector<Buffer> buffers_;
  std::unique_ptr<Stream> stream_;
};

}  // namespace tokenmill
