#pragma once

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <functional>
#include <random>
#include <string>
#include <vector>

#include "device/device.h"
#include "kernels/common/batch.h"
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

  // Per layer: the median of five replays of a graph of `rounds` passes over the layers.
  double seconds(const std::function<void(int)>& layer, int layers = kTimedLayers, int rounds = 4) {
    layer(0);
    const auto graph = stream_->capture([&] {
      for (int index = 0; index < rounds * layers; ++index) layer(index % layers);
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
    return times[times.size() / 2] / (rounds * layers);
  }

 private:
  Device& device_;
  std::vector<Buffer> buffers_;
  std::unique_ptr<Stream> stream_;
};

// `count` spans of `tokens` tokens, which start evenly from `start` to `start + spread`.
struct SpanGroup {
  int count;
  int start;
  int tokens;
  int spread = 0;
};

// A batch over shuffled pages, all but its pool, with the host's copies of its arrays.
struct PagedSpans {
  static constexpr int kPageShift = 6;

  PagedSpans(Rig& rig, const std::vector<SpanGroup>& groups, std::int64_t page_bytes) {
    int pages = 0;
    for (const SpanGroup& group : groups) {
      for (int i = 0; i < group.count; ++i) {
        const int start = group.start + group.spread * i / group.count;
        for (int at = start; at < start + group.tokens; ++at) {
          positions.push_back(at);
          row_spans.push_back(batch.span_count);
          batch.attended_pairs += at + 1;
        }
        spans.push_back({.first_row = batch.rows, .tokens = group.tokens, .start = start});
        spans.back().table[0] = pages;
        pages += ceil_div(start + group.tokens, 1 << kPageShift);
        batch.wide.context += WideSpans::context_of(start, group.tokens);
        batch.rows += group.tokens;
        batch.span_count += 1;
        batch.context_tokens += start + group.tokens;
      }
      batch.max_span_tokens = std::max(batch.max_span_tokens, group.tokens);
      if (group.tokens >= WideSpans::kLeastTokens) batch.wide.longest = group.start + group.tokens;
    }
    for (int page = 0; page < pages; ++page) tables.push_back(page * page_bytes / kStateAlignment);
    std::shuffle(tables.begin(), tables.end(), std::mt19937(pages));
    batch.page_shift = kPageShift;
    batch.pool_bytes = pages * page_bytes;
    batch.spans = rig.upload(spans);
    batch.set_positions(rig.upload(positions));
    batch.row_spans = rig.upload(row_spans);
    batch.page_tables = rig.upload(tables);
  }

  Batch batch;
  std::vector<BatchSpan> spans;
  std::vector<std::int32_t> positions;
  std::vector<std::int32_t> row_spans;
  std::vector<std::uint32_t> tables;
};

using Words = std::vector<std::string>;

// Whether a case's name holds any of the words, if there are any.
inline bool is_chosen(const std::string& name, const Words& words) {
  const auto named = [&](const std::string& word) { return name.find(word) != std::string::npos; };
  return words.empty() || std::ranges::any_of(words, named);
}

// A program's exit status.
inline int run_benchmark(void (*body)(const Words&), int count, char** arguments) try {
  body({arguments + 1, arguments + count});
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}

}  // namespace tokenmill
