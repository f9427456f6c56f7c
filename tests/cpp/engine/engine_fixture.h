#pragma once

#include <atomic>
#include <map>
#include <thread>

#include "engine/engine_core.h"
#include "support/device_test.h"
#include "support/tiny_model.h"

namespace tokenmill {

constexpr int kTinyVocab = TinyModel::kVocabSize;
constexpr std::chrono::seconds kDeadline(60);

// All of a request's responses, put together.
struct Answer {
  std::map<int, ChoiceOutput> choices;
  std::vector<PositionLogprobs> prompt_logprobs;
  std::vector<float> context_logits;
  std::optional<std::string> error;
  RequestMetrics metrics;
  int responses = 0;
  bool ended = false;

  void add(const Response& response);
  const std::vector<Token>& tokens(int choice = 0) const { return choices.at(choice).tokens; }
};

Answer await_answer(EngineCore& engine, RequestId request);
Answer answer_of(EngineCore& engine, Request request);
std::vector<Token> tiny_prompt(int length, int seed = 0);

// Each rank's drafter calls a copy of `propose`. Its first calls size the step's buffers.
using Propose = std::function<void(Step&, const DraftInputs&)>;
void add_drafter(TestHooks& hooks, int drafts, const Propose& propose);
// Seams that add the stand-in layer to a model, and a drafter that follows `script`.
void add_recurrent_layer(TestHooks& hooks);
void add_scripted_drafter(TestHooks& hooks, std::vector<Token> script, int drafts, int lookahead);
// A tower that merges four patches by laying them side by side, so its features are its input.
constexpr int kStandInTokens = 12;  // the most
void add_stand_in_tower(TestHooks& hooks, int deepstack_layers = 0);
// `grid` is in tokens.
InputSegment random_segment(const EngineInfo& info, SegmentKind kind, int begin, PatchGrid grid,
                            int seed);
// Gives the token an embedding of NaN, in steps launched while `active` is null or true.
void spoil_token(TestHooks& hooks, Token token,
                 const std::shared_ptr<std::atomic<bool>>& active = nullptr);
// Teaches a script the sequence's output, except that every `wrong_every`th token is wrong.
void add_to_script(std::vector<Token>& script, const std::vector<Token>& prompt,
                   const std::vector<Token>& output, int wrong_every);

// The adapter with trainable rows for the embedding's first six tokens.
std::shared_ptr<AdapterWeights> with_trainable_rows(const AdapterWeights& adapter,
                                                    const ModelInfo& model);
// The adapter with whole embeddings and a whole head, which have `added` more tokens.
std::shared_ptr<AdapterWeights> with_own_tables(const AdapterWeights& adapter,
                                                const ModelInfo& model, int added);

// Allows a third of the vocabulary; which third depends on all the tokens so far.
class ThirdsConstraint final : public Constraint {
 public:
  explicit ThirdsConstraint(bool independent = false) : independent_(independent) {}
  bool is_independent() const override { return independent_; }
  static bool allows(int sum, Token token) { return (sum + token) % 3 == 0; }
  void allow(std::span<std::uint32_t> mask) override;
  void advance(Token token) override { sums_.push_back(sums_.back() + token / 3 + 1); }
  void roll_back(int count) override { sums_.resize(sums_.size() - count); }

 private:
  bool independent_;
  std::vector<int> sums_{0};
};

// Two slow masks send the next twenty to the background, the first of which runs `then`.
struct SlowConstraint final : Constraint {
  explicit SlowConstraint(std::function<void()> action = [] {}) : then(std::move(action)) {}
  bool is_independent() const override { return true; }
  void allow(std::span<std::uint32_t> mask) override {
    if (++masks <= 2) std::this_thread::sleep_for(std::chrono::milliseconds(12));
    if (masks == 3) then();
    thirds.allow(mask);
  }
  void advance(Token token) override { thirds.advance(token); }
  void roll_back(int count) override { thirds.roll_back(count); }

  std::function<void()> then;
  int masks = 0;
  ThirdsConstraint thirds;
};

// An engine whose ranks, if its config asks for several, are threads with the same hooks.
class ThreadedEngine {
 public:
  explicit ThreadedEngine(EngineConfig config, const TestHooks& hooks = {});

  EngineCore& core() { return *core_; }

 private:
  std::vector<std::jthread> ranks_;
  std::optional<EngineCore> core_;
};

class EngineFixture : public DeviceTest {
 protected:
  // Small enough to start at once. The GPU runs FP16, whose rounding hides the least.
  EngineConfig small_config() const;
  static TestHooks audited() {
    return {.after_commit = [](const Scheduler& scheduler) { scheduler.audit(); }};
  }

  const TinyModel model_;
  EngineConfig config_ = small_config();  // for a test to change
};

}  // namespace tokenmill
