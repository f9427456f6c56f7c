#include "engine/engine_core.h"

#include <pthread.h>

#include "base/error.h"
#include "engine/step_loop.h"
#include "engine/thinking_budget.h"

namespace tokenmill {
namespace {

thread_local const EngineCore* running_here = nullptr;

}  // namespace

EngineCore::EngineCore(const EngineConfig& config, const EngineSeams& seams) : mailbox_(config) {
  auto loop = std::make_unique<StepLoop>(config, seams, mailbox_);
  info_ = loop->parts().info;
  limits_ = loop->parts().request_limits;
  thread_ = std::thread([this, loop = std::move(loop)]() mutable {
    running_here = this;
    pthread_setname_np(pthread_self(), "tokenmill");
    loop->run();
    mailbox_.finish();
    loop.reset();  // a dead engine returns its memory too
  });
}

EngineCore::~EngineCore() { shutdown(); }

std::vector<RequestId> EngineCore::submit(std::vector<Request> requests) {
  const TimePoint now = std::chrono::steady_clock::now();
  std::vector<std::unique_ptr<Job>> jobs;
  jobs.reserve(requests.size());
  for (Request& request : requests) {
    std::vector<Token>& end_tokens = request.stop.end_tokens;
    end_tokens.insert(end_tokens.end(), info_.end_tokens.begin(), info_.end_tokens.end());
    try {
      validate(request, limits_);
    } catch (const InvalidArgument& error) {
      if (requests.size() == 1) throw;
      fail("request {}: {}", jobs.size(), error.what());
    }
    enforce_thinking_budget(request);
    jobs.push_back(std::make_unique<Job>(std::move(request), limits_.max_seq_len));
    jobs.back()->metrics.arrived = now;
  }
  return mailbox_.post(jobs);
}

void EngineCore::shutdown() {
  mailbox_.request_stop();
  if (running_here == this) return;  // from a callback: it stops once that returns
  const std::lock_guard lock(joining_);
  if (thread_.joinable()) thread_.join();
}

}  // namespace tokenmill
