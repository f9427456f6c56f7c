#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <optional>

namespace tokenmill {

// When more requests are open than the cache can hold, prompts that are read as fast as possible
// come in waves: steps of nothing but prompts, then steps that only decode. Spread evenly, they
// share each read of the weights with the decoding rows, and a GPU under a power limit alternates
// between arithmetic and memory within each layer. This gives the size of those even steps.
class Pace {
 public:
  // Steps have a multiple of `unit` rows; 0 sets no pace. The cache holds `tokens` of `slots`
  // sequences.
  Pace(int unit, std::int64_t tokens, int slots)
      : unit_(unit), tokens_(static_cast<double>(tokens)), slots_(slots) {}

  // `output` is the most that the request may generate.
  void add_request(int prompt, int output) {
    seen_ = std::min(seen_ + 1, kRemembered);
    prompt_ += (prompt - prompt_) / seen_;
    output_ += (std::max(output, 1) - output_) / seen_;
  }

  // Chat clients seldom state a limit, so most replies use a small part of what they are allowed.
  void add_reply(int generated, int allowed) {
    ended_ = std::min(ended_ + 1, kRemembered);
    generated_ += (generated - generated_) / ended_;
    allowed_ += (std::max(allowed, 1) - allowed_) / ended_;
  }

  // The rows to give to prompts, in a step that already has `generating`.
  std::optional<int> prompt_rows(std::int64_t open_requests, int generating) const {
    if (unit_ == 0 || seen_ == 0) return std::nullopt;
    const double output = std::max(output_ * (generated_ / allowed_), 1.0);
    const double running = tokens_ / (prompt_ + output / 2);
    if (running >= slots_ || static_cast<double>(open_requests) <= running) return std::nullopt;
    const double rows = std::min(running * (1 + prompt_ / output), 1e9);
    const int even = std::max(static_cast<int>(std::lround(rows / unit_)), 1) * unit_;
    return std::max(even - generating, std::max(unit_ / 8, 1));
  }

 private:
  static constexpr int kRemembered = 256;  // requests, roughly

  int unit_;
  double tokens_;
  int slots_;
  int seen_ = 0;
  int ended_ = 0;
  double prompt_ = 0;  // means
  double output_ = 0;
  double generated_ = 1;  // of the replies that have ended
  double allowed_ = 1;
};

}  // namespace tokenmill
