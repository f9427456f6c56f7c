// The host's cost of planning and committing a step of 2,048 requests, with few and with 100,000
// more waiting. Requests are 128 tokens in and 128 out on average, so some start and end each step.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <random>

#include "scheduler/scheduler.h"

namespace tokenmill {
namespace {

constexpr int kVocab = 128256;
constexpr int kSlots = 2048;

class Workload {
 public:
  explicit Workload(int waiting) : waiting_(waiting), layout_(state()) {
    scheduler_ = std::make_unique<Scheduler>(
        layout_, SchedulerSetup{.limits = StepLimits::derive(kVocab, kSlots, 8192, 4096, layout_),
                                .pools = {.device_slabs = 14000}});
  }

  // Returns the seconds in the scheduler.
  double step() {
    for (auto queued = scheduler_->statistics().queued_requests; queued < waiting_; ++queued)
      submit();
    const TimePoint start = std::chrono::steady_clock::now();
    const StepPlan plan = scheduler_->plan(start);
    const TimePoint planned = std::chrono::steady_clock::now();
    results_.resize(plan.totals.result_words);
    for (const Span& span : plan.spans) {
      results_[span.record] = span.sampled;
      if (span.sampled > 0) results_[span.row_record(0, kVocab)] = random_token();
    }
    spans = static_cast<int>(plan.spans.size());
    const TimePoint ran = std::chrono::steady_clock::now();
    scheduler_->commit(plan, results_.data(), ran);
    scheduler_->take_responses();
    return std::chrono::duration<double>(planned - start + (std::chrono::steady_clock::now() - ran))
        .count();
  }

  int spans = 0;

 private:
  static StateLayout state() {
    StateLayout state(64);
    state.declare_paged(65536);  // Llama-3.1-8B in FP8
    return state;
  }
  Token random_token() { return static_cast<Token>(random_() % kVocab); }
  void submit() {
    Request request{.prompt = std::vector<Token>(128),
                    .stop = {.max_tokens = 96 + static_cast<int>(random_() % 65)}};
    std::ranges::generate(request.prompt, [&] { return random_token(); });
    auto state = std::make_unique<RequestState>(std::move(request), 4096);
    state->id = ++last_id_;
    scheduler_->submit(std::move(state));
  }

  int waiting_;
  SlabLayout layout_;
  std::unique_ptr<Scheduler> scheduler_;
  std::vector<std::int32_t> results_;
  std::mt19937 random_{1};
  RequestId last_id_ = 0;
};

}  // namespace
}  // namespace tokenmill

int main() {
  constexpr int kWarmUp = 600;
  constexpr int kBurst = 50;  // the two take turns, so that both meet the same machine
  constexpr std::array kWaiting = {64, 100000};
  std::array workloads{tokenmill::Workload(kWaiting[0]), tokenmill::Workload(kWaiting[1])};
  std::array<std::vector<double>, 2> seconds;
  for (int step = 0; step < 2 * (kWarmUp + 1000); ++step) {
    const int which = step / kBurst % 2;
    const double taken = workloads[which].step();
    if (step >= 2 * kWarmUp) seconds[which].push_back(taken);
  }
  for (int which = 0; which < 2; ++which) {
    std::ranges::sort(seconds[which]);
    std::printf("%6d waiting, %d spans: median %.3f ms, 90th percentile %.3f ms\n", kWaiting[which],
                workloads[which].spans, seconds[which][500] * 1e3, seconds[which][900] * 1e3);
  }
}
