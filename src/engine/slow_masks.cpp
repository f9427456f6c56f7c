#include "engine/slow_masks.h"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>

#include "device/thread_pool.h"

namespace tokenmill {
namespace {

// A JSON mask over 128,000 tokens takes 0.1 ms on average and over 1 ms at worst, so one thread
// keeps up with a GPU's step only for about 30 sequences.
constexpr int kMostMaskThreads = 8;
// What a choice may take of a step. A request's choices together get four times that of each
// thread.
constexpr std::chrono::nanoseconds kMaskAllowance = std::chrono::milliseconds(1);
constexpr int kAllowancesPerThread = 4;
// Masks go to the background when their excess adds up to this, and return once it is paid off.
constexpr std::chrono::nanoseconds kMostMaskDebt = std::chrono::milliseconds(20);
constexpr int kBackgroundNiceness = 10;

}  // namespace

void fill_mask(Constraint& constraint, std::span<std::uint32_t> mask, int vocab) {
  std::ranges::fill(mask, 0);
  mask = mask.first(ceil_div(vocab, 32));
  constraint.allow(mask);
  if (vocab % 32 != 0) mask.back() &= (1U << vocab % 32) - 1;
}

SlowMasks::SlowMasks(Scheduler& scheduler, int vocab, std::function<void()> wake)
    : scheduler_(scheduler),
      vocab_(vocab),
      threads_(std::min(ThreadPool::available_cores(), kMostMaskThreads)),
      wake_(std::move(wake)),
      makers_(threads_) {}

void SlowMasks::charge(Sequence& sequence, std::chrono::nanoseconds time, int ticket) {
  if (sequence.status == Sequence::Status::kEnded) return;
  const int width = std::max(sequence.state->open / (kAllowancesPerThread * threads_), 1);
  // One mask alone moves nothing: the system may only have paused its thread.
  const std::chrono::nanoseconds excess =
      std::min(time * width - kMaskAllowance, kMostMaskDebt / 2);
  sequence.mask_debt = std::clamp(sequence.mask_debt + excess, {}, kMostMaskDebt);
  sequence.slow_masks =
      sequence.slow_masks ? sequence.mask_debt.count() > 0 : sequence.mask_debt == kMostMaskDebt;
  if (sequence.slow_masks) due_[ticket].emplace_back(sequence.state->id, sequence.news.index);
}

void SlowMasks::take(Sequence& sequence, std::span<std::uint32_t> mask, int ticket) {
  const std::shared_ptr<BackgroundMask> next = std::move(sequence.next_mask);
  sequence.constraint = std::move(next->constraint);
  // Taken out, so that the thread which reads the error is the one that frees it.
  if (next->error) std::rethrow_exception(std::exchange(next->error, {}));
  std::ranges::copy(next->mask, mask.begin());
  charge(sequence, next->time, ticket);
}

void SlowMasks::start(int ticket) {
  for (const auto& [request, choice] : std::exchange(due_[ticket], {})) {
    Sequence* sequence = scheduler_.open_sequence(request, choice);
    if (sequence == nullptr) continue;
    const auto next = sequence->next_mask = std::make_shared<BackgroundMask>();
    next->constraint = std::move(sequence->constraint);
    next->vocab = sequence->state->vocab;
    const int known = sequence->state->prompt_length() + sequence->constrained;
    next->tokens.assign(sequence->tokens.begin() + known, sequence->tokens.end());
    sequence->constrained += static_cast<int>(next->tokens.size());
    makers_.post([this, wanted = std::weak_ptr(next)] {
      if (const auto mask = wanted.lock()) make(*mask);  // unless its request has gone
    });
  }
}

void SlowMasks::make(BackgroundMask& next) const {
  setpriority(PRIO_PROCESS, gettid(), kBackgroundNiceness);  // a hint: steps get the cores first
  const TimePoint start = std::chrono::steady_clock::now();
  try {
    for (const Token token : next.tokens) next.constraint->advance(token);
    next.mask.resize(ceil_div(vocab_, 32));
    fill_mask(*next.constraint, next.mask, next.vocab);
  } catch (...) {
    next.error = std::current_exception();
  }
  next.time = std::chrono::steady_clock::now() - start;
  next.ready = true;
  wake_();
}

}  // namespace tokenmill
