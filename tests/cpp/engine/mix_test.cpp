// Random workloads over random combinations of every feature. Each request must equal its run alone
// on a cold engine with every speed feature off: exactly on the CPU and when deterministic, and
// otherwise by its log-probabilities under teacher forcing.
#include <gmock/gmock.h>

#include <array>

#include "mix_fixture.h"

namespace tokenmill {
namespace {

// A sanitizer makes a round five to ten times as slow. It gets the first rounds of each test, which
// are too few to expect every kind of event of them.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
constexpr bool kSanitized = true;
#else
constexpr bool kSanitized = false;
#endif

TM_TEST_ON_EACH_DEVICE(MixTest);

TEST_P(MixTest, EachRequestEqualsItsRunAlone) {
  for (int round = 0; round < (kSanitized ? 10 : 30) && !HasFailure(); ++round) {
    SCOPED_TRACE(testing::Message() << "round " << round);
    run_round(round);
  }
  if (kSanitized) return;
  EXPECT_GT(tokens_checked_, 3000);
  // Log-probabilities cannot show a wrong draw. On a GPU a near-tie may change a few.
  EXPECT_GE(choices_as_alone_, choices_ * 9 / 10);
  EXPECT_GT(cancelled_, 0);
  EXPECT_GT(seen_.graph_steps, 0);
  EXPECT_LT(seen_.graph_steps, seen_.steps);
  EXPECT_GT(seen_.cached_tokens, 0);
  EXPECT_GT(seen_.preemptions, 0);
  EXPECT_EQ(policies_used_, 7);
  if (can_be_exact_) {
    using enum MixModel;
    EXPECT_THAT(fp8_models_, testing::IsSupersetOf({kLlama, kMamba2, kGdn, kMoe, kMla}));
  }
  EXPECT_GT(resumed_replies_, 0);
  EXPECT_GT(routed_after_a_hit_, 0);
  EXPECT_GT(routed_after_a_preemption_, 0);
  EXPECT_GT(seen_.accepted_drafts, 0);
  EXPECT_LT(seen_.accepted_drafts, seen_.drafted_tokens);
  EXPECT_GT(seen_.kv_cache.evicted_blocks, 0);
  EXPECT_GT(seen_.kv_cache.onboarded_blocks, 0);
  for (const Statistics& hybrid : hybrids_) {
    EXPECT_GT(hybrid.cached_tokens, 0);
    EXPECT_GT(hybrid.accepted_drafts, 0);
  }
}

TEST_P(MixTest, NoDrafterChangesAnAnswer) {
  for (const DraftMethod method : {DraftMethod::kNGram, DraftMethod::kEagle3, DraftMethod::kMtp,
                                   DraftMethod::kDraftModel, DraftMethod::kUser}) {
    SCOPED_TRACE(testing::Message() << "method " << static_cast<int>(method));
    seen_ = {.preemptions = seen_.preemptions};  // too few rounds have any to expect them of each
    const int first = 100 * static_cast<int>(method);
    for (int round = first; round < first + (kSanitized ? 2 : 5) && !HasFailure(); ++round) {
      SCOPED_TRACE(testing::Message() << "round " << round);
      run_round(round, method);
    }
    if (kSanitized) continue;
    EXPECT_GT(seen_.accepted_drafts, 0);
    EXPECT_LT(seen_.accepted_drafts, seen_.drafted_tokens);
    EXPECT_GT(seen_.cached_tokens, 0);
    EXPECT_GT(seen_.graph_steps, 0);
  }
  EXPECT_TRUE(kSanitized || seen_.preemptions > 0);
  EXPECT_GE(choices_as_alone_, choices_ * 9 / 10);
}

TEST_P(MixTest, EachRequestKeepsItsAdapterWithRoomForOneOrTwo) {
  constexpr std::array kMethods{DraftMethod::kNone, DraftMethod::kNGram,      DraftMethod::kEagle3,
                                DraftMethod::kMtp,  DraftMethod::kDraftModel, DraftMethod::kUser};
  for (int round = 200; round < (kSanitized ? 206 : 218) && !HasFailure(); ++round) {
    SCOPED_TRACE(testing::Message() << "round " << round);
    run_round(round, kMethods[round % kMethods.size()], /*adapted=*/true);
  }
  if (kSanitized) return;
  EXPECT_GT(cancelled_, 0);
  EXPECT_GT(seen_.graph_steps, 0);
  EXPECT_GT(adapted_after_a_hit_, 0);
  EXPECT_GT(adapted_preemptions_, 0);
  EXPECT_GT(adapted_drafts_, 0);
  EXPECT_GT(adapters_brought_back_, 0);
  EXPECT_GT(added_tokens_, 0);
  EXPECT_GT(read_trainable_rows_, 0);
}

TEST_P(MixTest, EachVariantOfALayerTakesEveryFeature) {
#ifdef __SANITIZE_THREAD__
  GTEST_SKIP() << "the variants start no threads of their own, and would take minutes";
#endif
  constexpr std::array kMethods{DraftMethod::kNGram, DraftMethod::kEagle3,
                                DraftMethod::kDraftModel};
  int round = 800;
  for (const MixVariant& variant : kMixVariants) {
    SCOPED_TRACE(variant.overrides);
    if (variant.only_exact && !can_be_exact_) continue;
    variant_ = &variant;
    seen_ = {};
    for (const int first = round; round < first + (kSanitized ? 1 : 3) && !HasFailure(); ++round) {
      SCOPED_TRACE(testing::Message() << "round " << round);
      const int turn = round - first;
      sizes_ =
          turn == 2 && !on_gpu() ? ParallelConfig{.tensor = 2, .pipeline = 2} : ParallelConfig{};
      run_round(round, turn == 1 ? kMethods[first / 3 % 3] : DraftMethod::kUser,
                /*adapted=*/turn != 1);
    }
    if (kSanitized) continue;
    EXPECT_GT(seen_.cached_tokens, 0);
    EXPECT_GT(seen_.graph_steps, 0);
    EXPECT_GT(seen_.accepted_drafts, 0);
  }
  if (kSanitized) return;
  EXPECT_GT(adapted_after_a_hit_, 0);
  EXPECT_GT(adapted_preemptions_, 0);
  EXPECT_TRUE(!can_be_exact_ || layers_after_a_hit_ > 0);
}

TEST_P(MixTest, NanEndsItsOwnRequestAndHarmsNoOther) {
  constexpr std::array kMethods{DraftMethod::kNone, DraftMethod::kNGram,      DraftMethod::kEagle3,
                                DraftMethod::kMtp,  DraftMethod::kDraftModel, DraftMethod::kUser};
  spoils_ = true;
  for (int round = 300; round < (kSanitized ? 301 : 307) && !HasFailure(); ++round) {
    SCOPED_TRACE(testing::Message() << "round " << round);
    sizes_.pipeline = round == 305 && !on_gpu() ? 2 : 1;
    run_round(round, kMethods[round % kMethods.size()], /*adapted=*/round % 4 == 0);
  }
  if (kSanitized) return;
  EXPECT_GT(failed_for_nan_, 4);
  EXPECT_GT(tokens_checked_, 100);
  EXPECT_GT(seen_.cached_tokens, 0);
}

TEST_P(MixTest, FourBitWeightsGoWithEveryFeature) {
  constexpr std::array kMethods{DraftMethod::kNone, DraftMethod::kNGram, DraftMethod::kEagle3,
                                DraftMethod::kDraftModel, DraftMethod::kMtp};
  q4_ = true;
  for (int round = 800; round < (kSanitized ? 801 : 808) && !HasFailure(); ++round) {
    SCOPED_TRACE(testing::Message() << "round " << round);
    sizes_ = {};
    if (round % 3 == 0 && !on_gpu()) sizes_ = {.tensor = 2, .pipeline = 1 + round % 2};
    run_round(round, kMethods[round % kMethods.size()], /*adapted=*/round % 3 != 1);
  }
  if (kSanitized) return;
  EXPECT_THAT(q4_formats_, testing::ElementsAre("awq", "gptq", "mxfp4", "nvfp4"));
  EXPECT_GT(seen_.graph_steps, 0);
  EXPECT_GT(seen_.accepted_drafts, 0);
  EXPECT_GT(adapted_after_a_hit_, 0);
  EXPECT_GT(routed_after_a_hit_, 0);
}

TEST_P(MixTest, UpdatedWeightsGoWithEveryFeature) {
  constexpr std::array kMethods{DraftMethod::kNone, DraftMethod::kNGram,      DraftMethod::kEagle3,
                                DraftMethod::kMtp,  DraftMethod::kDraftModel, DraftMethod::kUser};
  retrains_ = true;
  for (int round = 901; round < (kSanitized ? 902 : 908) && !HasFailure(); ++round) {
    SCOPED_TRACE(testing::Message() << "round " << round);
    sizes_ = {};
    if (round % 3 == 1 && !on_gpu())
      sizes_ = {.tensor = 2, .pipeline = 2 - round % 2, .experts = 2};
    run_round(round, kMethods[round % kMethods.size()], /*adapted=*/round % 2 == 1);
  }
  if (kSanitized) return;
  EXPECT_GT(tokens_checked_, 500);
  EXPECT_GT(seen_.graph_steps, 0);
  EXPECT_GT(seen_.cached_tokens, 0);
  EXPECT_GT(adapted_drafts_, 0);
  EXPECT_GT(added_tokens_, 0);
  EXPECT_TRUE(!can_be_exact_ || fp8_models_.size() > 1);
  // These store their experts in other layouts, or have weights that stay on the host.
  sizes_ = {};
  int round = 920;
  for (const MixVariant& variant : kMixVariants) {
    SCOPED_TRACE(variant.overrides);
    variant_ = &variant;
    const bool has_xielu = std::string(variant.overrides).find("apertus") != std::string::npos;
    if (variant.choices_key != nullptr || has_xielu) run_round(round++);
  }
}

TEST_P(MixTest, SegmentsGoWithEveryFeature) {
  constexpr std::array kMethods{DraftMethod::kNone, DraftMethod::kNGram,      DraftMethod::kEagle3,
                                DraftMethod::kMtp,  DraftMethod::kDraftModel, DraftMethod::kUser};
  has_segments_ = true;
  // Three of these have M-RoPE, beside a recurrent layer.
  for (const int round : {1017, 1024, 1003, 1004, 1006, 1013}) {
    SCOPED_TRACE(testing::Message() << "round " << round);
    sizes_ = {};
    if (round % 10 == 4 && !on_gpu()) sizes_ = {.tensor = 2, .pipeline = 2};
    q4_ = round == 1013;
    retrains_ = round == 1006;
    run_round(round, kMethods[round % kMethods.size()], /*adapted=*/round % 2 == 0);
    if (kSanitized || HasFailure()) return;
  }
  q4_ = false;
  const std::string gemma4 =
      kMixVariants[0].overrides + std::string(R"(, "use_bidirectional_attention": "vision")");
  int round = 1100;
  for (const MixVariant& variant :
       {MixVariant{R"("model_type": "qwen2_vl", "rope_scaling": {"mrope_section": [2, 3, 3]})"},
        MixVariant{R"("model_type": "gemma3_text", "sliding_window": 5,
                       "sliding_window_pattern": 2)"},
        MixVariant{gemma4.c_str(), "top_k_experts"}}) {
    SCOPED_TRACE(variant.overrides);
    variant_ = &variant;
    sizes_ = {.pipeline = round % 2 == 1 && !on_gpu() ? 2 : 1};
    run_round(round, kMethods[round % kMethods.size()], /*adapted=*/true);
    round += 3;
  }
  EXPECT_GT(seen_.tower_runs, 0);
  EXPECT_GT(seen_.graph_steps, 0);
  EXPECT_GT(seen_.accepted_drafts, 0);
  EXPECT_GT(adapted_after_a_hit_, 0);
  EXPECT_GT(adapted_preemptions_, 0);
  EXPECT_TRUE(!can_be_exact_ || !fp8_models_.empty());
}

TEST_P(MixTest, BeamsGoWithEveryFeature) {
  constexpr std::array kMethods{DraftMethod::kNone, DraftMethod::kNGram,      DraftMethod::kEagle3,
                                DraftMethod::kMtp,  DraftMethod::kDraftModel, DraftMethod::kUser};
  has_beams_ = true;
  for (int round = 1200; round < (kSanitized ? 1202 : 1214) && !HasFailure(); ++round) {
    SCOPED_TRACE(testing::Message() << "round " << round);
    sizes_ = {};
    if (round % 4 == 1 && !on_gpu()) sizes_ = {.tensor = 1 + round / 4 % 2, .pipeline = 2};
    has_segments_ = round % 5 == 2;
    spoils_ = round % 13 == 8;
    retrains_ = round % 13 == 9;
    run_round(round, kMethods[round / 2 % kMethods.size()], /*adapted=*/round % 3 == 1);
  }
  if (kSanitized) return;
  EXPECT_GT(searches_, 80);
  EXPECT_GT(searches_after_a_hit_, 0);
  EXPECT_GT(preempted_searches_, 0);
  EXPECT_GT(cancelled_, 0);
  EXPECT_GT(failed_for_nan_, 0);
  EXPECT_GT(seen_.graph_steps, 0);
  EXPECT_GT(seen_.tower_runs, 0);
  EXPECT_GT(seen_.accepted_drafts, 0);
  EXPECT_GT(adapted_after_a_hit_, 0);
  EXPECT_GT(routed_after_a_hit_, 0);
  for (const Statistics& hybrid : hybrids_) EXPECT_GT(hybrid.cached_tokens, 0);
}

TEST_P(MixTest, RanksChangeNoAnswer) {
  if (on_gpu()) GTEST_SKIP() << "on a GPU each rank is a process: see test_parallel.py";
  constexpr std::array kMethods{DraftMethod::kNone,  DraftMethod::kMtp,
                                DraftMethod::kUser,  DraftMethod::kEagle3,
                                DraftMethod::kNGram, DraftMethod::kDraftModel};
  const std::array<ParallelConfig, 5> sizes{{{.pipeline = 3},
                                             {.tensor = 2},
                                             {.pipeline = 2},
                                             {.tensor = 2, .pipeline = 2, .experts = 2},
                                             {.tensor = 2, .pipeline = 3}}};
  // A sanitizer's two rounds both have four ranks.
  for (int round = kSanitized ? 708 : 700; round < 710 && !HasFailure(); ++round) {
    SCOPED_TRACE(testing::Message() << "round " << round);
    sizes_ = sizes[round % sizes.size()];
    run_round(round, kMethods[round % kMethods.size()], /*adapted=*/round % 4 != 3);
  }
  if (kSanitized) return;
  // Those rounds all have drafts or a pipeline, beside which no batch is trimmed.
  sizes_ = {.tensor = 2};
  run_round(726, DraftMethod::kNone, /*adapted=*/true);
  EXPECT_GT(cancelled_, 0);
  EXPECT_GT(seen_.graph_steps, 0);
  EXPECT_GT(seen_.kv_cache.onboarded_blocks, 0);
  EXPECT_GT(routed_after_a_hit_, 0);
  EXPECT_GT(adapted_after_a_hit_, 0);
  EXPECT_GT(adapted_preemptions_, 0);
  EXPECT_GT(adapted_drafts_, 0);
  EXPECT_GT(adapters_brought_back_, 0);
  EXPECT_GT(added_tokens_, 0);
  EXPECT_GT(read_trainable_rows_, 0);
}

}  // namespace
}  // namespace tokenmill
