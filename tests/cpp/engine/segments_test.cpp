#include <gmock/gmock.h>

#include <cmath>
#include <random>

#include "base/format.h"
#include "engine_fixture.h"

namespace tokenmill {
namespace {

class SegmentsTest : public EngineFixture {
 protected:
  using enum SegmentKind;

  static Request request_with(std::vector<InputSegment> segments, int length = 40) {
    return {.prompt = tiny_prompt(length),
            .stop = {.max_tokens = 4},
            .output = {.generation_logits = true},
            .segments = std::move(segments)};
  }
  template <class Change>
  static InputSegment changed(InputSegment segment, const Change& change) {
    const auto content = std::make_shared<SegmentContent>(*segment.content);
    change(*content);
    segment.content = content;
    return segment;
  }
  static TestHooks with_tower(int deepstack_layers = 0) {
    TestHooks hooks = audited();
    add_stand_in_tower(hooks, deepstack_layers);
    return hooks;
  }
  static std::vector<float> logits_of(EngineCore& engine, const Request& request) {
    return answer_of(engine, request).choices.at(0).logits;
  }
};
TM_TEST_ON_EACH_DEVICE(SegmentsTest);

TEST_P(SegmentsTest, TheEmbeddingsOfTokensGiveWhatTheTokensDo) {
  config_.record_layers = true;
  config_.max_num_tokens = 7;
  config_.kv_cache.block_reuse = false;
  EngineCore engine(config_);
  Request request = request_with({}, 20);
  const ChoiceOutput plain = answer_of(engine, request).choices.at(0);
  const std::int64_t width = engine.info().embedding_width;
  SegmentContent rows;
  for (int position = 3; position < 20; ++position) {
    const std::int64_t first = position * width * (engine.info().layers + 1);
    const DType dtype = on_gpu() ? DType::kF16 : DType::kF32;
    rows.values.resize(rows.values.size() + width);
    widen(&plain.layer_outputs[first * size_of(dtype)], dtype, &rows.values.end()[-width], width);
    request.prompt[position] = 0;
  }
  EXPECT_NE(logits_of(engine, request), plain.logits);
  request.segments = {{3, 20, std::make_shared<SegmentContent>(rows)}};
  EXPECT_EQ(logits_of(engine, request), plain.logits);
}

TEST_P(SegmentsTest, TheCacheTellsContentsApartBehindTheSameTokens) {
  config_.kv_cache.tokens_per_block = 8;
  EngineCore engine(config_, with_tower());
  const auto cached = [&](const std::vector<InputSegment>& segments) {
    return answer_of(engine, request_with(segments)).metrics.cached_tokens;
  };
  const InputSegment image = random_segment(engine.info(), kPatches, 11, {1, 2, 3}, 1);
  EXPECT_EQ(cached({image}), 0);
  EXPECT_EQ(cached({changed(image, [](auto&) {})}), 39);
  EXPECT_EQ(cached({}), 11);
  EXPECT_EQ(cached({changed(image, [](auto& own) { own.values.back() += 1; })}), 11);
  EXPECT_EQ(cached({changed(image, [](auto& own) { own.grid = {1, 6, 4}; })}), 11);
  EXPECT_EQ(cached({{12, 18, image.content}}), 12);
  EXPECT_EQ(cached({image, {24, 30, image.content}}), 24);
  EXPECT_EQ(cached({changed(image, [](auto& own) { own.digest = "a"; })}), 11);
  EXPECT_EQ(cached({changed(image, [](auto& own) { own.digest = "b"; })}), 11);
  const auto same_name = [](auto& own) {
    own.digest = "a";
    own.values[0] += 1;
  };
  EXPECT_EQ(cached({changed(image, same_name)}), 39);
}

TEST_P(SegmentsTest, TheTowerRunsOnlyForRowsThatNoCacheHas) {
  config_.max_num_tokens = 5;
  EngineCore engine(config_, with_tower());
  const auto runs = [&](const Request& request) {
    const std::int64_t before = engine.mailbox().statistics().tower_runs;
    EXPECT_EQ(answer_of(engine, request).error, std::nullopt);
    return engine.mailbox().statistics().tower_runs - before;
  };
  const auto image = [&](int begin, int seed) {
    return random_segment(engine.info(), kPatches, begin, {1, 3, 4}, seed);
  };
  Request request = request_with({image(2, 1), image(20, 1)});
  request.n = 3;
  EXPECT_EQ(runs(request), 1);
  EXPECT_EQ(runs(request_with({image(5, 1)})), 0);
  // There is room for the features of only one.
  EXPECT_EQ(runs(request_with({image(2, 2), image(14, 3)})), 2);
  EXPECT_EQ(runs(request), 0);
  EXPECT_EQ(runs(request_with({image(6, 1)})), 1);
  request.cache.salt = "another user";
  EXPECT_EQ(runs(request), 1);
  engine.reset_prefix_cache();
  EXPECT_EQ(runs(request), 1);
  engine.audit();
}

TEST_P(SegmentsTest, FeaturesGiveWhatTheirPatchesDoAndEachDeepStackPartCounts) {
  config_.kv_cache.block_reuse = false;
  EngineCore engine(config_, with_tower(2));
  const InputSegment image = random_segment(engine.info(), kPatches, 34, {1, 2, 3}, 1);
  const std::vector<float> logits = logits_of(engine, request_with({image}));
  const auto with = [&](const auto& change) {
    return logits_of(engine, request_with({changed(image, change)}));
  };
  EXPECT_EQ(with([](auto& own) { own.kind = SegmentKind::kFeatures; }), logits);
  for (int part = 0; part < 3; ++part) {
    const int from_end = 1 + part * engine.info().embedding_width;
    EXPECT_NE(with([&](auto& own) { own.values.end()[-from_end] += 1; }), logits);
  }
}

TEST_P(SegmentsTest, GemmasImagesRunWholeInThePoolsLeastPages) {
  config_.config_overrides = R"({"model_type": "gemma3_text", "sliding_window": 3,
                                 "sliding_window_pattern": 2})";
  config_.kv_cache.tokens_per_block = 4;
  config_.kv_cache.max_tokens = 32;
  config_.max_num_tokens = 12;
  config_.scheduler.chunking = ChunkingPolicy::kForceChunk;
  EngineCore engine(config_, with_tower());
  const InputSegment image = random_segment(engine.info(), kFeatures, 3, {1, 3, 4}, 1);
  Request request = request_with({image});
  request.output.context_logits = true;
  const std::vector<float> before = answer_of(engine, request).context_logits;
  request.segments = {changed(image, [](auto& own) { own.values.back() += 1; })};
  const std::vector<float> after = answer_of(engine, request).context_logits;
  EXPECT_EQ((std::ranges::mismatch(before, after).in1 - before.begin()) / kTinyVocab, 3);
}

