#pragma once

#include <algorithm>
#include <chrono>
#include <deque>
#include <optional>

#include "plan/plan.h"

namespace tokenmill {

// Keeps a burst of prompts from stalling the streams that share its steps. From the times of recent
// steps it finds how many rows fit in a gap of a few decoding steps. So a model whose steps cost
// much whatever their rows, as with experts, keeps large ones.
class GapBound {
 public:
  using Time = std::chrono::steady_clock::time_point;

  // Steps have at least `unit` rows for prompts; 0 sets no bound.
  explicit GapBound(int unit) : unit_(unit) {}

  // For each plan that will be committed, and in the same order.
  void planned(Time now) { starts_.push_back(now); }
  void committed(const StepPlan& plan, Time now) {
    const std::chrono::duration<double> took = now - std::max(starts_.front(), last_end_);
    starts_.pop_front();
    last_end_ = now;
    int prompt_rows = 0;
    for (const Span& span : plan.spans) {
      if (span.start != Span::kOnDevice) prompt_rows += span.tokens;
    }
    if (prompt_rows == 0 && !plan.spans.empty()) {
      follow(decoding_, took.count(), 0.1);
    } else if (prompt_rows >= unit_ && unit_ > 0) {
      // The rows of prompts hide part of the time that decoding waits for memory.
      follow(per_row_, std::max(took.count() - decoding_ / 2, took.count() / 2) / prompt_rows, 0.4);
    }
  }

  // The rows to give to prompts, in a step that already has `generating`, some of them streams.
  std::optional<int> prompt_rows(int generating) const {
    if (unit_ == 0) return std::nullopt;
    if (per_row_ == 0) return 2 * unit_;
    const double seconds = std::max(kLeastGap, kDecodingSteps * decoding_) - decoding_ / 2;
    const int rows = generating + static_cast<int>(std::min(seconds / per_row_, 1e9));
    return std::max(rows - rows % std::max(unit_ / 2, 1) - generating, unit_);
  }

 private:
  static constexpr double kLeastGap = 0.026;  // seconds; no reader sees a shorter one
  static constexpr double kDecodingSteps = 4;

  // One slow step, such as one that captured a graph, counts as no more than twice the mean.
  static void follow(double& mean, double sample, double weight) {
    mean = mean == 0 ? sample : mean + weight * (std::min(sample, 2 * mean) - mean);
  }

  int unit_;
  std::deque<Time> starts_;
  Time last_end_{};
  double decoding_ = 0;  // seconds of a step without prompts
  double per_row_ = 0;   // and of a prompt's row
};

}  // namespace tokenmill
