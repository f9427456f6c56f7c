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
    if (request.adapter) {
      const auto alive = use_adapters();
      adapter = adapters_->find(*request.adapter, [&](int own) {
        vocab = own;
        check_tokens(request, vocab);
      });
      request.adapter.reset();
    }
    enforce_thinking_budget(request);
    auto outputs = wanted_outputs(request.output, outputs_);
    int longest = limits_.max_seq_len;
    if (const std::optional<EncoderInfo>& encoder = limits_.encoder) {
      settle_encoding(request, *encoder);
      vocab = encoder->width;
      ++longest;  // the output takes a token's place
    }
    states.push_back(
        std::make_unique<RequestState>(std::move(request), longest, std::move(outputs)));
    states.back()->vocab = vocab;
    states.back()->adapter = std::move(adapter);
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

void EngineCore::audit() {
  try {
    mailbox_.request_audit().get();
  } catch (const std::future_error&) {
    fail<EngineStopped>("the engine stopped before its audit");
  }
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
