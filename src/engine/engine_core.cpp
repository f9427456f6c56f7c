#include "engine/engine_core.h"

#include <pthread.h>

#include "base/error.h"
#include "engine/encoding.h"
#include "engine/outputs.h"
#include "engine/step_loop.h"
#include "engine/thinking_budget.h"

namespace tokenmill {

EngineCore::EngineCore(const EngineConfig& config, const TestHooks& hooks) : mailbox_(config) {
  auto loop = std::make_unique<StepLoop>(config, hooks, mailbox_);
  info_ = loop->parts().info;
  limits_ = loop->parts().request_limits;
  outputs_ = loop->parts().outputs;
  can_sleep_ = config.enable_sleep || info_.device == "cpu";
  weights_ = loop->parts().weights;
  adapters_ = loop->parts().adapters.get();
  thread_ = std::thread([this, loop = std::move(loop)]() mutable {
    mailbox_.attend();
    pthread_setname_np(pthread_self(), "tokenmill");
    loop->run();
    mailbox_.finish();
    // The mailbox is closed, so no further caller will reach the adapters.
    adapters_->stop();
    { const std::lock_guard last_user_left(adapter_users_); }
    loop.reset();  // a dead engine returns its memory too
    freeing_.set_value();
  });
}

EngineCore::~EngineCore() { shutdown(); }

std::vector<RequestId> EngineCore::submit(std::vector<Request> requests) {
  const TimePoint now = std::chrono::steady_clock::now();
  const auto for_each_request = [&](const auto& prepare) {
    for (Request& request : requests) {
      try {
        prepare(request);
      } catch (const InvalidArgument& error) {
        if (requests.size() == 1) throw;
        fail("request {}: {}", &request - requests.data(), error.what());
      }
    }
  };
  const auto check_tokens = [&](Request& request, int vocab) {
    for (const Token token : info_.end_tokens) {
      if (token < vocab) request.stop.end_tokens.push_back(token);
    }
    validate_tokens(request, vocab);
  };
  for_each_request([&](Request& request) {
    validate(request, limits_);
    if (!request.adapter) check_tokens(request, limits_.vocab);
  });
  // Adapters come after all else that can refuse, because finding one may replace another.
  mailbox_.require_room(requests.size());
  std::vector<std::unique_ptr<RequestState>> states;
  states.reserve(requests.size());
  for_each_request([&](Request& request) {
    std::shared_ptr<Adapter> adapter;
    int vocab = limits_.vocab;
    bool adapts_tower = false;
    if (request.adapter) {
      const auto alive = use_adapters();
      adapter = adapters_->find(*request.adapter, [&](int own, TowerChange tower) {
        vocab = own;
        check_tokens(request, vocab);
        if (tower == TowerChange::kUnsupported) refuse_images_for_adapter(request);
        adapts_tower = tower == TowerChange::kApplied;
      });
      request.adapter.reset();
    }
    settle_beams(request, limits_.beams, limits_.max_seq_len);
    enforce_thinking_budget(request);
    auto outputs = wanted_outputs(request.output, outputs_);
    int longest = limits_.max_seq_len;
    if (const std::optional<EncoderInfo>& encoder = limits_.encoder) {
      settle_encoding(request, *encoder);
      vocab = encoder->width;
      ++longest;  // the output takes a token's place
    }
    PromptSegments segments =
        settle_segments(std::exchange(request.segments, {}), limits_.segments);
    states.push_back(
        std::make_unique<RequestState>(std::move(request), longest, std::move(outputs)));
    states.back()->segments = std::move(segments);
    states.back()->vocab = vocab;
    states.back()->adapter = std::move(adapter);
    states.back()->adapts_tower = adapts_tower;
    states.back()->metrics.arrived = now;
  });
  return mailbox_.post(states);
}

std::shared_lock<std::shared_mutex> EngineCore::use_adapters() {
  std::shared_lock lock(adapter_users_);
  mailbox_.require_open();
  return lock;
}

void EngineCore::load_adapter(const AdapterRef& adapter) {
  const auto alive = use_adapters();
  adapters_->load(adapter);
}

AdapterSummary EngineCore::inspect_adapter(const AdapterRef& adapter) {
  const auto alive = use_adapters();
  return adapters_->inspect(adapter);
}

void EngineCore::unload_adapter(AdapterId id) {
  const auto alive = use_adapters();
  adapters_->unload(id);
}

std::vector<AdapterStatus> EngineCore::adapters() {
  const auto alive = use_adapters();
  return adapters_->list();
}

void EngineCore::command(When when, const std::function<void(StepLoop&)>& run) {
  mailbox_.run({when, [&run](StepLoop& loop, RequestId /*last*/) { run(loop); }});
}

// A wrong name or shape is refused without waiting for requests, and holds none up.
void EngineCore::update_weights(const std::vector<WeightTensor>& tensors, bool more) {
  const Bucket bucket = weights_->sort(tensors);
  if (bucket.refusal) {
    command(When::kBetweenSteps,
            [&](StepLoop& loop) { loop.weights().note_refusal(bucket, more); });
    throw InvalidArgument(*bucket.refusal);
  }
  command(When::kDrained, [&](StepLoop& loop) { loop.weights().update(bucket, more); });
}

void EngineCore::abandon_update() {
  command(When::kBetweenSteps, [](StepLoop& loop) { loop.weights().abandon_update(); });
}

void EngineCore::sleep(const SleepOptions& options) {
  require(can_sleep_, "to sleep on a GPU, the engine must be started with enable_sleep");
  command(When::kDrained, [&](StepLoop& loop) { loop.weights().sleep(options); });
}

void EngineCore::wake_up(const WakeOptions& options) {
  command(When::kBetweenSteps, [&](StepLoop& loop) { loop.weights().wake_up(options); });
}

void EngineCore::reset_prefix_cache() {
  command(When::kCommitted, [](StepLoop& loop) { loop.scheduler().reset_prefix_cache(); });
}

void EngineCore::pause(const PauseOptions& options) {
  mailbox_.run({When::kBetweenSteps, [&](StepLoop& loop, RequestId last) {
                  loop.gate().pause(last, options.hold);
                  if (options.cancel) loop.gate().end_all(last, std::nullopt);
                }});
  command(When::kDrained, [](StepLoop&) {});
}

void EngineCore::resume() {
  command(When::kBetweenSteps, [](StepLoop& loop) { loop.gate().resume(); });
}

// The requests that have ended must have given everything back.
void EngineCore::audit() {
  command(When::kCommitted, [](StepLoop& loop) { loop.scheduler().audit(); });
}

bool EngineCore::shutdown(Timeout timeout) {
  mailbox_.request_stop();
  if (mailbox_.on_engine_thread()) return false;  // from a callback: it stops once that returns
  if (timeout && *timeout < kForever && freed_.wait_for(*timeout) != std::future_status::ready) {
    return false;
  }
  const std::lock_guard lock(joining_);
  if (thread_.joinable()) thread_.join();
  return true;
}

}  // namespace tokenmill
