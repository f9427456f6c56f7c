#include <gmock/gmock.h>

#include <future>

#include "base/error.h"
#include "engine_fixture.h"
#include "support/bad_input.h"
#include "support/hooked_device.h"

namespace tokenmill {
namespace {

using testing::HasSubstr;

class FaultsTest : public EngineFixture {};
TM_TEST_ON_EACH_DEVICE(FaultsTest);

// Those that hook the device.
class CpuFaultsTest : public EngineFixture {
 protected:
  static TestHooks hooked(std::function<void()> HookedDevice::*hook,
                          const std::function<void()>& action) {
    return {.open_device = [hook, action] {
      auto device = std::make_unique<HookedDevice>();
      device->plain_streams = 1;
      (*device).*hook = action;
      return device;
    }};
  }
};
INSTANTIATE_TEST_SUITE_P(, CpuFaultsTest, testing::Values(DeviceKind::kCpu), device_test_name);

// Holds the engine's thread inside a logits processor until it is opened.
class Gate {
 public:
  Request request() {
    return {
        .prompt = {1}, .stop = {.max_tokens = 100}, .logits_processor = [this](const auto& view) {
          if (view.tokens.size() == 1 && view.choice == 0) entered_.set_value();
          opened_.wait_for(kDeadline);
        }};
  }
  void await_entry() { entered_.get_future().wait(); }
  void open() { opener_.set_value(); }

