#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <set>

#include "runner/step_shape.h"
#include "simulation.h"

namespace tokenmill {
namespace {

using Ints = std::vector<int>;

Ints widths(const StepPlan& plan) {
  Ints tokens;
  tokens.reserve(plan.spans.size());
  for (const Span& span : plan.spans) tokens.push_back(span.tokens);
  return tokens;
}

TEST(Scheduler, MixesPromptChunksWithDecodes) {
  Simulation sim({.rows = 8});
  sim.submit(token_range(0, 3), 9);
  sim.submit(token_range(10, 14), 9);
  for (const Ints& step : {Ints{3, 5}, Ints{1, 7}, Ints{1, 2}, Ints{1, 1}}) {
    EXPECT_EQ(widths(sim.step()), step);
  }
}

TEST(Scheduler, ChunkingPoliciesShareTheStep) {
  const auto first_step = [](ChunkingPolicy policy, bool chunked = true) {
    Simulation sim({.rows = 16, .policies = {.chunking = policy}, .chunked_prefill = chunked});
    sim.submit(token_range(0, 12), 1);
    sim.submit(token_range(20, 12), 1);
    sim.submit(token_range(40, 2), 1);
    return widths(sim.launch());
  };
  EXPECT_EQ(first_step(ChunkingPolicy::kFirstComeFirstServed), (Ints{12, 4}));
  EXPECT_EQ(first_step(ChunkingPolicy::kEqualProgress), (Ints{2, 7, 7}));
  EXPECT_EQ(first_step(ChunkingPolicy::kForceChunk), (Ints{4, 4, 2}));
  EXPECT_EQ(first_step(ChunkingPolicy::kFirstComeFirstServed, false), (Ints{12}));
}

TEST(Scheduler, CancelledRequestKeepsItsPagesWhileAStepCanWriteThem) {
  Simulation sim({.pages = 2});
  const RequestId first = sim.submit(token_range(0, 6), 2);
  sim.submit(token_range(20, 7), 2);
  EXPECT_EQ(widths(sim.launch()), Ints{6});
  sim.scheduler().cancel(first);
  EXPECT_EQ(sim.outcome(first).reasons.at(0), FinishReason::kCancelled);
  EXPECT_TRUE(sim.launch().empty());
  sim.commit();
  EXPECT_EQ(widths(sim.step()), Ints{7});
  sim.finish();
}

TEST(Scheduler, ThreeRequestsGrowingToFourPagesFinishInSix) {
  for (const auto policy : {CapacityPolicy::kGuaranteedNoEvict, CapacityPolicy::kMaxUtilization}) {
    Simulation sim({.pages = 6, .depth = 2, .policies = {.capacity = policy}});
    for (int i = 0; i < 3; ++i) sim.submit(token_range(10 * i, 3), 14);
    sim.finish();
    for (int i = 0; i < 3; ++i) {
      EXPECT_EQ(sim.outcome(i + 1).tokens.at(0), Simulation::expected(token_range(10 * i, 3), 14));
    }
    EXPECT_EQ(sim.scheduler().statistics().preemptions > 0,
              policy == CapacityPolicy::kMaxUtilization);
  }
}

// A long chunk can spread a window's pages over slabs that another kind of state then lacks.
TEST(Scheduler, TheLongestSequenceEndsInTheLeastPoolThatHoldsIt) {
  std::int64_t preemptions = 0;
  for (const Ints& windows : {Ints{9}, Ints{0, 9}, Ints{0, 6, 19}}) {
    for (int bytes = 64; bytes <= 768; bytes += 64) {
      for (const int depth : {1, 2}) {
        Simulation sim(
            {.rows = 40, .depth = depth, .windows = windows, .window_bytes = bytes, .longest = 38});
        sim.cached_tokens({.prompt = token_range(0, 35), .stop = {.max_tokens = 4}});
        preemptions += sim.scheduler().statistics().preemptions;
      }
    }
  }
  EXPECT_GT(preemptions, 0);
}

// The first needs a slab, and preempting the second frees only pages, or only after a move.
TEST(Scheduler, APreemptedRequestStaysOutUntilAnOlderOneHasRun) {
  Simulation sim({.host_pages = 16,
                  .page_tokens = 8,
                  .rows = 31,
                  .depth = 2,
                  .windows = {0, 4, 20},
                  .policies = {CapacityPolicy::kMaxUtilization, ChunkingPolicy::kEqualProgress},
                  .window_bytes = 512,
                  .longest = 38});
  const RequestId older = sim.submit(token_range(0, 7), 10);
  const RequestId younger = sim.submit(token_range(0, 12), 7);
  sim.finish();
  EXPECT_EQ(sim.outcome(older).tokens.at(0), Simulation::expected(token_range(0, 7), 10));
  EXPECT_EQ(sim.outcome(younger).tokens.at(0), Simulation::expected(token_range(0, 12), 7));
  EXPECT_GT(sim.outcome(younger).metrics.preemptions, 0);
}

TEST(Scheduler, AdmitsByProjectedPeakRatherThanFullLengths) {
  Simulation sim({.pages = 10});
  sim.submit(token_range(0, 4), 29);   // grows to 8 pages
  sim.submit(token_range(10, 4), 13);  // is gone, with its 4, when the first has 4
  sim.submit(token_range(20, 4), 13);  // would make that peak 12
  EXPECT_EQ(widths(sim.step()), (Ints{4, 4}));
  sim.finish();
  EXPECT_EQ(sim.scheduler().statistics().preemptions, 0);
}

// In each, two sequences ask for the last pages in one plan, and only one may have them.
TEST(Scheduler, PagesGrantedInOnePlanLeaveAnOrderToFinishIn) {
  using enum ChunkingPolicy;
  struct Case {
    int pages;
    int rows;
    ChunkingPolicy chunking;
    std::vector<std::pair<int, int>> lengths;  // in and out
  };
  for (const Case& one :
       {Case{20, 21, kEqualProgress, {{5, 10}, {12, 14}, {8, 12}, {15, 8}, {17, 1}, {13, 6}}},
        Case{11, 22, kForceChunk, {{1, 7}, {7, 15}, {17, 1}, {2, 9}, {6, 11}}},
        Case{15, 19, kForceChunk, {{12, 16}, {5, 9}, {14, 6}, {4, 13}, {17, 2}}}}) {
    Simulation sim({.pages = one.pages,
                    .rows = one.rows,
                    .policies = {.chunking = one.chunking},
                    .cache = {.block_reuse = false}});
    for (const auto& [in, out] : one.lengths) sim.submit(token_range(0, in), out);
    sim.finish();
    EXPECT_EQ(sim.scheduler().statistics().preemptions, 0) << one.pages;
  }
}

TEST(Scheduler, StaticBatchWaitsForTheWholeBatch) {
  Simulation sim({.slots = 2, .policies = {.capacity = CapacityPolicy::kStaticBatch}});
  sim.submit(token_range(0, 3), 1);
  const RequestId slow = sim.submit(token_range(10, 3), 6);
  const RequestId next = sim.submit(token_range(20, 3), 1);
  sim.finish();
  EXPECT_EQ(sim.outcome(next).finished_at, sim.outcome(slow).finished_at + 1);
}

TEST(Scheduler, PriorityGoesFirstAndNothingStarves) {
  Simulation sim({.slots = 1, .policies = {.queue = QueuePolicy::kPriority}});
  const auto submit = [&](float priority) {
    return sim.submit({.prompt = {1}, .stop = {.max_tokens = 1}, .priority = priority});
  };
  const RequestId low = submit(0);
  const RequestId middle = submit(0.5F);
  const RequestId high = submit(1);
  for (int step = 0; step < 100; ++step) {
    sim.step();
    if (step > 0) submit(1);
  }
  EXPECT_EQ(sim.outcome(high).finished_at, 1);
  EXPECT_EQ(sim.outcome(middle).finished_at, 2);
  EXPECT_EQ(sim.outcome(low).finished_at, WaitingQueue::kMostOvertakes + 1);
}

TEST(Scheduler, ARequestThatWaitsForPagesGivesWayOnlySoOften) {
  Simulation sim({.pages = 2, .policies = {.queue = QueuePolicy::kPriority}});
  int first = 0;
  const auto submit = [&](float priority) {
    return sim.submit(
        {.prompt = token_range(++first, 5), .stop = {.max_tokens = 3}, .priority = priority});
  };
  submit(0.5F);
  const RequestId low = submit(0);
  sim.step();
  std::vector<RequestId> high(WaitingQueue::kMostOvertakes + 1);
  for (RequestId& id : high) id = submit(1);
  sim.finish();
  EXPECT_GT(sim.outcome(low).finished_at, sim.outcome(high.end()[-2]).finished_at);
  EXPECT_LT(sim.outcome(low).finished_at, sim.outcome(high.back()).finished_at);
}

TEST(Scheduler, ALargeRequestIsNotStarvedBySmallOnes) {
  Simulation sim({.pages = 8});
  sim.submit(token_range(0, 3), 6);
  sim.step();
  const RequestId large = sim.submit(token_range(5, 30), 3);
  for (int step = 0; step < 20; ++step) {
    sim.submit(token_range(step, 2), 6);
    sim.step();
  }
  EXPECT_GT(sim.outcome(large).finished_at, 0);
}

TEST(Scheduler, AWideRequestGetsAsManyRowsAsTheOthersWhileTheyRun) {
  Simulation sim({.pages = 256, .slots = 32, .rows = 64, .fair_rows = true});
  const Request wide{.prompt = token_range(0, 2), .stop = {.max_tokens = 12}, .n = 20};
  const RequestId id = sim.submit(wide);
  for (int step = 0; step < 4; ++step) sim.step();
  sim.submit(token_range(10, 1), 3);
  sim.submit(token_range(20, 1), 2);
  std::multiset<int> slots;
  for (const std::size_t spans : {3, 4, 2}) {
    const StepPlan plan = sim.step();
    ASSERT_EQ(plan.spans.size(), spans);
    for (const Span& span : plan.spans) slots.insert(span.slot);
  }
  for (int slot = 0; slot < wide.n; ++slot) EXPECT_LE(slots.count(slot), 1);
  EXPECT_EQ(widths(sim.launch()), Ints(16, 1));
  sim.finish();
  EXPECT_EQ(sim.outcome(id).tokens.at(19), Simulation::expected(wide.prompt, 12));
}

TEST(Scheduler, ADecodingStepKnowsWhenItsContextIsNoLongerShort) {
  Simulation sim({.pages = 2048, .rows = 2048, .longest = 2100});
  sim.submit(token_range(0, 2040), 20);
  for (int step = 0; step < 12; ++step) {
    EXPECT_EQ(exact_shape(sim.step()).short_contexts, step >= 1 && step <= 8) << step;
  }
}

TEST(Scheduler, AWideRequestTakesShortStepsUnlessOthersWaitForItsSlots) {
  Simulation sim({.pages = 512, .slots = 80, .rows = 128, .fair_rows = true});
  sim.submit({.prompt = token_range(0, 1), .stop = {.max_tokens = 8}, .n = 79});
  for (int step = 0; step < 6; ++step) sim.step();
  EXPECT_EQ(widths(sim.step()), Ints(16, 1));
  sim.submit(token_range(10, 1), 9);
  sim.submit(token_range(20, 1), 9);
  sim.step();
  EXPECT_EQ(widths(sim.step()), Ints(80, 1));
  sim.finish();
}

// Its lists take nearly a sixteenth of the heap.
Request with_long_lists(int first_token, int choices) {
  Request request{.prompt = token_range(first_token, 2), .stop = {.max_tokens = 6}, .n = choices};
  request.sampling.bad_sequences = {std::vector<Token>(kMaxListWords - 1)};
  return request;
}

TEST(Scheduler, ChoicesShareOneCopyOfLongLists) {
  Simulation sim({.pages = 256, .slots = 32, .rows = 64});
  sim.submit(with_long_lists(0, 32));
  std::size_t uploaded = 0;
  std::size_t widest = 0;
  std::set<int> places;
  for (StepPlan plan = sim.step(); !plan.empty(); plan = sim.step()) {
    uploaded += plan.lists.size();
    widest = std::max(widest, plan.spans.size());
    for (const SlotSetup& setup : plan.setups) places.insert(setup.settings.bad_sequences.first);
  }
  EXPECT_EQ(uploaded, kMaxListWords);
  EXPECT_EQ(places.size(), 1);
  EXPECT_EQ(widest, 32);
  sim.scheduler().audit();
}

TEST(Scheduler, ARequestPassesThoseThatWaitForRoomForTheirLists) {
  Simulation sim({.pages = 256, .slots = 32, .rows = 64});
  RequestId last = 0;
  for (int i = 0; i < 20; ++i) last = sim.submit(with_long_lists(i, 1));
  const RequestId plain =
      sim.submit({.prompt = {40}, .stop = {.max_tokens = 1, .end_tokens = {1}}});
  sim.finish();
  EXPECT_LT(sim.outcome(plain).finished_at, sim.outcome(1).finished_at);
  EXPECT_EQ(sim.outcome(last).tokens.at(0), Simulation::expected(token_range(19, 2), 6));
}

TEST(Scheduler, StopsInsideAcceptedDrafts) {
  const std::vector<Token> prompt = token_range(0, 5);
  const std::vector<Token> output = Simulation::expected(prompt, 12);
  for (int stop = 2; stop < 12; ++stop) {
    Simulation sim({.depth = 2, .drafts = 5});
    const RequestId id = sim.submit(
        {.prompt = prompt,
         .stop = {.max_tokens = 7, .stop_sequences = {{output[stop - 1], output[stop]}}}});
    sim.finish();
    EXPECT_EQ(sim.outcome(id).tokens.at(0), Simulation::expected(prompt, std::min(stop + 1, 7)));
    EXPECT_EQ(sim.outcome(id).reasons.at(0),
              stop < 7 ? FinishReason::kStopSequence : FinishReason::kLength);
  }
}

TEST(Scheduler, AForkedProcessDrawsSeedsOfItsOwn) {
  const auto draw = [] { return RequestState({.prompt = {1}}, 8).settings.seed; };
  draw();
  std::array<int, 2> ends{};
  ASSERT_EQ(pipe(ends.data()), 0);
  const pid_t child = fork();
  ASSERT_GE(child, 0);
  const std::uint64_t own = draw();
  if (child == 0) _exit(write(ends[1], &own, sizeof(own)) < 0 ? 1 : 0);
  close(ends[1]);
  std::uint64_t theirs = 0;
  EXPECT_EQ(read(ends[0], &theirs, sizeof(theirs)), sizeof(theirs));
  close(ends[0]);
  waitpid(child, nullptr, 0);
  EXPECT_NE(own, theirs);
}

SimulationSetup random_simulation(std::mt19937& random) {
  const auto pick = [&](int least, int most) { return least + int(random() % (most - least + 1)); };
  SimulationSetup setup{.pages = pick(10, 30),
                        .host_pages = pick(0, 1) * pick(1, 40),
                        .slots = pick(1, 8),
                        .rows = pick(1, 40),
                        .depth = pick(1, 4),
                        .drafts = pick(0, 1) * pick(1, 6),
                        .recurrent = pick(0, 3) == 0,
                        .lookahead = pick(0, 1)};
  if (pick(0, 3) == 0) setup.windows = {pick(1, 12)};
  if (pick(0, 3) == 0) setup.windows = {0, pick(1, 12), 0};
  setup.policies = {.capacity = CapacityPolicy(pick(0, 2)),
                    .chunking = ChunkingPolicy(pick(0, 2)),
                    .queue = QueuePolicy::kPriority};
  setup.cache = {.block_reuse = pick(0, 4) > 0,
                 .partial_reuse = pick(0, 4) > 0,
                 .copy_on_partial_reuse = pick(0, 4) > 0,
                 .event_buffer_size = 1};
  return setup;
}

TEST(Scheduler, RandomWorkloadsEndOnceWithTheRightTokens) {
  Statistics seen;
  for (int seed = 0; seed < 600; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto below = [&](int bound) { return static_cast<int>(random() % bound); };
    SimulationSetup setup = random_simulation(random);
    setup.tile_rows = seed % 4;
    setup.fair_rows = seed % 7 == 0;
    Simulation sim(setup);
    std::vector<Request> requests;
    std::set<RequestId> cancelled;
    for (int i = 1; i <= 24; ++i) {
      Request request{.prompt = token_range(below(2), 1 + below(22)),
                      .stop = {.max_tokens = 1 + below(16), .stop_tokens = Ints(below(3), -1)},
                      .output = {.streaming = below(2) == 0},
                      .n = below(4) == 0 ? 3 : 1,
                      .priority = static_cast<float>(below(3)) / 2,
                      .cache = {.salt = below(5) == 0 ? "other" : ""}};
      request.prompt[below(int(request.prompt.size()))] += below(2);
      if (setup.fair_rows && i % 10 == 2) request.n = 20;
      if (i % 3 == 0) {  // the next turn of an earlier one
        const Request& earlier = requests[i - 3];
        const auto reply = Simulation::expected(earlier.prompt, earlier.stop.max_tokens);
        if (earlier.prompt.size() + reply.size() <= 22) {
          request.prompt = earlier.prompt;
          request.prompt.insert(request.prompt.end(), reply.begin(), reply.end());
        }
      }
      if (below(8) == 0) request.output.prompt_logprobs = 0;
      if (below(4) == 0) {
        request.cache.prompt_retention = {
            {below(8), {}, {below(101), std::chrono::milliseconds(below(20))}}};
      }
      sim.submit(requests.emplace_back(request));
      for (int steps = below(2) * below(12); steps > 0; --steps) {
        sim.step();
        sim.now += std::chrono::milliseconds(1);
      }
      if (below(8) == 0) sim.scheduler().cancel(*cancelled.insert(1 + below(i)).first);
      sim.scheduler().audit();
    }
    sim.finish();
    for (RequestId id = 1; id <= requests.size(); ++id) {
      const Request& request = requests[id - 1];
      ASSERT_GE(sim.outcome(id).finished_at, 0);
      ASSERT_EQ(sim.outcome(id).tokens.size(), request.n);
      for (const auto& [choice, tokens] : sim.outcome(id).tokens) {
        const int length = cancelled.contains(id) ? int(tokens.size()) : request.stop.max_tokens;
        ASSERT_EQ(tokens, Simulation::expected(request.prompt, length));
      }
    }
    const Statistics stats = sim.scheduler().statistics();
    if (setup.policies.capacity != CapacityPolicy::kMaxUtilization && setup.windows == Ints{0} &&
        !setup.recurrent) {
      ASSERT_EQ(stats.preemptions, 0);
    }
    seen.preemptions += stats.preemptions;
    seen.cached_tokens += stats.cached_tokens;
    seen.kv_cache.onboarded_blocks += stats.kv_cache.onboarded_blocks;
  }
  EXPECT_GT(seen.preemptions, 100);
  EXPECT_GT(seen.cached_tokens, 10000);
  EXPECT_GT(seen.kv_cache.onboarded_blocks, 100);
}

// A step takes 20 ms, and 1 ms for each row of a prompt: four decoding steps allow up to 61 rows.
TEST(Scheduler, BoundsTheTimeThatStreamsWaitForPrompts) {
  for (const bool streaming : {true, false}) {
    Simulation sim({.pages = 1024, .rows = 256, .cache = {.block_reuse = false}, .pace_unit = 16});
    const auto step = [&] {
      const int rows = sim.launch().totals.rows;
      sim.now += std::chrono::milliseconds(19 + rows);
      sim.commit();
      return rows;
    };
    sim.submit({.prompt = token_range(0, 4),
                .stop = {.max_tokens = 60},
                .output = {.streaming = streaming}});
    for (int i = 0; i < 5; ++i) step();
    for (int i = 0; i < 3; ++i) sim.submit(token_range(i, 400), 1);
    int widest = 0;
    for (int i = 0; i < 12; ++i) widest = std::max(widest, step());
    EXPECT_LE(widest, streaming ? 61 : 256);
    EXPECT_GE(widest, streaming ? 48 : 256);
    sim.finish();
  }
}

TEST(Scheduler, SetsNoPaceWhereTheSlotsLimitTheBatch) {
  Simulation sim(
      {.pages = 96, .slots = 8, .rows = 256, .cache = {.block_reuse = false}, .pace_unit = 16});
  for (int i = 0; i < 100; ++i) sim.submit(token_range(i, 16), 16);
  EXPECT_EQ(sim.launch().totals.rows, 8 * 16);
}

// The pool holds 16 of these requests at their mean length, so an even step has 32 rows.
TEST(Scheduler, SpreadsPromptsEvenlyOnlyWhileMoreAreOpenThanFit) {
  for (const int requests : {12, 100}) {
    Simulation sim(
        {.pages = 96, .slots = 64, .rows = 256, .cache = {.block_reuse = false}, .pace_unit = 16});
    for (int i = 0; i < requests; ++i) sim.submit(token_range(i, 16), 16);
    for (int step = 0; step < (requests == 12 ? 1 : 40); ++step) {
      const int rows = sim.step().totals.rows;
      if (step < 6) {
        EXPECT_EQ(rows, requests == 12 ? 12 * 16 : 32);
      }
      EXPECT_TRUE(requests == 12 || rows <= 32);
    }
    sim.finish();
    for (int i = 0; i < requests; ++i) {
      EXPECT_EQ(sim.outcome(i + 1).tokens.at(0), Simulation::expected(token_range(i, 16), 16));
    }
  }
}

TEST(Scheduler, SetsNoPaceForRepliesThatEndFarShortOfTheirLimit) {
  Simulation sim({.pages = 96,
                  .slots = 64,
                  .rows = 256,
                  .policies = {.capacity = CapacityPolicy::kMaxUtilization},
                  .cache = {.block_reuse = false},
                  .pace_unit = 16});
  const auto submit = [&](int first) {
    sim.submit({.prompt = token_range(first, 16),
                .stop = {.max_tokens = 200, .stop_tokens = token_range(0, Simulation::kVocab)}});
  };
  submit(0);
  sim.finish();
  for (int i = 0; i < 12; ++i) submit(i);
  EXPECT_EQ(sim.launch().totals.rows, 12 * 16);
  sim.finish();
}

// Runs the step that reads the prompts of `count` requests, and the one after it.
void start_decoding(Simulation& sim, int count, int max_tokens) {
  for (int i = 0; i < count; ++i) sim.submit(token_range(i, 1), max_tokens);
  for (int step = 0; step < 2; ++step) ASSERT_EQ(sim.step().totals.rows, count);
}

SimulationSetup with_tiles() {
  return {
      .pages = 4096, .slots = 256, .rows = 256, .cache = {.block_reuse = false}, .tile_rows = 32};
}

TEST(Scheduler, RestsOnlyTheFewRowsThatWouldOpenATile) {
  const std::map<int, int> rows_by_sequences{{2, 2},   {31, 31}, {32, 32},   {34, 32},  {35, 35},
                                             {68, 64}, {69, 69}, {200, 192}, {201, 201}};
  for (const auto& [sequences, rows] : rows_by_sequences) {
    Simulation sim(with_tiles());
    start_decoding(sim, sequences, 8);
    EXPECT_EQ(sim.launch().totals.rows, rows) << sequences;
  }
}

TEST(Scheduler, SequencesRestInTurns) {
  constexpr int kSequences = 67;  // three are skipped in each step
  Simulation sim(with_tiles());
  start_decoding(sim, kSequences, 80);
  std::map<int, int> steps_by_slot;
  for (int step = 0; step < kSequences; ++step) {
    for (const Span& span : sim.step().spans) ++steps_by_slot[span.slot];
  }
  ASSERT_EQ(steps_by_slot.size(), kSequences);
  for (const auto& [slot, steps] : steps_by_slot) EXPECT_EQ(steps, 64) << slot;
  sim.finish();
  for (int i = 0; i < kSequences; ++i) {
    EXPECT_EQ(sim.outcome(i + 1).tokens.at(0), Simulation::expected(token_range(i, 1), 80));
  }
}

TEST(Scheduler, CallsBackARestingSequenceForOneThatHasNoMoreToPlan) {
  Simulation sim(with_tiles());
  for (int i = 0; i < 34; ++i) sim.submit(token_range(i, 1), i < 33 ? 20 : 2);
  for (int step = 0; step < 2; ++step) ASSERT_EQ(sim.launch().totals.rows, 34);
  EXPECT_EQ(sim.launch().totals.rows, 32);
  sim.finish();
}

}  // namespace
}  // namespace tokenmill
