#pragma once

#include <deque>
#include <optional>

#include "plan/plan.h"
#include "tokenmill/response.h"

namespace tokenmill {

// Gives prompts smaller prefill chunks than a step could hold, in two cases.
class Pacing {
 public:
  // `unit` is `DeviceProfile::wave_rows`, and 0 turns pacing off. The cache holds `tokens` of
  // `slots` sequences.
  Pacing(int unit, std::int64_t tokens, int slots)
      : unit_(unit), tokens_(static_cast<double>(tokens)), slots_(slots) {}

  // Both give the rows for prompts, in a step that already has `generating`.
  //
  // When more requests are open than the cache can hold, prompts that are read as fast as possible
  // come in waves: steps of nothing but prompts, then steps that only decode. Spread evenly, they
  // share each read of the weights with the decoding rows, and a GPU under a power limit alternates
  // between arithmetic and memory within each layer.
  std::optional<int> rows_under_load(std::int64_t open_requests, int generating) const;
  // A burst of prompts must not stall the streams that share its steps, so they get the rows that
  // fit in a gap of a few decoding steps. A model whose steps cost much whatever their rows, as
  // with experts, keeps large ones.
  std::optional<int> rows_beside_streams(int generating) const;

  // `output` is the most that the request may generate.
  void add_request(int prompt, int output);
  // Chat clients seldom state a limit, so most replies use a small part of what they are allowed.
  void add_reply(int generated, int allowed);
  // For each plan that will be committed, and in the same order.
  void planned(TimePoint now) { starts_.push_back(now); }
  void committed(const StepPlan& plan, TimePoint now);

 private:
  int unit_;
  double tokens_;
  int slots_;
  int seen_ = 0;
  int ended_ = 0;
  double prompt_ = 0;  // means
  double output_ = 0;
  double generated_ = 1;  // of the replies that have ended
  double allowed_ = 1;
  std::deque<TimePoint> starts_;
  TimePoint last_end_{};
  double decoding_ = 0;  // seconds of a step without prompts
  double per_row_ = 0;   // and of a prompt's row
};

}  // namespace tokenmill
