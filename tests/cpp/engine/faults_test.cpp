#include <gmock/gmock.h>

#include <future>

#include "engine_fixture.h"
#include "support/bad_input.h"
#include "support/hooked_device.h"

namespace tokenmill {
namespace {

class FaultsTest : public EngineFixture {};
TM_TEST_ON_EACH_DEVICE(FaultsTest);

// Those that hook the device.
class CpuFaultsTest : public EngineFixture {
 protected:
  static TestHooks hooked(const std::function<void(HookedDevice&)>& hook) {
    return {.open_device = [hook] {
      auto device = std::make_unique<HookedDevice>();
      device->plain_streams = 1;
      hook(*device);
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
  EngineConfig config = small_config();
  config.batched_logits_processor = [](auto /*views*/) { throw 7; };
  EngineCore engine(config,
                    {.after_commit = [](const Scheduler& scheduler) { scheduler.audit(); }});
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
  EXPECT_THAT(await_answer(engine, 3).error.value_or(""), testing::HasSubstr("batched"));
  EXPECT_THAT(await_answer(engine, 4).error.value_or(""), testing::HasSubstr("returned null"));
  EXPECT_EQ(await_answer(engine, 5).error, kDeadEnd);
  for (const RequestId id : {6, 7}) {
    EXPECT_EQ(await_answer(engine, id).error, "the logits processors left NaN, or only -inf");
  }
}

TEST_P(FaultsTest, StepsGoOnWithoutASequenceWhoseMasksAreSlow) {
  EngineCore engine(small_config(),
                    {.after_commit = [](const Scheduler& scheduler) { scheduler.audit(); }});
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
    EngineConfig config = small_config();
    config.parallel.pipeline = stages;
    config.speculation = {.method = DraftMethod::kUser, .schedule = {{8, 3}}};
    config.speculation.drafter = [](std::span<DraftView> views) {
      for (DraftView& view : views) view.drafts = {4, 5, 3};
    };
    ThreadedEngine engine(config);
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
  EngineCore engine(small_config());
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
  EngineConfig config = small_config();
  config.max_num_tokens = 16;
  config.graphs.enabled = false;
  const Request request{.prompt = tiny_prompt(40), .stop = {.max_tokens = 1}};
  EngineCore cold(config);
  const std::vector<Token> expected = answer_of(cold, request).tokens();

  for (const int together : {1, 2}) {
    TestHooks hooks{.after_commit = [](const Scheduler& scheduler) { scheduler.audit(); }};
    const auto spoils = std::make_shared<std::atomic<bool>>(true);
    spoil_token(hooks, request.prompt[3], spoils);
    hooks.deliver_plan = [&, steps = 0](const StepPlan& plan) mutable {
      *spoils = steps++ == 0;
      return plan;
    };
    EngineCore engine(config, hooks);
    engine.submit(std::vector<Request>(together, request));
    EXPECT_THAT(await_answer(engine, 1).error.value_or(""), testing::HasSubstr("logits hold NaN"));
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
  EngineConfig config = small_config();
  config.speculation = {.method = DraftMethod::kUser, .schedule = {{8, 3}}};
  config.speculation.drafter = [](std::span<DraftView> views) {
    for (DraftView& view : views) view.drafts = {kSpoiled, 1};
  };
  TestHooks hooks;
  spoil_token(hooks, kSpoiled);
  EngineCore engine(config, hooks);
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
  EngineCore engine(small_config());
  engine.submit({gate.request()});
  gate.await_entry();
  EXPECT_FALSE(engine.shutdown(std::chrono::milliseconds(1)));
  EXPECT_THROW(engine.submit({Request{.prompt = {4}}}), EngineStopped);
  gate.open();
  EXPECT_TRUE(engine.shutdown(kDeadline));
}

TEST_P(CpuFaultsTest, ACallbackThatWouldWaitForItsOwnEngineFailsInstead) {
  EngineConfig config = small_config();
  config.iteration_stats_size = config.kv_cache.event_buffer_size = 1;
  EngineCore engine(config);
  Mailbox& mailbox = engine.mailbox();
  const std::vector<std::function<void()>> waits{[&] { engine.audit(); },
                                                 [&] { mailbox.await(std::nullopt, std::nullopt); },
                                                 [&] {
                                                   for (int i = 0; i < 2; ++i)
                                                     mailbox.take_iteration_stats(std::nullopt);
                                                 },
                                                 [&] {
                                                   for (int i = 0; i < 2; ++i)
                                                     mailbox.take_events(std::nullopt);
                                                 }};
  for (const std::function<void()>& wait : waits) {
    const Request request{.prompt = {1}, .logits_processor = [&](const LogitsView&) { wait(); }};
    EXPECT_THAT(answer_of(engine, request).error.value_or(""),
                testing::HasSubstr("a callback cannot wait for its engine"));
  }
}

TEST_P(FaultsTest, AFullQueueRefusesAtOnceAndShutdownCancelsTheRest) {
  EngineConfig config = small_config();
  config.max_batch_size = 1;
  config.scheduler.max_queued_requests = 2;
  Gate gate;
  EngineCore engine(config);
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
  EngineCore engine(small_config());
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
  TestHooks hooks = hooked([&](HookedDevice& device) {
    device.before_copy = [&] {
      EXPECT_EQ(launched.wait_for(kDeadline), std::future_status::ready);
    };
  });
  // The model runs as it is launched, so this is reached from inside the second step.
  struct Witness final : Drafter {
    explicit Witness(std::promise<void>& reached) : Drafter({}), second(reached) {}
    void propose(Step& step, const DraftInputs& /*in*/) const override {
      if (step.batch().rows == 1) second.set_value();
    }
    std::promise<void>& second;
  };
  hooks.make_drafter = [&](const ModelTarget&) { return std::make_unique<Witness>(second_step); };
  EngineConfig config = small_config();
  config.force_async_readback = true;
  EngineCore engine(config, hooks);
  EXPECT_TRUE(engine.info().async_readback);
  EXPECT_EQ(answer_of(engine, {.prompt = {1, 2}, .stop = {.max_tokens = 2}}).tokens().size(), 2);
}

TEST_P(CpuFaultsTest, ADeviceErrorOrAFailedAllocationEndsEveryRequestAndLaterCallsThrow) {
  for (const bool worker : {false, true}) {
    int copies = 0;
    EngineConfig config = small_config();
    config.max_batch_size = 2;
    config.force_async_readback = worker;
    EngineCore engine(config, hooked([&](HookedDevice& device) {
                        device.before_copy = [&] {
                          if (++copies < 3) return;
                          if (worker) throw std::bad_alloc();
                          throw DeviceError("the card fell off the bus");
                        };
                      }));
    for (const RequestId id : engine.submit(std::vector<Request>(4, {.prompt = {1, 2}}))) {
      EXPECT_THAT(await_answer(engine, id).error.value_or(""),
                  testing::HasSubstr(worker ? "alloc" : "fell off"));
    }
    EXPECT_TRUE(engine.mailbox().failure());
    EXPECT_THAT([&] { engine.submit({Request{.prompt = {1}}}); },
                testing::ThrowsMessage<EngineStopped>(testing::HasSubstr("died")));
  }
}

TEST_P(CpuFaultsTest, AnyAllocationMayFailWhileStartingAndNoneHappensLater) {
  for (int allowed = 0;; ++allowed) {
    int left = allowed;
    try {
      EngineCore engine(small_config(), hooked([&](HookedDevice& device) {
                          device.before_allocate = [&] {
                            if (left-- == 0) throw OutOfMemory("no more");
                          };
                        }));
      EXPECT_GT(allowed, 10);
      EXPECT_EQ(answer_of(engine, {.prompt = tiny_prompt(90)}).error, std::nullopt);
      return;
    } catch (const OutOfMemory&) {
      ASSERT_LT(allowed, 200);
    }
  }
}

TEST_P(FaultsTest, APoolTooSmallForTheLongestSequenceShortensItOrFails) {
  EngineConfig config = small_config();
  config.kv_cache.max_tokens = 64;
  EXPECT_EQ(Engine(config).info().max_seq_len, 65);
  config.fail_if_sequence_does_not_fit = true;
  EXPECT_THROW(Engine{config}, OutOfMemory);
  config = small_config();
  config.kv_cache.max_bytes = 100;
  EXPECT_THROW(Engine{config}, OutOfMemory);
  config.kv_cache.max_bytes = 100000;
  EXPECT_THAT(Engine(config).info().kv_cache_bytes,
              testing::AllOf(testing::Gt(90000), testing::Le(100000)));
}

TEST(Startup, BadSettingsAreRefusedByName) {
  const TinyModel model;
  const auto refusal = [&](const std::function<void(EngineConfig&)>& change) -> std::string {
    EngineConfig config = model.config();
    change(config);
    try {
      const Engine engine(config);
    } catch (const InvalidArgument& error) {
      return error.what();
    }
    return "";
  };
  using testing::HasSubstr;
  EXPECT_THAT(refusal([](auto& c) { c.max_batch_size = 0; }), HasSubstr("max_batch_size"));
  EXPECT_THAT(refusal([](auto& c) { c.max_seq_len = 4096; }), HasSubstr("2048 positions"));
  EXPECT_THAT(refusal([](auto& c) { c.kv_cache.tokens_per_block = 48; }),
              HasSubstr("power of two"));
  EXPECT_THAT(refusal([](auto& c) { c.kv_cache.host_cache_bytes = 9; }), HasSubstr("one page"));
  EXPECT_THAT(refusal([](auto& c) { c.kv_cache.free_memory_fraction = 2; }), HasSubstr("fraction"));
}

}  // namespace
}  // namespace tokenmill
