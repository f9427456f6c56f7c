// Updates of the weights, sleep and pauses: their order among requests, and their failures.
#include <gmock/gmock.h>

#include <future>
#include <latch>

#include "base/error.h"
#include "engine_fixture.h"
#include "random_checkpoint.h"
#include "support/bad_input.h"
#include "support/hooked_device.h"

namespace tokenmill {
namespace {

class TrainingTest : public EngineFixture {
 protected:
  void SetUp() override {
    EngineFixture::SetUp();
    config_.enable_sleep = true;
  }

  static Request probe() {
    return {.prompt = tiny_prompt(20),
            .stop = {.max_tokens = 4},
            .output = {.generation_logits = true}};
  }
  static std::vector<float> logits(const Answer& answer) { return answer.choices.at(0).logits; }
  // A cache hit may change a GPU's bits, so each of these has a salt of its own.
  std::vector<float> logits(EngineCore& engine) {
    Request request = probe();
    request.cache.salt = std::to_string(++salts_);
    return logits(answer_of(engine, request));
  }
  std::vector<float> logits_of_new_engine(const EngineConfig& config, const TestHooks& hooks = {}) {
    return logits(ThreadedEngine(config, hooks).core());
  }
  static bool is_refused(EngineCore& engine, const std::string& words) {
    return refuses<EngineNotReady>(words, [&] { engine.submit({probe()}); });
  }
  // It goes on until it is cancelled or `ends`, and counts down `begun`.
  static Request endless(std::latch& begun, const std::atomic<bool>& ends) {
    Request request{.prompt = tiny_prompt(20), .stop = {.max_tokens = 100}};
    request.logits_processor = [&](const LogitsView& view) {
      if (view.tokens.size() == 21) begun.count_down();
      if (!ends) std::this_thread::sleep_for(std::chrono::milliseconds(20));
    };
    return request;
  }

