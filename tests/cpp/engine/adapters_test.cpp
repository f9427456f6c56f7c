#include <filesystem>
#include <future>
#include <thread>

#include "engine_fixture.h"
#include "support/bad_input.h"
#include "support/safetensors_writer.h"

namespace tokenmill {
namespace {

class AdaptersTest : public EngineFixture {
 protected:
  static std::shared_ptr<AdapterWeights> weights(int seed, int rank = 8) {
    return random_adapter(tiny_llama_modules(), rank, seed);
  }
  static void save(const AdapterWeights& adapter, const TemporaryFolder& folder) {
    TestTensors tensors;
    for (const auto& [name, one] : adapter.tensors)
      tensors[name] = {one.shape, DType::kF32, one.values};
    folder.write("adapter_config.json", "\xEF\xBB\xBF" + adapter.config + "\r\n");
    std::filesystem::rename(folder.write("next", safetensors_bytes(tensors)),
                            folder.path() + "/adapter_model.safetensors");
  }
  static Request asking(std::optional<AdapterRef> adapter) {
    return {.prompt = tiny_prompt(17),
            .stop = {.max_tokens = 1},
            .output = {.generation_logits = true},
            .adapter = std::move(adapter)};
  }
  // Another adapter moves these by tenths, and on a GPU another batch by thousandths.
  bool same(const Answer& left, const Answer& right) const {
    return relative_error(left.choices.at(0).logits, right.choices.at(0).logits) <=
           (on_gpu() ? 0.01 : 0);
  }
};
TM_TEST_ON_EACH_DEVICE(AdaptersTest);

TEST_P(AdaptersTest, ThreadsThatShareOnePlaceEachGetTheirOwnAdapter) {
  config_.lora = {.max_device_adapters = 1, .max_host_adapters = 1};
  config_.kv_cache.block_reuse = false;
  EngineCore engine(config_, audited());
  const TemporaryFolder folders[2];
  std::vector<std::optional<AdapterRef>> adapters(1);
  for (const TemporaryFolder& folder : folders) {
    save(*weights(static_cast<int>(adapters.size())), folder);
    adapters.emplace_back(AdapterRef{adapters.size(), folder.path()});
  }
  adapters.emplace_back(AdapterRef{.id = 3, .weights = weights(3, 20)});
  std::vector<Answer> alone;
  for (const auto& adapter : adapters) {
    const Answer answer = answer_of(engine, asking(adapter));
    for (const Answer& other : alone) EXPECT_FALSE(same(answer, other));
    alone.push_back(answer);
  }

  const auto ask = [&](int thread) {
    for (int round = 0; round < 12; ++round) {
      const int x = (thread + round) % 4;
      const int y = (x + 1 + round % 3) % 4;
      const std::vector<RequestId> ids =
          engine.submit({asking(adapters[x]), asking(adapters[y]), asking(adapters[x])});
      if (thread == 0 && round % 4 == 1) engine.unload_adapter(1);
      if (thread == 1) engine.load_adapter(*adapters[2]);
      for (int i = 0; i < 3; ++i) {
        EXPECT_TRUE(same(await_answer(engine, ids[i]), alone[i == 1 ? y : x]));
      }
      EXPECT_LE(std::ranges::count(engine.adapters(), true, &AdapterStatus::on_device), 1);
    }
  };
  std::vector<std::jthread> threads;
  threads.reserve(3);
  for (int thread = 0; thread < 3; ++thread) threads.emplace_back(ask, thread);
}

TEST_P(AdaptersTest, PrefixesFollowTheWeightsAndNotTheId) {
  EngineCore engine(config_, audited());
  const TemporaryFolder folder;
  save(*weights(1), folder);
  answer_of(engine, asking(std::nullopt));
  const Answer first = answer_of(engine, asking(AdapterRef{1, folder.path()}));
  EXPECT_EQ(first.metrics.cached_tokens, 0);
  const Answer copy = answer_of(engine, asking(AdapterRef{.id = 2, .weights = weights(1)}));
  EXPECT_EQ(copy.metrics.cached_tokens, 16);
  EXPECT_TRUE(same(copy, first));

  save(*weights(2), folder);
  EXPECT_TRUE(same(answer_of(engine, asking(AdapterRef{1})), first));
  const Answer replaced = answer_of(engine, asking(AdapterRef{1, folder.path()}));
  EXPECT_EQ(replaced.metrics.cached_tokens, 0);
  EXPECT_FALSE(same(replaced, first));
}

TEST_P(AdaptersTest, TheHostDropsTheLeastRecentlyUsedAndOnlyAPathBringsItBack) {
  config_.lora.max_host_adapters = 2;
  EngineCore engine(config_, audited());
  const TemporaryFolder folder;
  save(*weights(1), folder);
  engine.load_adapter({1, folder.path()});
  std::shared_ptr<const AdapterWeights> given = weights(2, 64);
  const std::weak_ptr<const AdapterWeights> watched = given;
  engine.load_adapter({.id = 2, .weights = std::move(given)});
  EXPECT_TRUE(watched.expired());
  EXPECT_LE(4 * engine.adapters()[0].bytes, engine.adapters()[1].bytes);

  engine.load_adapter({.id = 3, .weights = weights(3)});
  EXPECT_FALSE(engine.adapters()[0].on_host);
  EXPECT_EQ(answer_of(engine, asking(AdapterRef{1})).error, std::nullopt);
  EXPECT_EQ(engine.adapters()[0].reads, 2);
  EXPECT_TRUE(refuses<InvalidArgument>("adapter 2 is not known",
                                       [&] { engine.submit({asking(AdapterRef{2})}); }));
  EXPECT_EQ(answer_of(engine, asking(AdapterRef{3})).error, std::nullopt);
  engine.shutdown();
  EXPECT_THROW(engine.adapters(), EngineStopped);
}

TEST_P(AdaptersTest, ARequestThatWaitsForRoomHoldsUpNoOneAndCanBeCancelled) {
  config_.lora.max_device_adapters = 1;
  EngineCore engine(config_, audited());
  // The others arrive while this one holds the only place, and has many steps to go.
  std::promise<void> running;
  std::promise<void> others_sent;
  Request holder = asking(AdapterRef{.id = 1, .weights = weights(1)});
  holder.stop.max_tokens = 40;
  holder.logits_processor = [&](const LogitsView& view) {
    if (view.tokens.size() != 17) return;
    running.set_value();
    others_sent.get_future().wait();
  };
  const RequestId first = engine.submit({holder}).front();
  running.get_future().wait();
  // More wait than the batch has slots.
  std::vector<Request> others(1 + config_.max_batch_size,
                              asking(AdapterRef{.id = 3, .weights = weights(3)}));
  others.front() = asking(AdapterRef{.id = 2, .weights = weights(2)});
  others.push_back(asking(std::nullopt));
  const std::vector<RequestId> ids = engine.submit(others);
  engine.mailbox().cancel({ids[0]});
  for (const AdapterId id : {1, 2, 3}) engine.unload_adapter(id);
  others_sent.set_value();

  const Answer held = await_answer(engine, first);
  EXPECT_EQ(held.tokens().size(), 40);
  EXPECT_EQ(await_answer(engine, ids[0]).choices.at(0).finish_reason, FinishReason::kCancelled);
  EXPECT_TRUE(*await_answer(engine, ids[1]).metrics.first_scheduled >= *held.metrics.last_token);
  EXPECT_TRUE(*await_answer(engine, ids.back()).metrics.last_token < *held.metrics.last_token);
  EXPECT_TRUE(engine.adapters().empty());
}

TEST_P(AdaptersTest, AStageMayHoldNoneOfAnAdaptersModules) {
  if (on_gpu()) GTEST_SKIP() << "on a GPU each rank is a process: see test_parallel.py";
  config_.lora.max_device_adapters = 1;
  EngineCore whole(config_);
  config_.parallel.pipeline = 2;
  ThreadedEngine stages(config_);
  // They take the one place in turns, so each stage must forget the one before.
  const std::vector<AdaptedModule> modules = tiny_llama_modules();
  for (const int module : {2, 7, 4, 6}) {
    const Request request = asking(AdapterRef{
        .id = AdapterId(module), .weights = random_adapter({modules[module]}, 8, module)});
    EXPECT_TRUE(same(answer_of(stages.core(), request), answer_of(whole, request)));
  }
}

TEST_P(AdaptersTest, AnAdapterThatFailsToLoadFailsOnlyItsRequests) {
  config_.lora.max_device_adapters = 1;
  EngineCore engine(config_, audited());
  const std::shared_ptr<AdapterWeights> broken = weights(1);
  broken->tensors.begin()->second.values[5] = std::numeric_limits<float>::infinity();
  const TemporaryFolder folder;
  save(*broken, folder);
  const std::vector<RequestId> ids =
      engine.submit({asking(AdapterRef{1, folder.path()}), asking(std::nullopt),
                     asking(AdapterRef{.id = 2, .weights = weights(2)})});
  EXPECT_NE(await_answer(engine, ids[0]).error.value_or("").find("not finite"), std::string::npos);
  EXPECT_EQ(await_answer(engine, ids[1]).tokens().size(), 1);
  EXPECT_EQ(await_answer(engine, ids[2]).tokens().size(), 1);
  EXPECT_TRUE(refuses("not finite", [&] { engine.load_adapter({.id = 1, .weights = broken}); }));
  EXPECT_EQ(engine.adapters().size(), 1);
}

TEST_P(AdaptersTest, AListThatIsRefusedReplacesNoAdapter) {
  config_.scheduler.max_queued_requests = 2;
  EngineCore engine(config_, audited());
  engine.load_adapter({.id = 1, .weights = weights(1)});
  const Request replacing = asking(AdapterRef{.id = 1, .weights = weights(2, 16)});
  EXPECT_THROW(engine.submit({replacing, Request{}}), InvalidArgument);
  EXPECT_EQ(engine.adapters().at(0).rank, 8);
  Request out_of_range = replacing;
  out_of_range.prompt.push_back(kTinyVocab);
  EXPECT_THROW(engine.submit({out_of_range}), InvalidArgument);
  EXPECT_EQ(engine.inspect_adapter(*replacing.adapter).vocab_size, kTinyVocab);
  EXPECT_EQ(engine.adapters().at(0).rank, 8);
  EXPECT_THROW(engine.submit({replacing, replacing, replacing}), QueueFull);
  EXPECT_EQ(engine.adapters().at(0).rank, 8);
}

}  // namespace
}  // namespace tokenmill
