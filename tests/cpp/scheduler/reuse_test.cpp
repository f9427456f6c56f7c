#include <gtest/gtest.h>

#include "simulation.h"

namespace tokenmill {
namespace {

std::vector<Token> joined(std::vector<Token> head, const std::vector<Token>& tail) {
  head.insert(head.end(), tail.begin(), tail.end());
  return head;
}

TEST(Reuse, SaltsFencePrefixesOff) {
  Simulation sim({});
  EXPECT_EQ(sim.probe(token_range(0, 9), {.salt = "p"}), 0);
  EXPECT_EQ(sim.probe(token_range(0, 9), {.salt = "q"}), 0);
  EXPECT_EQ(sim.probe(token_range(0, 9), {.salt = "p"}), 8);
  EXPECT_EQ(sim.probe(token_range(0, 9)), 0);
}

TEST(Reuse, APrefixMayEndInsideAPage) {
  const auto hit = [](const SimulationSetup& setup) {
    Simulation sim(setup);
    sim.probe(token_range(0, 12));
    return sim.probe(joined(token_range(0, 7), token_range(30, 5)));
  };
  EXPECT_EQ(hit({}), 7);
  EXPECT_EQ(hit({.lookahead = 1}), 6);
  EXPECT_EQ(hit({.pages = 3}), 4);  // no room for the copy beside its source
  EXPECT_EQ(hit({.cache = {.partial_reuse = false}}), 4);
  EXPECT_EQ(hit({.cache = {.block_reuse = false}}), 0);
}

TEST(Reuse, RoutedExpertsOfHitsShareABudgetPerStep) {
  Simulation sim({.rows = 64, .depth = 2, .drafts = 2, .output_backlog = 13});
  const std::vector<Token> prompt = token_range(0, 30);
  sim.probe(prompt);
  const Request request{
      .prompt = prompt, .stop = {.max_tokens = 9}, .output = {.routed_experts = true}};
  const std::vector ids{sim.submit(request), sim.submit(request), sim.submit(request)};
  sim.finish();
  for (const RequestId id : ids) {
    EXPECT_EQ(sim.outcome(id).metrics.cached_tokens, 13);
    EXPECT_EQ(sim.outcome(id).routes, joined(prompt, Simulation::expected(prompt, 8)));
  }
}

TEST(Reuse, TheNextTurnResumesAfterTheReply) {
  Simulation sim({.depth = 2});
  const std::vector<Token> prompt = token_range(0, 5);
  sim.cached_tokens({.prompt = prompt, .stop = {.max_tokens = 6}});
  EXPECT_EQ(sim.probe(joined(joined(prompt, Simulation::expected(prompt, 6)), {1})), 10);
}

TEST(Reuse, RequestsThatArriveTogetherComputeTheirPrefixOnce) {
  Simulation sim({.rows = 64, .depth = 2});
  for (int i = 0; i < 5; ++i) sim.submit(joined(token_range(0, 20), {30 + i}), 2);
  sim.finish();
  EXPECT_EQ(sim.scheduler().statistics().prompt_tokens, 20 + 5);
}

TEST(Reuse, ChoicesShareThePromptEvenWithReuseOff) {
  for (const bool recurrent : {false, true}) {
    Simulation sim({.rows = 64, .recurrent = recurrent, .cache = {.block_reuse = false}});
    sim.submit({.prompt = token_range(0, 21), .stop = {.max_tokens = 4}, .n = 4});
    sim.finish();
    EXPECT_EQ(sim.scheduler().statistics().prompt_tokens, 20 + 4);
    EXPECT_EQ(sim.scheduler().statistics().kv_cache.cached_blocks, 0);
  }
}

TEST(Reuse, RecurrentStateResumesOnlyFromASnapshot) {
  Simulation sim({.recurrent = true});
  EXPECT_EQ(sim.probe(token_range(0, 18)), 0);
  EXPECT_EQ(sim.probe(token_range(0, 30)), 16);
  // The first to branch off leaves a snapshot there for the next.
  EXPECT_EQ(sim.probe(joined(token_range(0, 9), token_range(30, 9))), 0);
  EXPECT_EQ(sim.probe(joined(token_range(0, 9), token_range(40, 9))), 8);
}

TEST(Reuse, RecurrentStateResumesAtTheEndOfAReplyThatIsKeptWhole) {
  const std::vector<Token> prompt = token_range(0, 6);
  for (int reply = 4; reply < 12; ++reply) {
    for (const int lookahead : {0, 1}) {
      Simulation sim({.depth = 3, .drafts = 3, .recurrent = true, .lookahead = lookahead});
      sim.cached_tokens({.prompt = prompt, .stop = {.max_tokens = reply}});
      std::vector<Token> kept = joined(prompt, Simulation::expected(prompt, reply));
      // The second finds the reply's end beside the whole blocks that the first has left.
      for (const int question : {20, 30}) {
        EXPECT_EQ(sim.probe(joined(kept, token_range(question, 9))), 5 + reply);
      }
      kept[4 + reply] = (kept[4 + reply] + 1) % Simulation::kVocab;
      EXPECT_LT(sim.probe(joined(kept, token_range(40, 9))), 5 + reply);
    }
  }
}

TEST(Reuse, AReplyThatTheDeviceRunsPastLeavesNoSnapshot) {
  const std::vector<Token> prompt = token_range(0, 6);
  const std::vector<Token> reply = Simulation::expected(prompt, 9);
  Simulation sim({.depth = 2, .recurrent = true});
  const RequestId id = sim.submit(
      {.prompt = prompt, .stop = {.max_tokens = 20, .stop_sequences = {{reply[7], reply[8]}}}});
  sim.finish();
  EXPECT_EQ(sim.outcome(id).tokens.at(0), reply);
  EXPECT_EQ(sim.probe(joined(joined(prompt, reply), {1})), 4);
}

TEST(Reuse, EvictsTheLeastRecentlyUsedFromItsEnd) {
  Simulation sim({.pages = 6, .cache = {.partial_reuse = false}});
  sim.probe(token_range(0, 9));
  sim.probe(token_range(10, 9));
  EXPECT_EQ(sim.probe(token_range(0, 9)), 8);
  sim.probe(token_range(20, 9));
  EXPECT_EQ(sim.probe(token_range(0, 9)), 8);
  EXPECT_EQ(sim.probe(token_range(10, 9)), 4);
}

TEST(Reuse, RetentionOutranksRecencyUntilItExpires) {
  Simulation sim({.pages = 5, .cache = {.partial_reuse = false}});
  const auto churn = [&] {
    for (const int first : {10, 20, 30}) sim.probe(token_range(first, 9));
  };
  const Retention precious{90, std::chrono::seconds(1)};
  sim.probe(token_range(0, 9), {.prompt_retention = {{4, 8, precious}}});
  churn();
  EXPECT_EQ(sim.probe(token_range(0, 9)), 8);
  sim.now += std::chrono::seconds(2);
  churn();
  EXPECT_EQ(sim.probe(token_range(0, 9)), 0);
}

TEST(Reuse, EvictedPagesComeBackFromTheHostUnlessTheirPriorityIsLow) {
  for (const int priority : {35, 10}) {
    Simulation sim({.pages = 5, .host_pages = 16, .depth = 2});
    sim.probe(token_range(0, 17), {.prompt_retention = {{0, {}, {priority}}}});
    sim.probe(token_range(20, 20));
    EXPECT_EQ(sim.probe(token_range(0, 17)), priority == 35 ? 16 : 0);
    EXPECT_EQ(sim.scheduler().statistics().kv_cache.onboarded_blocks, priority == 35 ? 4 : 0);
  }
}

TEST(Reuse, TheHostKeepsHigherPrioritiesThanThoseThatCome) {
  Simulation sim({.pages = 8, .host_pages = 8});
  sim.probe(token_range(0, 17), {.prompt_retention = {{0, {}, {100}}}});
  for (int first = 1; first < 7; ++first) sim.probe(token_range(first, 31));
  EXPECT_EQ(sim.probe(token_range(0, 17)), 16);
}

TEST(Reuse, ARecomputedBlockOutlastsItsOlderCopy) {
  Simulation sim({.pages = 4, .cache = {.partial_reuse = false}});
  const std::vector<Token> tokens = token_range(0, 8);
  sim.probe(tokens);
  // The last token is always computed, and with it the second block.
  EXPECT_EQ(sim.cached_tokens({.prompt = tokens, .stop = {.max_tokens = 7}}), 4);
  EXPECT_EQ(sim.probe(joined(tokens, Simulation::expected(tokens, 7))), 12);
}

TEST(Reuse, PagesBehindAWindowAreFreed) {
  Simulation sim({.pages = 4, .depth = 2, .windows = {6}});
  Simulation roomy({.windows = {6}});
  EXPECT_EQ(sim.cached_tokens({.prompt = token_range(0, 12), .stop = {.max_tokens = 8}}), 0);
  EXPECT_EQ(sim.scheduler().statistics().preemptions, 0);
  roomy.submit(token_range(0, 100), 50);
  while (!roomy.scheduler().idle()) {
    roomy.step();
    // Two or three for the window; the rest is the history, at a quarter of the cost.
    EXPECT_LE(roomy.scheduler().statistics().kv_cache.used_blocks, 11);
  }
  EXPECT_EQ(roomy.probe(token_range(0, 100)), 99);
}

TEST(Reuse, EventsMirrorTheCache) {
  using Kind = KvCacheEvent::Kind;
  Simulation sim({.pages = 6, .host_pages = 3, .cache = {.event_buffer_size = 1}});
  for (const int first : {0, 10, 0, 20, 30, 10}) sim.probe(token_range(first, 11));
  const std::vector<KvCacheEvent> events = sim.scheduler().take_events();
  EXPECT_EQ(events.at(0).blocks_per_level, (std::vector<std::int64_t>{6, 3}));
  EXPECT_EQ(events.at(1).tokens, token_range(0, 4));
  EXPECT_EQ(events.at(1).parent_hash, std::nullopt);
  EXPECT_EQ(events.at(2).parent_hash, events.at(1).block_hash);
  std::map<std::uint64_t, int> levels;
  std::uint64_t next_id = 0;
  for (const KvCacheEvent& event : events) {
    EXPECT_EQ(event.id, next_id++);
    if (event.kind == Kind::kStored) levels[event.block_hash] = event.level;
    if (event.kind == Kind::kUpdated) levels.at(event.block_hash) = event.level;
    if (event.kind == Kind::kRemoved) levels.erase(event.block_hash);
  }
  const KvCacheStats stats = sim.scheduler().statistics().kv_cache;
  EXPECT_GT(stats.evicted_blocks, 0);
  EXPECT_EQ(std::ssize(levels), stats.cached_blocks + stats.host_blocks);
  EXPECT_EQ(std::ranges::count_if(levels, [](const auto& block) { return block.second == 1; }),
            stats.host_blocks);
}

}  // namespace
}  // namespace tokenmill