  int salts_ = 0;
};
TM_TEST_ON_EACH_DEVICE(TrainingTest);

TEST_P(TrainingTest, AnUpdateFromTheDevicesMemoryFollowsTheRequestsBeforeIt) {
  const RandomCheckpoint trained(config_, 1);
  std::vector<WeightTensor> tensors = trained.tensors();
  for (WeightTensor& tensor : tensors) {
    const auto* values = static_cast<const float*>(tensor.data);
    const std::int64_t count = tensor.shape[0] * (tensor.shape.size() > 1 ? tensor.shape[1] : 1);
    tensor.data = upload(std::vector(values, values + count));
    if (on_gpu()) tensor.gpu = 0;
  }
  EngineCore engine(config_, audited());
  const std::vector<float> old = logits(engine);
  const RequestId before = engine.submit({probe()}).front();
  engine.update_weights(tensors);
  EXPECT_EQ(logits(await_answer(engine, before)), old);
  const Answer after = answer_of(engine, probe());
  EXPECT_EQ(after.metrics.cached_tokens, 0);
  EXPECT_EQ(logits(after), logits_of_new_engine(trained.config()));
  EXPECT_NE(logits(after), old);
  EXPECT_EQ(engine.mailbox().readiness().weights_version, 1);
}

TEST_P(TrainingTest, NoMixtureIsServed) {
  const RandomCheckpoint trained(config_, 1);
  const std::vector<WeightTensor> all = trained.tensors();
  const std::vector<WeightTensor> rest(all.begin() + 1, all.end());
  WeightTensor wrong = all[0];
  wrong.shape = {3, 3};
  const auto refuse = [&](EngineCore& engine, const std::vector<WeightTensor>& bucket, bool more) {
    EXPECT_TRUE(refuses<InvalidArgument>("lm_head.weight has shape [3, 3]",
                                         [&] { engine.update_weights(bucket, more); }));
  };
  const std::vector<float> expected = logits_of_new_engine(trained.config());
  for (const bool is_first : {true, false}) {
    EngineCore engine(config_);
    const std::vector<float> old = logits(engine);
    refuse(engine, {all[1], wrong}, /*more=*/false);
    if (is_first) refuse(engine, {wrong}, /*more=*/true);
    EXPECT_EQ(logits(engine), old);

    engine.update_weights(rest, /*more=*/true);
    EXPECT_TRUE(is_refused(engine, "being updated"));
    if (!is_first) refuse(engine, {wrong}, /*more=*/true);
    engine.update_weights({});
    EXPECT_TRUE(is_refused(engine, "lm_head.weight (1 in all)"));
    engine.update_weights({all[0]});
    EXPECT_EQ(logits(engine), expected);

    engine.update_weights({all[1]}, /*more=*/true);
    engine.abandon_update();
    engine.update_weights({all[0]});
    EXPECT_TRUE(is_refused(engine, all[1].name));
    engine.update_weights({all[1]});
    EXPECT_EQ(logits(engine), expected);
  }
}

TEST_P(TrainingTest, ALackOfMemoryCanBeMadeUpFor) {
  if (on_gpu()) GTEST_SKIP() << "the device that fails is a CPU";
  const RandomCheckpoint trained(config_, 1);
  config_.dtype = Precision::kBFloat16;  // so that an update needs memory to convert in
  std::atomic<bool> full = false;
  EngineCore engine(config_, {.open_device = [&] {
                      auto device = std::make_unique<HookedDevice>();
                      device->before_allocate = [&] { require<OutOfMemory>(!full, "it is full"); };
                      return device;
                    }});
  const auto try_twice = [&](const std::string& words, const std::function<void()>& call) {
    full = true;
    EXPECT_TRUE(refuses<OutOfMemory>("it is full", call));
    EXPECT_TRUE(is_refused(engine, words));
    full = false;
    call();
  };
  try_twice("asleep", [&] { engine.sleep({.weights = WeightsInSleep::kDiscard}); });
  EXPECT_TRUE(refuses<EngineNotReady>("wake", [&] { engine.update_weights(trained.tensors()); }));
  try_twice("asleep", [&] { engine.wake_up(); });
  try_twice("incomplete", [&] { engine.update_weights(trained.tensors()); });
  EngineConfig fresh = trained.config();
  fresh.dtype = config_.dtype;
  EXPECT_EQ(logits(engine), logits_of_new_engine(fresh));
}

TEST_P(TrainingTest, SleepGivesMemoryBackAndGraphsStayValid) {
  config_.kv_cache.max_tokens = 1 << 18;
  EngineCore engine(config_, {.graphs_on_cpu = true});
  const std::vector<float> expected = logits(engine);
  const AdapterRef adapter{.id = 1, .weights = random_adapter(tiny_llama_modules(), 4, 1)};
  const std::int64_t free = device().free_bytes();
  engine.sleep();
  EXPECT_TRUE(!on_gpu() || device().free_bytes() - free >= engine.info().kv_cache_bytes);
  EXPECT_TRUE(refuses<EngineNotReady>("asleep", [&] { engine.load_adapter(adapter); }));
  engine.wake_up({.kv_cache = false});
  EXPECT_TRUE(is_refused(engine, "KV cache is asleep"));
  engine.wake_up();
  const std::int64_t graph_steps = engine.mailbox().statistics().graph_steps;
  EXPECT_EQ(logits(engine), expected);
  EXPECT_GT(engine.mailbox().statistics().graph_steps, graph_steps);
  engine.load_adapter(adapter);
  engine.sleep();  // it can be shut down so
}

TEST_P(TrainingTest, ADraftModelIsUpdatedUnderItsPrefix) {
  const RandomCheckpoint trained(config_, 1);
  config_.speculation = {.method = DraftMethod::kDraftModel, .max_drafts = 2};
  config_.speculation.model = config_.model;
  config_.speculation.schedule = {{8, 2}};
  EngineCore engine(config_);
  const auto accepted = [&] {
    return answer_of(engine, {.prompt = tiny_prompt(9), .stop = {.max_tokens = 31}})
        .metrics.accepted_drafts;
  };
  engine.update_weights(trained.tensors());
  EXPECT_LT(accepted(), 5);
  engine.update_weights(trained.tensors("draft."));
  engine.sleep({.weights = WeightsInSleep::kDiscard});
  engine.wake_up();
  engine.update_weights(trained.tensors());
  EXPECT_GT(accepted(), 15);
}

// Under a dummy model's equal scales, the parts of a fused layer have one between them.
TEST_P(TrainingTest, Fp8TensorsWaitForThoseThatShareTheirScaleAndOneRankCanRefuse) {
  if (on_gpu()) GTEST_SKIP() << "on a GPU each rank is a process";
  const RandomCheckpoint trained(config_, 1);
  config_.config_overrides = R"({"quantization_config": {"quant_algo": "FP8"}})";
  config_.parallel.pipeline = 2;
  const TestHooks hooks{.open_device = [] { return open_cpu_device(1, {.fp8 = true}); }};
  ThreadedEngine at_once(config_, hooks);
  at_once.core().update_weights(trained.tensors());
  ThreadedEngine ranks(config_, hooks);
  EngineCore& engine = ranks.core();
  const std::vector<float> old = logits(engine);

  std::vector<WeightTensor> tensors = trained.tensors();
  const float negative = -1;
  tensors.push_back({"model.layers.1.mlp.down_proj.input_scale", "F32", {}, &negative});
  EXPECT_TRUE(
      refuses<InvalidArgument>("input_scale is -1", [&] { engine.update_weights(tensors); }));
  EXPECT_EQ(logits(engine), old);

  for (const WeightTensor& tensor : trained.tensors()) engine.update_weights({tensor}, true);
  engine.update_weights({});
  EXPECT_EQ(logits(engine), logits(at_once.core()));
  EXPECT_NE(logits(engine), old);
}

TEST_P(TrainingTest, AResetLeavesOpenRequestsRunningAndHidesTheirBlocks) {
  EngineCore engine(config_, audited());
  std::latch begun(1);
  std::atomic<bool> ends = false;
  const RequestId open = engine.submit({endless(begun, ends)}).front();
  begun.wait();
  engine.reset_prefix_cache();
  ends = true;
  EXPECT_EQ(await_answer(engine, open).tokens().size(), 100);
  EXPECT_EQ(answer_of(engine, probe()).metrics.cached_tokens, 0);
  EXPECT_GT(answer_of(engine, probe()).metrics.cached_tokens, 0);
}

TEST_P(TrainingTest, APauseCancelsAndThenRefusesOrHolds) {
  const RandomCheckpoint trained(config_, 1);
  EngineCore engine(config_, audited());
  std::latch begun(1);
  const std::atomic<bool> ends = false;
  const RequestId open = engine.submit({endless(begun, ends)}).front();
  begun.wait();
  auto sleeping = std::async(std::launch::async, [&] { engine.sleep(); });
  engine.pause();
  sleeping.get();
  const Answer cut = await_answer(engine, open);
  EXPECT_EQ(cut.choices.at(0).finish_reason, FinishReason::kCancelled);
  EXPECT_FALSE(cut.tokens().empty());
  engine.wake_up();
  EXPECT_TRUE(is_refused(engine, "paused"));

  engine.pause({.hold = true});
  const std::vector<RequestId> held = engine.submit({probe(), probe()});
  engine.mailbox().cancel({held[1]});
  EXPECT_TRUE(await_answer(engine, held[1]).tokens().empty());
  engine.update_weights(trained.tensors());
  engine.resume();
  EXPECT_EQ(logits(await_answer(engine, held[0])), logits_of_new_engine(trained.config()));

  engine.pause({.hold = true});
  engine.sleep();
  const RequestId early = engine.submit({probe()}).front();
  engine.resume();
  EXPECT_THAT(await_answer(engine, early).error.value_or(""), testing::HasSubstr("asleep"));
  engine.pause({.hold = true});
  const RequestId last = engine.submit({probe()}).front();
  engine.audit();
  engine.shutdown();
  EXPECT_EQ(await_answer(engine, last).choices.at(0).finish_reason, FinishReason::kCancelled);
  EXPECT_TRUE(refuses<EngineStopped>("shut down", [&] { engine.wake_up(); }));
}

}  // namespace
}  // namespace tokenmill
