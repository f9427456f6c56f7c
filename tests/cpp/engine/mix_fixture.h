#pragma once

#include <set>

#include "mix_models.h"
#include "mix_requests.h"

namespace tokenmill {

// Runs rounds of the mix test, and counts what they have used.
class MixTest : public EngineFixture {
 protected:
  void SetUp() override {
    EngineFixture::SetUp();
    if (IsSkipped() || !on_gpu()) return;
    try {
      open_cuda_device(/*deterministic=*/true);
    } catch (const InvalidArgument&) {
      can_be_exact_ = false;
    }
  }

  // Without a method, half the rounds have the scripted drafter.
  void run_round(int round, DraftMethod method = DraftMethod::kNone, bool adapted = false) {
    if (on_gpu() && (variant_ == nullptr || !variant_->only_exact))
      run_round_as(/*exact=*/false, round, method, adapted);
    if (can_be_exact_) run_round_as(/*exact=*/true, round, method, adapted);
  }
  void run_round_as(bool exact, int round, DraftMethod method, bool adapted);
  SpeculationConfig random_speculation(DraftMethod method, const std::vector<Token>& script,
                                       Dice& dice) const;

  TinyModel head_{R"({"num_hidden_layers": 1, "draft_vocab_size": 150})"};
  bool can_be_exact_ = true;
  ParallelConfig sizes_;                 // of the next round
  const MixVariant* variant_ = nullptr;  // likewise; otherwise the round's number picks the model
  bool spoils_ = false;                  // every fourth request meets NaN
  bool q4_ = false;                      // the model has 4-bit weights
  bool retrains_ = false;      // the engine starts on other weights, and sleeps and pauses
  bool has_segments_ = false;  // prompts have embeddings and images
  bool has_beams_ = false;     // most requests are beam searches
  std::set<std::string> q4_formats_;
  int failed_for_nan_ = 0;
  Statistics seen_;
  Statistics hybrids_[2];               // Mamba-2, then GDN
  std::atomic<int> policies_used_ = 0;  // a bit for each of `Scheduler::PolicyCounts`
  std::set<MixModel> fp8_models_;       // that have multiplied in FP8
  int cancelled_ = 0;
  int resumed_replies_ = 0;
  int adapted_after_a_hit_ = 0;
  int adapted_preemptions_ = 0;
  int adapted_drafts_ = 0;  // accepted
  int adapters_brought_back_ = 0;
  std::int64_t added_tokens_ = 0;  // generated
  int read_trainable_rows_ = 0;
  int tokens_checked_ = 0;
  int layers_after_a_hit_ = 0;
  int routed_after_a_hit_ = 0;
  int routed_after_a_preemption_ = 0;
  int searches_ = 0;  // that ran to their end
  int searches_after_a_hit_ = 0;
  int preempted_searches_ = 0;
  int choices_ = 0;
  int choices_as_alone_ = 0;
};

}  // namespace tokenmill