TEST_P(SegmentsTest, ABadSegmentIsRefusedByName) {
  EngineCore engine(config_, with_tower());
  const InputSegment rows = random_segment(engine.info(), kEmbeddings, 2, {1, 1, 4}, 1);
  const InputSegment image = random_segment(engine.info(), kPatches, 10, {2, 2, 3}, 1);
  const std::vector<std::pair<std::vector<InputSegment>, std::string>> bad = {
      {{{2, 6, nullptr}}, "from 2 to 6: it has no content"},
      {{{-1, 3, rows.content}}, "the prompt's 40 tokens"},
      {{{38, 42, rows.content}}, "the prompt's 40 tokens"},
      {{{3, 3, rows.content}}, "at least one"},
      {{rows, {5, 9, rows.content}}, "ends at 6"},
      {{{2, 5, rows.content}}, "384 values, and needs 3 rows of 96"},
      {{changed(rows, [](auto& own) { own.values[7] = NAN; })}, "NaN"},
      {{changed(image, [](auto& own) { own.values[7] = -INFINITY; })}, "infinity"},
      {{changed(image, [](auto& own) { own.values.pop_back(); })}, "48 rows of 24"},
      {{changed(image, [](auto& own) { own.grid = {}; })}, "1 x 0 x 0"},
      {{changed(image,
                [](auto& own) {
                  own.grid = {2, 3, 8};
                })},
       "multiples of 2"},
      {{changed(image, [](auto& own) { own.grid.frames = 1; })}, "make 6 tokens"},
      {{changed(image, [](auto& own) { own.frame_step = NAN; })}, "frame_step"},
      {{changed(image, [](auto& own) { own.frame_step = 1e30F; })}, "frames take over"},
      {{random_segment(engine.info(), kPatches, 0, {1, 4, 4}, 1)}, "at most 12"}};
  const auto refuses = [](const std::string& words) {
    return testing::ThrowsMessage<InvalidArgument>(testing::HasSubstr(words));
  };
  for (const auto& example : bad) {
    EXPECT_THAT([&] { engine.submit({request_with(example.first)}); }, refuses(example.second));
  }
  EngineCore text_only(config_);
  EXPECT_THAT([&] { text_only.submit({request_with({image})}); }, refuses("no vision tower"));
}

TEST(PromptSegments, TextResumesAfterAnImagesLargestPosition) {
  const auto video = std::make_shared<SegmentContent>(SegmentContent{.frame_step = 2.5F});
  const PromptSegments segments(
      {{.begin = 1, .end = 7, .content = video, .rope_grid = {{1, 2, 3}}},
       {.begin = 7, .end = 8, .content = video},
       {.begin = 8, .end = 14, .content = video, .rope_grid = {{3, 2, 1}}}});
  std::vector<SegmentRow> rows(11);
  segments.place(4, rows);
  std::string placed;
  for (const SegmentRow& row : rows)
    placed += text("{},{},{} ", row.rope[0], row.rope[1], row.rope[2]);
  EXPECT_EQ(placed, "1,2,1 1,2,2 1,2,3 4,4,4 5,5,5 5,6,5 7,5,5 7,6,5 10,5,5 10,6,5 11,11,11 ");
  EXPECT_EQ(segments.rope_offset(100), -3);
}

TEST(BlockKey, ComparesAsListsOfTokensWithTheirDigestsDo) {
  std::mt19937 random(1);
  struct Run {
    std::vector<Token> tokens;
    std::vector<SegmentKey> segments;
    std::vector<std::pair<Token, int>> symbols;
  };
  const auto make = [&] {
    Run run;
    for (int position = 0, length = 2 + static_cast<int>(random() % 5); position < length;
         ++position) {
      const auto digest = static_cast<unsigned char>(random() % 4 == 0 ? 1 + random() % 2 : 0);
      run.symbols.emplace_back(run.tokens.emplace_back(random() % 8 == 0 ? 1 : 0), digest);
      if (digest > 0) run.segments.push_back({position, {digest}});
    }
    return run;
  };
  for (int trial = 0; trial < 2000; ++trial) {
    Run a = make();
    const Run b = make();
    const auto [shared, order] =
        BlockKey(a.tokens, a.segments).subspan(trial % 3).compare({b.tokens, b.segments});
    a.symbols.erase(a.symbols.begin(), a.symbols.begin() + trial % 3);
    ASSERT_EQ(shared, std::ranges::mismatch(a.symbols, b.symbols).in1 - a.symbols.begin());
    ASSERT_TRUE(order == (a.symbols <=> b.symbols));
  }
}

}  // namespace
}  // namespace tokenmill
