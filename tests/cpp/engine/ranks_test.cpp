// Several ranks, as threads on the CPU: who may join, how a pipeline is filled, and faults. The mix
// test holds their answers, and the Python tests have them as processes.
#include <gmock/gmock.h>
#include <poll.h>

#include <atomic>
#include <barrier>
#include <future>
#include <sstream>

#include "engine_fixture.h"
#include "parallel/channel.h"
#include "parallel/launch/rendezvous.h"
#include "ranks/pulse.h"
#include "ranks/sizes.h"
#include "support/bad_input.h"

namespace tokenmill {
namespace {

EngineConfig config_for_ranks(const TinyModel& model, const ParallelConfig& sizes) {
  EngineConfig config = model.config();
  config.max_batch_size = 8;
  config.max_num_tokens = config.max_seq_len = 128;
  config.cpu_threads = 1;
  config.kv_cache.max_tokens = 1024;
  config.parallel = sizes;
  return config;
}

Meeting gather_one(Rendezvous& rendezvous) { return Rendezvous::Impl::of(rendezvous).gather(1); }

void ignore_failure(Channel& /*channel*/, int /*peer*/, const WireError& /*error*/) {}

class RankOpsTest : public DeviceTest {};
TM_TEST_ON_EACH_DEVICE(RankOpsTest);

TEST_P(RankOpsTest, OtherRanksTokensHaveNoRow) {
  std::int32_t* ids = upload(std::vector<std::int32_t>{9, 10, 14, 15, 12});
  run(LocalIds{.ids = ids, .rows = 4, .first = 10, .count = 5, .out = ids}, stream());
  EXPECT_THAT(download(ids, 5), testing::ElementsAre(-1, 0, 4, -1, 12));
}

TEST_P(RankOpsTest, SlotsAdvanceAndKeepTheirSettings) {
  Slot* slots = upload(std::vector<Slot>(3, {.settings = {.max_length = 99}, .position = 1}));
  const std::vector<SlotProgress> progress{{2, 30, 7, 2, {8, 9}}, {0, 5, 6}};
  run(AdvanceSlots{upload(progress), 2, slots}, stream());
  std::vector<int> found;
  for (const Slot& slot : download(slots, 3)) {
    found.insert(found.end(), {slot.settings.max_length, slot.position, slot.newest,
                               slot.draft_count, slot.drafts[1]});
  }
  EXPECT_EQ(found, (std::vector{99, 5, 6, 0, 0, 99, 1, 0, 0, 0, 99, 30, 7, 2, 9}));
}

TEST(Rendezvous, AdmitsOnlyThoseWhoKnowItsSecretAndThenStopsListening) {
  Rendezvous rendezvous;
  const std::string ticket = rendezvous.ticket();
  std::string host;
  int port = 0;
  std::istringstream(ticket) >> host >> port;
  EXPECT_EQ(host, kLoopback);
  auto engine = std::async(std::launch::async, [&] { return gather_one(rendezvous); });

  const Socket silent = Socket::connect(host, port);
  const Socket babbling = Socket::connect(host, port);
  babbling.write(Bytes(1000, std::byte{0xff}));
  std::string wrong = ticket;
  wrong.back() = wrong.back() == '0' ? '1' : '0';
  EXPECT_TRUE(refuses<Error>("turned rank 0 away", [&] { join_meeting(wrong, 0); }));

  EXPECT_EQ(join_meeting(ticket, 0).members.size(), 1);
  EXPECT_TRUE(engine.get().is_local);
  Bytes reply(1);
  EXPECT_FALSE(silent.read(reply));
  EXPECT_FALSE(babbling.read(reply));
  EXPECT_TRUE(refuses<InvalidArgument>("served an engine", [&] { gather_one(rendezvous); }));
  EXPECT_NE(Rendezvous().ticket().substr(ticket.size() - 32), ticket.substr(ticket.size() - 32));
}

TEST(Channel, KeepsTagsApartAndNeverMakesASenderWait) {
  Rendezvous rendezvous;
  auto joining = std::async(std::launch::async, join_meeting, rendezvous.ticket(), 0);
  Channel engine(gather_one(rendezvous).sockets, ignore_failure);
  const Bytes large(16 << 20, std::byte{7});  // more than a socket holds
  {
    Channel rank(joining.get().sockets, ignore_failure);
    engine.send(0, Tag::kStep, large);
    rank.send(rank.engine(), Tag::kResults, large);
    rank.send(rank.engine(), Tag::kLogits, to_wire(5));
    EXPECT_EQ(rank.receive(rank.engine(), Tag::kStep).size(), large.size());
    EXPECT_EQ(from_wire<int>(engine.receive(0, Tag::kLogits)), 5);
  }
  EXPECT_EQ(engine.receive(0, Tag::kResults).size(), large.size());
  EXPECT_TRUE(refuses<Error>("rank 0 died", [&] { engine.receive(0, Tag::kResults); }));
}

void await_event(int handle, short event) {
  pollfd watched{handle, event, 0};
  ASSERT_EQ(poll(&watched, 1, 30'000), 1);
}

// Over loopback: the ranks' ends, and the engine's as `Channel` takes them.
struct Connections {
  explicit Connections(int count) : ranks(count), engine(count + 1) {
    const Socket listener = Socket::listen(true);
    for (int rank = 0; rank < count; ++rank) {
      ranks[rank] = Socket::connect(kLoopback, listener.port());
      await_event(listener.handle(), POLLIN);
      engine[rank] = listener.accept();
      handles.push_back(engine[rank].handle());
    }
  }

  // Returns once it has arrived. The message lacks its last `unsent` bytes.
  void say(int rank, Tag tag, const Bytes& body, std::uint64_t unsent = 0) const {
    const std::array<std::uint64_t, 2> head{static_cast<std::uint64_t>(tag), body.size() + unsent};
    ranks[rank].write(std::as_bytes(std::span(head)), body);
    await_event(handles[rank], POLLIN);
  }
  void hang_up(int rank) const {
    ranks[rank].hang_up();
    await_event(handles[rank], POLLRDHUP);
  }

  std::vector<Socket> ranks;
  std::vector<Socket> engine;
  std::vector<int> handles;  // of the engine's ends
};

enum class LastWords { kNone, kHalfAMessage, kFailure };

// Rank 3 keeps the engine's reader busy while rank 1 leaves, rank 2 dies and rank 0 follows.
TEST(Channel, TellsOfFailuresInTheOrderOfTheHangUpsHoweverLateItReads) {
  for (const LastWords last : {LastWords::kNone, LastWords::kHalfAMessage, LastWords::kFailure}) {
    Connections links(4);
    std::barrier meeting(2);
    std::vector<std::string> told;
    Channel engine(std::move(links.engine), [&](Channel&, int peer, const WireError& error) {
      told.push_back(error.message);
      if (peer != 3) return;
      meeting.arrive_and_wait();
      meeting.arrive_and_wait();
    });
    links.ranks[3].hang_up();
    meeting.arrive_and_wait();
    if (last == LastWords::kHalfAMessage) links.say(0, Tag::kResults, to_wire(1), 4);
    links.say(1, Tag::kGoodbye, {});
    links.hang_up(1);
    links.say(2, Tag::kResults, to_wire(7));
    links.hang_up(2);
    if (last == LastWords::kFailure) {
      links.say(0, Tag::kFailure, to_wire(WireError{.message = "no answer"}));
    } else {
      links.hang_up(0);
    }
    meeting.arrive_and_wait();

    for (int rank = 0; rank < 3; ++rank) {
      engine.await_departure(rank, std::chrono::steady_clock::now() + std::chrono::seconds(30));
    }
    EXPECT_THAT(told,
                testing::ElementsAre("rank 3 died", "rank 2 died",
                                     last == LastWords::kFailure ? "no answer" : "rank 0 died"));
    EXPECT_EQ(from_wire<int>(engine.receive(2, Tag::kResults)), 7);
  }
}

TEST(Pipeline, KeepsAStepOfOtherSequencesInFlightForEachStage) {
  const TinyModel model(R"({"num_hidden_layers": 3})");
  TestHooks hooks;
  int in_flight = 0;
  std::vector<std::pair<int, std::size_t>> launches;  // the steps in flight, and this one's spans
  hooks.deliver_plan = [&](const StepPlan& plan) {
    launches.emplace_back(++in_flight, plan.spans.size());
    return plan;
  };
  hooks.after_commit = [&](const Scheduler&) { --in_flight; };
  {
    ThreadedEngine engine(config_for_ranks(model, {.pipeline = 3}), hooks);
    const std::vector<Request> requests(6, {.prompt = {1}, .stop = {.max_tokens = 10}});
    for (const RequestId id : engine.core().submit(requests)) await_answer(engine.core(), id);
  }
  // One step for the prompts, and two to fill the pipeline.
  ASSERT_EQ(launches.size(), 1 + 3 * 9);
  EXPECT_THAT(std::span(launches).subspan(3, 21), testing::Each(testing::Pair(3, 2)));
}

// On the second rank of its stage, it runs `fault` in each call after the good ones.
void add_faulty_drafter(TestHooks& hooks, int good_calls, const std::function<void()>& fault) {
  add_drafter(hooks, 1, [=](Step& step, const DraftInputs& /*in*/) mutable {
    if (step.ranks().rank() == 1 && good_calls-- <= 0) fault();
    step.all_reduce(step.scratch(1, 8, DType::kF32));  // where the first waits for it
  });
}

TEST(RankFault, EndsTheStartOrEveryRequestWithItsOwnReason) {
  const TinyModel model;
  const EngineConfig config = config_for_ranks(model, {.tensor = 2, .pipeline = 2});
  TestHooks hooks;
  const auto burn = [] { throw DeviceError("the card is on fire"); };
  add_faulty_drafter(hooks, 0, burn);
  EXPECT_TRUE(
      refuses<DeviceError>("rank 3: the card is on fire", [&] { ThreadedEngine(config, hooks); }));

  add_faulty_drafter(hooks, 6, burn);
  TestHooks warming = hooks;
  warming.warms_up_on_cpu = true;
  EXPECT_TRUE(refuses<DeviceError>("rank 3: the card is on fire",
                                   [&] { ThreadedEngine(config, warming); }));

  ThreadedEngine engine(config, hooks);
  const std::vector<Request> requests(3, {.prompt = {1}, .stop = {.max_tokens = 50}});
  for (const RequestId id : engine.core().submit(requests)) {
    EXPECT_EQ(await_answer(engine.core(), id).error, "rank 3: the card is on fire");
  }
}

TEST(RankFault, ARankThatIsStuckInAStepIsNamedAndNotTheOneThatWaitsForIt) {
  const TinyModel model;
  std::promise<void> let_go;
  TestHooks hooks{.rank_patience = {std::chrono::milliseconds(10), 6000, 100}};
  std::atomic<bool> started = false;
  add_faulty_drafter(hooks, 0, [&started, until = let_go.get_future().share()] {
    if (started) until.wait_for(kDeadline);
  });
  ThreadedEngine engine(config_for_ranks(model, {.tensor = 2}), hooks);
  started = true;
  EXPECT_EQ(answer_of(engine.core(), {.prompt = {1}}).error,
            "rank 1 hung: no progress in a step for 1 s");
  let_go.set_value();
}

TEST(RankFault, ARankThatStopsInsideAMessageIsNamedAlone) {
  Connections links(2);
  links.say(1, Tag::kResults, Bytes(50), 50);
  Channel engine(std::move(links.engine), ignore_failure);
  std::vector<Socket> to_engine(3);
  to_engine[2] = std::move(links.ranks[0]);
  Channel sound(std::move(to_engine), ignore_failure);
  const PulseServer answers(sound);

  std::promise<std::string> told;
  const RankWatch watch(engine, {std::chrono::milliseconds(10), 100, 100},
                        [&](const WireError& hang) { told.set_value(hang.message); });
  EXPECT_EQ(told.get_future().get(), "rank 1 hung: no answer for 1 s");
}

TEST(Sizes, AreCheckedWhateverPatternsNameTheQuantisedLayers) {
  const TinyModel model(R"json({"quantization_config": {"quant_method": "fp8",
      "weight_block_size": [128, 128], "ignored_layers": ["re:.*(gate|head)$"]}})json");
  EXPECT_TRUE(refuses<InvalidArgument>(
      "128x128 blocks", [&] { check_config(config_for_ranks(model, {.tensor = 2})); }));
}

TEST(Sizes, ExpertsStayWholeWhereTheirBlocksOfScalesCannotBeCut) {
  const TinyModel model(R"({"model_type": "qwen3_moe", "num_attention_heads": 4, "head_dim": 128,
      "moe_intermediate_size": 256, "num_experts": 4, "num_experts_per_tok": 2,
      "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}})");
  EXPECT_EQ(settle_parallel_sizes(config_for_ranks(model, {.tensor = 2})).experts, 1);
  EXPECT_EQ(settle_parallel_sizes(config_for_ranks(model, {.tensor = 4})).experts, 2);
  EXPECT_TRUE(refuses<InvalidArgument>("these do: 2, 4", [&] {
    check_config(config_for_ranks(model, {.tensor = 4, .experts = 1}));
  }));
}

}  // namespace
}  // namespace tokenmill
