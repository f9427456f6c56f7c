#include "scheduler/policies/pacing.h"

#include <algorithm>
#include <cmath>

namespace tokenmill {
namespace {

constexpr int kRemembered = 256;     // requests, roughly
constexpr double kLeastGap = 0.026;  // seconds; no reader sees a shorter one
constexpr double kDecodingSteps = 4;

// One slow step, such as one that captured a graph, counts as no more than twice the mean.
void follow_time(double& mean, double sample, double weight) {
  mean = mean == 0 ? sample : mean + weight * (std::min(sample, 2 * mean) - mean);
}

}  // namespace

std::optional<int> Pacing::rows_under_load(std::int64_t open_requests, int generating) const {
  if (unit_ == 0 || seen_ == 0) return std::nullopt;
  const double output = std::max(output_ * (generated_ / allowed_), 1.0);
  const double running = tokens_ / (prompt_ + output / 2);
  if (running >= slots_ || static_cast<double>(open_requests) <= running) return std::nullopt;
  const double rows = std::min(running * (1 + prompt_ / output), 1e9);
  const int even = std::max(static_cast<int>(std::lround(rows / unit_)), 1) * unit_;
  return std::max(even - generating, std::max(unit_ / 8, 1));
}

std::optional<int> Pacing::rows_beside_streams(int generating) const {
  if (unit_ == 0) return std::nullopt;
  if (per_row_ == 0) return 2 * unit_;
  const double seconds = std::max(kLeastGap, kDecodingSteps * decoding_) - decoding_ / 2;
  const int rows = generating + static_cast<int>(std::min(seconds / per_row_, 1e9));
  return std::max(rows - rows % std::max(unit_ / 2, 1) - generating, unit_);
}

void Pacing::add_request(int prompt, int output) {
  seen_ = std::min(seen_ + 1, kRemembered);
  prompt_ += (prompt - prompt_) / seen_;
  output_ += (std::max(output, 1) - output_) / seen_;
}

void Pacing::add_reply(int generated, int allowed) {
  ended_ = std::min(ended_ + 1, kRemembered);
  generated_ += (generated - generated_) / ended_;
  allowed_ += (std::max(allowed, 1) - allowed_) / ended_;
}

void Pacing::committed(const StepPlan& plan, TimePoint now) {
  const double took =
      std::chrono::duration<double>(now - std::max(starts_.front(), last_end_)).count();
  starts_.pop_front();
  last_end_ = now;
  int prompt_rows = 0;
  for (const Span& span : plan.spans) {
    if (span.start != Span::kOnDevice) prompt_rows += span.tokens;
  }
  if (prompt_rows == 0 && !plan.spans.empty()) {
    follow_time(decoding_, took, 0.1);
  } else if (prompt_rows >= unit_ && unit_ > 0) {
    // The rows of prompts hide part of the time that decoding waits for memory.
    follow_time(per_row_, std::max(took - decoding_ / 2, took / 2) / prompt_rows, 0.4);
  }
}

}  // namespace tokenmill