 private:
  std::promise<void> entered_;
  std::promise<void> opener_;
  std::shared_future<void> opened_ = opener_.get_future();
};

// Always allows the same tokens, below 32.
struct FixedConstraint final : Constraint {
  explicit FixedConstraint(std::uint32_t bits) : allowed(bits) {}
  void allow(std::span<std::uint32_t> mask) override { mask[0] = allowed; }
  void advance(Token token) override { EXPECT_TRUE(token < 32 && (allowed >> token & 1) != 0); }
  void roll_back(int /*count*/) override {}
  std::uint32_t allowed;
};

constexpr const char* kDeadEnd = "the constraint allows no token, or only banned ones";

TEST_P(FaultsTest, AFailingCallbackEndsOnlyItsOwnRequest) {
  config_.batched_logits_processor = [](auto /*views*/) { throw 7; };
  EngineCore engine(config_, audited());
  std::vector<Request> requests(7, {.prompt = tiny_prompt(9), .stop = {.max_tokens = 8}});
  requests[1].logits_processor = [](const LogitsView& view) {
    if (view.tokens.size() == 12) throw std::runtime_error("out of ideas");
  };
  requests[2].use_batched_logits_processor = true;
  requests[3].make_constraint = [] { return nullptr; };
  requests[4].make_constraint = [] { return std::make_unique<FixedConstraint>(0); };
  requests[5].logits_processor = [](const LogitsView& view) { view.logits[17] = NAN; };
  requests[6].logits_processor = [](const LogitsView& view) {
    std::ranges::fill(view.logits, -INFINITY);
  };
  engine.submit(requests);
  const Answer good = await_answer(engine, 1);
  EXPECT_EQ(good.error, std::nullopt);
  EXPECT_EQ(good.tokens().size(), 8);
  const Answer failed = await_answer(engine, 2);
  EXPECT_EQ(failed.error, "the logits processor failed: out of ideas");
  EXPECT_EQ(failed.tokens().size(), 3);
  EXPECT_THAT(await_answer(engine, 3).error.value_or(""), HasSubstr("batched"));
  EXPECT_THAT(await_answer(engine, 4).error.value_or(""), HasSubstr("returned null"));
  EXPECT_EQ(await_answer(engine, 5).error, kDeadEnd);
  for (const RequestId id : {6, 7}) {
    EXPECT_EQ(await_answer(engine, id).error, "the logits processors left NaN, or only -inf");
  }
}

TEST_P(FaultsTest, StepsGoOnWithoutASequenceWhoseMasksAreSlow) {
  EngineCore engine(config_, audited());
  Request plain{.prompt = tiny_prompt(9), .stop = {.max_tokens = 40, .ignore_eos = true}};
  const auto slow = [&](const std::function<void()>& then) {
    Request request = plain;
    request.make_constraint = [then] { return std::make_unique<SlowConstraint>(then); };
    return request;
  };
  Request quick = plain;
  quick.make_constraint = [] { return std::make_unique<ThirdsConstraint>(); };
  quick.cache.salt = "its own";
  const Answer expected = answer_of(engine, quick);

  std::promise<void> stuck;
  std::promise<void> released;
  const auto wait = [&] {
    stuck.set_value();
    released.get_future().wait();
  };
  const RequestId waiting = engine.submit({slow(wait)}).front();
  stuck.get_future().wait();
  EXPECT_EQ(answer_of(engine, plain).tokens().size(), 40);
  released.set_value();
  EXPECT_EQ(await_answer(engine, waiting).tokens(), expected.tokens());
  EXPECT_EQ(answer_of(engine, slow([] { throw std::runtime_error("too hard"); })).error,
            "the constraint failed: too hard");
}

TEST_P(CpuFaultsTest, ARequestFailsRatherThanLeaveItsConstraintForABan) {
  for (const int stages : {1, 2}) {
    config_.parallel.pipeline = stages;
    config_.speculation = {.method = DraftMethod::kUser, .schedule = {{8, 3}}};
    config_.speculation.drafter = [](std::span<DraftView> views) {
      for (DraftView& view : views) view.drafts = {4, 5, 3};
    };
    ThreadedEngine engine(config_);
    std::vector<Request> requests(3, {.prompt = {1}, .stop = {.max_tokens = 4}});
    requests[0].make_constraint = [] { return std::make_unique<FixedConstraint>(1 << 9); };
    for (Request& request : std::span(requests).subspan(1)) {
      request.sampling = {.no_repeat_ngram_size = 1, .bias = {{3, 200.0F}, {4, 100.0F}}};
      request.make_constraint = [] { return std::make_unique<FixedConstraint>(0b111000); };
    }
    requests[2].stop.max_tokens = 9;
    engine.core().submit(requests);
    EXPECT_THAT(await_answer(engine.core(), 1).tokens(), testing::ElementsAre(9, 9, 9, 9));
    for (const RequestId id : {2, 3}) {
      const Answer answer = await_answer(engine.core(), id);
      EXPECT_THAT(answer.tokens(), testing::ElementsAre(3, 4, 5));
      EXPECT_EQ(answer.error, kDeadEnd);
    }
  }
}

TEST_P(FaultsTest, ARequestFailsRatherThanTakeABannedToken) {
  EngineCore engine(config_);
  Request request{
      .prompt = {1}, .sampling = {.no_repeat_ngram_size = 1}, .stop = {.max_tokens = 9}};
  for (Token token = 3; token < kTinyVocab; ++token)
    request.sampling.bad_sequences.push_back({token});
  const Answer answer = answer_of(engine, request);
  EXPECT_THAT(answer.tokens(), testing::UnorderedElementsAre(0, 2));
  EXPECT_EQ(answer.error, "the request's bans leave no token");
}

// The first step alone meets NaN, which leaves it in blocks whose tokens are sound.
TEST_P(FaultsTest, NanInTheCacheFailsNoOtherRequestAndIsDropped) {
  config_.max_num_tokens = 16;
  config_.graphs.enabled = false;
  const Request request{.prompt = tiny_prompt(40), .stop = {.max_tokens = 1}};
  EngineCore cold(config_);
  const std::vector<Token> expected = answer_of(cold, request).tokens();

  for (const int together : {1, 2}) {
    TestHooks hooks = audited();
    const auto spoils = std::make_shared<std::atomic<bool>>(true);
    spoil_token(hooks, request.prompt[3], spoils);
    hooks.deliver_plan = [&, steps = 0](const StepPlan& plan) mutable {
      *spoils = steps++ == 0;
      return plan;
    };
    EngineCore engine(config_, hooks);
    engine.submit(std::vector<Request>(together, request));
    EXPECT_THAT(await_answer(engine, 1).error.value_or(""), HasSubstr("logits hold NaN"));
    if (together == 2) {
      const Answer follower = await_answer(engine, 2);
      EXPECT_EQ(follower.tokens(), expected);
      EXPECT_EQ(follower.metrics.preemptions, 1);
    }
    engine.audit();
    const Answer later = answer_of(engine, request);
    EXPECT_EQ(later.tokens(), expected);
    EXPECT_EQ(later.metrics.cached_tokens, 0);
  }
}

TEST_P(FaultsTest, ARejectedDraftThatGivesNanChangesNothing) {
  constexpr Token kSpoiled = 200;
  config_.speculation = {.method = DraftMethod::kUser, .schedule = {{8, 3}}};
  config_.speculation.drafter = [](std::span<DraftView> views) {
    for (DraftView& view : views) view.drafts = {kSpoiled, 1};
  };
  TestHooks hooks;
  spoil_token(hooks, kSpoiled);
  EngineCore engine(config_, hooks);
  const Request request{
      .prompt = {1, 2}, .sampling = {.bias = {{7, 100.0F}}}, .stop = {.max_tokens = 20}};
  const Answer answer = answer_of(engine, request);
  EXPECT_EQ(answer.error, std::nullopt);
  EXPECT_EQ(answer.tokens(), std::vector<Token>(20, 7));
}

TEST_P(CpuFaultsTest, FilesThatChangeWhileTheyLoadAreRefused) {
  for (const std::string name : {"config.json", "model.safetensors.index.json", "shard"}) {
    const TinyModel model;
    model.write("model.safetensors.index.json", R"({"weight_map": {"tensor": "shard"}})");
    model.write("shard", "old");
    const TestHooks hooks{.load_model = [&](const EngineConfig&, const ModelTarget& target) {
      std::unique_ptr<Model> loaded = load_model(model.config(), target);
      model.write("notes.txt", "harmless");
      model.write(name, "newer");
      return loaded;
    }};
    EXPECT_TRUE(refuses(name + " changed while the model was being loaded", [&] {
      EngineCore({.model = model.path(), .device = DeviceChoice::kCpu}, hooks);
    }));
  }
}

TEST_P(FaultsTest, ShutdownCanGiveUpOnACallback) {
  Gate gate;
  EngineCore engine(config_);
  engine.submit({gate.request()});
  gate.await_entry();
  EXPECT_FALSE(engine.shutdown(std::chrono::milliseconds(1)));
  EXPECT_THROW(engine.submit({Request{.prompt = {4}}}), EngineStopped);
  gate.open();
  EXPECT_TRUE(engine.shutdown(kDeadline));
}

TEST_P(CpuFaultsTest, ACallbackThatWouldWaitForItsOwnEngineFailsInstead) {
  config_.iteration_stats_size = config_.kv_cache.event_buffer_size = 1;
  EngineCore engine(config_);
  Mailbox& mailbox = engine.mailbox();
  const auto twice = [&](auto take) {  // the first may find what was recorded before
    return [&, take] {
      for (int i = 0; i < 2; ++i) (mailbox.*take)(std::nullopt);
    };
  };
  const std::vector<std::function<void()>> waits{
      [&] { engine.audit(); }, [&] { mailbox.await(std::nullopt, std::nullopt); },
      twice(&Mailbox::take_iteration_stats), twice(&Mailbox::take_events)};
  for (const std::function<void()>& wait : waits) {
    const Request request{.prompt = {1}, .logits_processor = [&](const LogitsView&) { wait(); }};
    EXPECT_THAT(answer_of(engine, request).error.value_or(""),
                HasSubstr("a callback cannot wait for its engine"));
  }
}

TEST_P(FaultsTest, AFullQueueRefusesAtOnceAndShutdownCancelsTheRest) {
  config_.max_batch_size = 1;
  config_.scheduler.max_queued_requests = 2;
  Gate gate;
  EngineCore engine(config_);
  engine.submit({gate.request()});
  gate.await_entry();
  engine.submit({Request{.prompt = {2}}, Request{.prompt = {3}}});
  EXPECT_THROW(engine.submit({Request{.prompt = {4}}}), QueueFull);
  EXPECT_EQ(engine.mailbox().statistics().queued_requests, 2);
  engine.mailbox().request_stop();
  gate.open();
  engine.shutdown();
  for (const RequestId id : {1, 2, 3}) {
    EXPECT_EQ(await_answer(engine, id).choices.at(0).finish_reason, FinishReason::kCancelled);
  }
  EXPECT_THROW(engine.submit({Request{.prompt = {4}}}), EngineStopped);
  EXPECT_THROW(engine.mailbox().await(std::nullopt, std::nullopt), EngineStopped);
}

TEST_P(FaultsTest, CancellingOneChoiceLeavesTheOthers) {
  Gate gate;
  EngineCore engine(config_);
  Request request = gate.request();
  request.n = 3;
  engine.submit({request});
  gate.await_entry();
  engine.mailbox().cancel({1, 0});
  gate.open();
  const Answer answer = await_answer(engine, 1);
  EXPECT_EQ(answer.choices.at(0).finish_reason, FinishReason::kCancelled);
  EXPECT_EQ(answer.tokens(1).size(), 100);
  EXPECT_EQ(answer.tokens(2).size(), 100);
}

TEST_P(CpuFaultsTest, TheNextStepLaunchesWhileAReadBackIsStalled) {
  std::promise<void> second_step;
  const std::shared_future<void> launched = second_step.get_future();
  TestHooks hooks = hooked(&HookedDevice::before_copy, [&] {
    EXPECT_EQ(launched.wait_for(kDeadline), std::future_status::ready);
  });
  // The model runs as it is launched, so this is reached from inside the second step.
  add_drafter(hooks, 0, [&](Step& step, const DraftInputs& /*in*/) {
    if (step.batch().rows == 1) second_step.set_value();
  });
  config_.force_async_readback = true;
  EngineCore engine(config_, hooks);
  EXPECT_TRUE(engine.info().async_readback);
  EXPECT_EQ(answer_of(engine, {.prompt = {1, 2}, .stop = {.max_tokens = 2}}).tokens().size(), 2);
}

TEST_P(CpuFaultsTest, ADeviceErrorOrAFailedAllocationEndsEveryRequestAndLaterCallsThrow) {
  for (const bool worker : {false, true}) {
    int copies = 0;
    config_.max_batch_size = 2;
    config_.force_async_readback = worker;
    const auto fail_third_copy = [&] {
      if (++copies < 3) return;
      if (worker) throw std::bad_alloc();
      throw DeviceError("the card fell off the bus");
    };
    EngineCore engine(config_, hooked(&HookedDevice::before_copy, fail_third_copy));
    for (const RequestId id : engine.submit(std::vector<Request>(4, {.prompt = {1, 2}}))) {
      EXPECT_THAT(await_answer(engine, id).error.value_or(""),
                  HasSubstr(worker ? "alloc" : "fell off"));
    }
    EXPECT_TRUE(engine.mailbox().failure());
    EXPECT_THAT([&] { engine.submit({Request{.prompt = {1}}}); },
                testing::ThrowsMessage<EngineStopped>(HasSubstr("died")));
  }
}

TEST_P(CpuFaultsTest, AnyAllocationMayFailWhileStartingAndNoneHappensLater) {
  for (int allowed = 0;; ++allowed) {
    int left = allowed;
    const auto run_out = [&] { require<OutOfMemory>(left-- != 0, "no more"); };
    try {
      EngineCore engine(config_, hooked(&HookedDevice::before_allocate, run_out));
      EXPECT_GT(allowed, 10);
      EXPECT_EQ(answer_of(engine, {.prompt = tiny_prompt(90)}).error, std::nullopt);
      return;
    } catch (const OutOfMemory&) {
      ASSERT_LT(allowed, 200);
    }
  }
}

TEST_P(FaultsTest, APoolTooSmallForTheLongestSequenceShortensItOrFails) {
  config_.kv_cache.max_tokens = 64;
  EXPECT_EQ(Engine(config_).info().max_seq_len, 65);
  config_.fail_if_sequence_does_not_fit = true;
  EXPECT_THROW(Engine{config_}, OutOfMemory);
  config_ = small_config();
  config_.kv_cache.max_bytes = 100;
  EXPECT_THROW(Engine{config_}, OutOfMemory);
  config_.kv_cache.max_bytes = 100000;
  EXPECT_THAT(Engine(config_).info().kv_cache_bytes,
              testing::AllOf(testing::Gt(90000), testing::Le(100000)));
}

TEST(Startup, BadSettingsAreRefusedByName) {
  const TinyModel model;
  const auto expect_refusal = [&](const char* words, void (*change)(EngineConfig&)) {
    EngineConfig config = model.config();
    change(config);
    EXPECT_TRUE(refuses<InvalidArgument>(words, [&] { const Engine engine(config); }));
  };
  expect_refusal("max_batch_size", [](auto& c) { c.max_batch_size = 0; });
  expect_refusal("2048 positions", [](auto& c) { c.max_seq_len = 4096; });
  expect_refusal("power of two", [](auto& c) { c.kv_cache.tokens_per_block = 48; });
  expect_refusal("one page", [](auto& c) { c.kv_cache.host_cache_bytes = 9; });
  expect_refusal("fraction", [](auto& c) { c.kv_cache.free_memory_fraction = 2; });
}

}  // namespace
}  // namespace tokenmill
