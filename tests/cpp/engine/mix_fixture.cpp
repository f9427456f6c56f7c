#include "mix_fixture.h"

#include <gmock/gmock.h>

#include "random_checkpoint.h"
#include "ranks/protocol.h"
#include "ranks/sizes.h"
#include "stand_in_ops.h"

namespace tokenmill {
namespace {

constexpr int kAddedTokens = 3;  // by the last adapter
constexpr int kRequests = 16;    // in a round, before any second turns

void turn_on_speed_features(EngineConfig& config, TestHooks& hooks, int round, Dice& dice) {
  config.steps_in_flight = 1 + round % 4;
  config.max_batch_size = dice.between(2, 9);
  config.max_num_tokens = dice.between(5, 70);
  config.stream_interval = dice.between(1, 3);
  config.force_async_readback = dice.one_in(3);
  config.graphs = {.enabled = !dice.one_in(4), .max_tokens = dice.between(4, 64)};
  config.scheduler = {.capacity = static_cast<CapacityPolicy>(round % 5 % 3),
                      .chunking = static_cast<ChunkingPolicy>(dice.between(0, 2)),
                      .queue = QueuePolicy::kPriority};
  KvCacheConfig& cache = config.kv_cache;
  cache.tokens_per_block = 4 << dice.between(0, 2);
  cache.max_tokens = dice.between(80, 160);
  cache.block_reuse = !dice.one_in(6);
  cache.partial_reuse = !dice.one_in(4);
  if (cache.block_reuse && dice.one_in(2)) cache.host_cache_bytes = dice.between(40, 400) * 1024;
  hooks.adjust_profile = [round](DeviceProfile& profile) {
    profile.tile_rows = 2 + round % 3;
    profile.wave_rows = 8;
  };
  config.scheduler.pacing = round % 3 == 2;
  hooks.graphs_on_cpu = true;
  hooks.poison = true;
  hooks.deliver_plan = [](const StepPlan& plan) { return from_wire<StepPlan>(to_wire(plan)); };
}

// It first serves the requests on its old weights, so that it has cached prompts, graphs and
// adapters. Returns the last of their ids.
RequestId retrain(EngineCore& engine, std::vector<Request> requests,
                  const RandomCheckpoint& checkpoint, Dice& dice) {
  for (Request& request : requests) request.stop = {.max_tokens = 3};
  const std::vector<RequestId> ids = engine.submit(std::move(requests));
  if (dice.one_in(2)) {
    engine.sleep({.kv_cache = dice.one_in(2), .weights = WeightsInSleep::kDiscard});
    engine.wake_up({.kv_cache = false});
  }
  const std::vector<WeightTensor> tensors = checkpoint.tensors();
  for (auto first = tensors.begin(); first != tensors.end();) {
    const auto end = first + std::min<std::ptrdiff_t>(dice.between(1, 12), tensors.end() - first);
    engine.update_weights({first, end}, /*more=*/end != tensors.end());
    first = end;
  }
  engine.wake_up();
  for (const RequestId id : ids) EXPECT_EQ(await_answer(engine, id).error, std::nullopt);
  return ids.back();
}

// A search that is cancelled gives the best that it had, which may all have ended.
bool was_cancelled(const Answer& search, const Answer& alone, bool asked) {
  const auto is_cut = [](const auto& choice) {
    return choice.second.finish_reason == FinishReason::kCancelled;
  };
  return asked && (std::ranges::any_of(search.choices, is_cut) ||
                   search.metrics.generated_tokens < alone.metrics.generated_tokens);
}

// What a trainer may do while requests are open. None of it changes an answer.
void disturb(EngineCore& engine, Dice& dice) {
  if (dice.one_in(3)) engine.reset_prefix_cache();
  if (!dice.one_in(4)) return;
  engine.pause({.cancel = dice.one_in(3)});
  engine.sleep();
  engine.wake_up();
  engine.resume();
}

}  // namespace

// Random heads guess right only now and then, through the noise that they share with the target.
SpeculationConfig MixTest::random_speculation(DraftMethod method, const std::vector<Token>& script,
                                              Dice& dice) const {
  SpeculationConfig config{.method = method, .max_drafts = dice.between(1, 5)};
  if (!dice.one_in(5)) config.schedule = {{3, config.max_drafts}, {dice.between(4, 9), 1}};
  config.ngram = {.max_size = dice.between(1, 4), .oldest = dice.one_in(2)};
  if (method == DraftMethod::kDraftModel) config.model = small_config().model;
  if (method == DraftMethod::kEagle3) {
    config.model = head_.path();
    config.eagle3_layers = {0, dice.between(0, 1)};
  }
  if (method != DraftMethod::kUser) return config;
  config.drafter = [script](std::span<DraftView> views) {
    for (DraftView& view : views) {
      Token token = view.tokens.back();
      for (int i = 0; i < view.max_drafts && token >= 0; ++i) {
        token = script[FollowScript::entry(static_cast<int>(view.tokens.size()) - 1 + i, token)];
        if (token >= 0) view.drafts.push_back(token);
      }
    }
  };
  return config;
}

void MixTest::run_round_as(bool exact, int round, DraftMethod method, bool adapted) {
  SCOPED_TRACE(exact ? "exact" : "close");
  Dice dice(round);
  EngineConfig config = small_config();
  TestHooks hooks;
  config.deterministic = exact;
  if (exact && dice.one_in(4)) config.dtype = Precision::kBFloat16;
  if (dice.one_in(3)) config.kv_cache.max_attention_window = {dice.between(3, 20)};
  if (dice.one_in(4)) config.kv_cache.max_attention_window = {2048, dice.between(3, 20)};
  if (round % 3 == 0) add_recurrent_layer(hooks);
  if (has_segments_) add_stand_in_tower(hooks, /*deepstack_layers=*/round % 3);
  if (spoils_) spoil_token(hooks, kSpoiledToken);
  MixModel model = mix_model(round, method == DraftMethod::kMtp);
  if (variant_ != nullptr) {
    model = variant_->choices_key != nullptr ? MixModel::kMoe : MixModel::kLlama;
    config.model_spec = variant_->model_spec;
    config.record_layers = exact && round % 3 == 1;
  }
  const bool experts = model >= MixModel::kMoe;
  const bool hybrid = model == MixModel::kMamba2 || model == MixModel::kGdn;
  if (hybrid && exact && round % 4 == 0) config.kv_cache.recurrent_dtype = Precision::kBFloat16;
  std::string overrides =
      variant_ != nullptr ? variant_->all_overrides(exact) : mix_overrides(model, exact);
  const bool fp8 = exact && !q4_ && (round % 7 == 3 || round % 5 == 1 || round % 10 == 3);
  if (fp8) {
    if (!on_gpu()) hooks.open_device = [] { return open_cpu_device(1, {.fp8 = true}); };
    config.kv_cache.dtype = KvCacheType::kFp8;
    config.quantization = Quantization::kFp8;  // by rows, unless it has static scales
    if (round % 3 == 2 && !retrains_)          // a `RandomCheckpoint` has no scales
      overrides += R"(, "quantization_config": {"quant_method": "modelopt", "quant_algo": "FP8"})";
  }
  if (q4_) {
    overrides += mix_q4_overrides(round);
  }
  config.scheduler.queue = QueuePolicy::kPriority;
  config.parallel = sizes_;
  if (!experts) config.parallel.experts.reset();
  if (model <= MixModel::kStableLm && sizes_.pipeline == 3) {
    overrides += R"(, "num_hidden_layers": 3)";
  } else {
    config.parallel.pipeline = std::min(sizes_.pipeline, 2);
  }
  config.config_overrides = "{" + overrides + "}";
  // Sharing a layer changes the order of its sums, and a pipeline changes nothing.
  EngineConfig plain = config;
  plain.parallel.pipeline = 1;
  if (has_beams_) plain.max_beam_width = config.max_beam_width = kMixBeams;
  plain.max_batch_size = plain.max_beam_width;
  plain.steps_in_flight = 1;
  plain.graphs.enabled = false;
  plain.kv_cache.block_reuse = false;
  std::optional<RandomCheckpoint> checkpoint;
  if (retrains_) {
    plain = checkpoint.emplace(plain, round).config();
    config.enable_sleep = true;
  }
  ThreadedEngine cold_ranks(plain, hooks);
  EngineCore& cold = cold_ranks.core();
  // A dry run is on a plain CPU, which dequantises.
  if (fp8 && cold.info().weight_bytes < dry_load_whole_model(plain).weight_bytes)
    fp8_models_.insert(model);
  if (q4_) {
    EngineConfig wide = plain;
    wide.config_overrides.insert(wide.config_overrides.size() - 1,
                                 R"(, "quantization_config": null)");
    EXPECT_LT(dry_load_whole_model(plain).weight_bytes, dry_load_whole_model(wide).weight_bytes);
    q4_formats_.insert(cold.info().quantization);
  }

  std::vector<AdapterRef> adapters;
  if (adapted) {
    const ModelInfo about = dry_load_whole_model(plain);
    adapters = variant_ != nullptr ? mix_adapters(about) : mix_adapters(model);
    adapters[0].weights = with_trainable_rows(*adapters[0].weights, about);
    adapters[2].weights = with_own_tables(*adapters[2].weights, about, kAddedTokens);
  }
  std::vector<Request> requests;
  std::vector<Answer> alone;
  std::vector<Token> script;
  for (int i = 0; i < kRequests; ++i) {
    Request& request = requests.emplace_back(random_request(dice));
    if (has_segments_) add_random_segments(request, cold.info(), dice);
    if (has_beams_ && i % 3 != 1) add_random_beams(request, dice);
    if (adapted) request.stop.max_tokens = 24;  // long enough to outgrow the pool
    if (adapted && i % 4 != 1) request.adapter = adapters[i / 4 % 3];
    if (request.adapter && i / 4 == 2) {
      request.prompt.push_back(kTinyVocab + i % kAddedTokens);
      request.sampling.bias.emplace_back(kTinyVocab + 1, 3.0F);
    }
    if (method == DraftMethod::kNGram && i >= 11 && !spoils_)
      request = requests[i - 11];  // for its pool
    request.output.routed_experts = experts && i % 4 != 0;
    if (spoils_) set_spoiling(request, i % 4 == 2, dice);
    add_to_script(script, request.prompt, alone.emplace_back(answer_of(cold, request)).tokens(), 4);
  }
  turn_on_speed_features(config, hooks, round, dice);
  if (has_segments_) config.max_num_tokens = std::max(*config.max_num_tokens, kStandInTokens);
  if (variant_ != nullptr || retrains_) {  // it has too few rounds to leave these to chance
    config.kv_cache.block_reuse = config.graphs.enabled = true;
    if (!adapted) config.kv_cache.max_tokens = 800;
  }
  hooks.after_commit = [this, paces = config.scheduler.pacing](const Scheduler& scheduler) {
    scheduler.audit();
    const auto [under_load, beside_streams, trimmed] = scheduler.policy_counts();
    EXPECT_TRUE(paces || under_load + beside_streams == 0);
    policies_used_ |=
        (under_load > 0 ? 1 : 0) | (beside_streams > 0 ? 2 : 0) | (trimmed > 0 ? 4 : 0);
  };
  if (method != DraftMethod::kNone) {
    config.speculation = random_speculation(method, script, dice);
  } else if (dice.one_in(2) || (hybrid && round < 14)) {
    add_scripted_drafter(hooks, script, dice.between(1, 5), dice.between(0, 1));
  }
  if (adapted) config.lora.max_device_adapters = round % 3 == 0 ? 1 : 2;
  // Few sequences share so few adapters, so only a small pool makes them preempt each other.
  if (adapted && round % 5 != 0) {
    config.scheduler.capacity = CapacityPolicy::kMaxUtilization;
    config.max_batch_size = 8;
    config.kv_cache.max_tokens = 80;
  }
  if (has_beams_) {  // just room for the longest search
    config.max_batch_size += kMixBeams;
    config.kv_cache.max_tokens = 80 + (kMixBeams - 1) * (24 + 2 * config.kv_cache.tokens_per_block);
    config.max_num_tokens = std::max(*config.max_num_tokens, 2 * kMixBeams);
  }
  ThreadedEngine ranks(config, hooks);
  EngineCore& engine = ranks.core();
  const RequestId first_id = 1 + (retrains_ ? retrain(engine, requests, *checkpoint, dice) : 0);

  std::vector<Answer> answers(requests.size());
  const bool recurrent = hybrid || round % 3 == 0;
  std::map<std::size_t, int> reply_ends;  // by second turn
  std::set<std::size_t> cancellations;
  std::size_t submitted = 0;
  for (std::size_t ended = 0; ended < requests.size();) {
    if (submitted < requests.size() && (submitted == ended || dice.one_in(2))) {
      const std::size_t last = std::min(submitted + dice.between(1, 6), requests.size());
      engine.submit({&requests[submitted], &requests[last - 1] + 1});
      submitted = last;
      if (dice.one_in(2)) {
        const std::size_t victim = dice.between(0, int(submitted) - 1);
        cancellations.insert(victim);
        engine.mailbox().cancel({first_id + victim});
      }
      if (retrains_) disturb(engine, dice);
    }
    const std::vector<Response> responses = engine.mailbox().await(std::nullopt, kDeadline);
    ASSERT_FALSE(responses.empty());
    for (const Response& response : responses) {
      const std::size_t index = response.request - first_id;
      answers[index].add(response);
      if (!response.is_final) continue;
      ++ended;
      // Some chats go on, with the reply kept, while the others still run.
      Request turn = requests[index];
      const std::vector<Token> reply = answers[index].tokens();
      if (!recurrent || submitted < kRequests || requests.size() == kRequests + 4) continue;
      if (alone[index].error) continue;
      if (reply.empty() || turn.prompt.size() + reply.size() > 52) continue;
      turn.prompt.insert(turn.prompt.end(), reply.begin(), reply.end());
      reply_ends.emplace(requests.size(), static_cast<int>(turn.prompt.size()) - 1);
      turn.prompt.insert(turn.prompt.end(), {1, 2, 3});
      alone.push_back(answer_of(cold, requests.emplace_back(std::move(turn))));
      answers.emplace_back();
    }
  }

  for (std::size_t i = 0; i < requests.size(); ++i) {
    SCOPED_TRACE(testing::Message() << "request " << i);
    if (spoils_ && i < kRequests && i % 4 == 2) {
      EXPECT_THAT(alone[i].error.value_or(""), testing::HasSubstr("logits hold NaN"));
      if (answers[i].error) {  // unless it was cancelled first
        EXPECT_EQ(answers[i].error, alone[i].error);
        ++failed_for_nan_;
      }
      for (const auto& [index, choice] : answers[i].choices) {
        EXPECT_EQ(choice.finish_reason, FinishReason::kCancelled);
        EXPECT_LE(choice.tokens.size(), 1);
      }
      continue;
    }
    ASSERT_EQ(answers[i].error, std::nullopt);
    if (!requests[i].beam_search) {
      ASSERT_EQ(answers[i].choices.size(), requests[i].n);
    } else if (was_cancelled(answers[i], alone[i], retrains_ || cancellations.contains(i))) {
      ++cancelled_;
      continue;
    } else {
      ASSERT_EQ(answers[i].choices.size(), alone[i].choices.size());
      ++searches_;
      searches_after_a_hit_ += answers[i].metrics.cached_tokens > 0 ? 1 : 0;
      preempted_searches_ += answers[i].metrics.preemptions;
    }
    if (!exact) {
      tokens_checked_ += expect_close(answers[i], requests[i], cold);
    } else {
      expect_exact(answers[i], alone[i]);
      tokens_checked_ += answers[i].metrics.generated_tokens;
    }
    if (requests[i].adapter) {
      adapted_after_a_hit_ += answers[i].metrics.cached_tokens > 0 ? 1 : 0;
      adapted_preemptions_ += answers[i].metrics.preemptions;
      adapted_drafts_ += answers[i].metrics.accepted_drafts;
      const bool trainable = requests[i].adapter->id == adapters[0].id;
      read_trainable_rows_ += trainable && std::ranges::min(requests[i].prompt) < 6 ? 1 : 0;
    }
    for (const auto& [index, choice] : answers[i].choices) {
      ++(choice.finish_reason == FinishReason::kCancelled ? cancelled_ : choices_);
      if (choice.tokens == alone[i].tokens(index)) ++choices_as_alone_;
      const auto added =
          std::ranges::count_if(choice.tokens, [](Token t) { return t >= kTinyVocab; });
      EXPECT_TRUE(added == 0 || (requests[i].adapter && requests[i].adapter->id == adapters[2].id));
      added_tokens_ += added;
      layers_after_a_hit_ +=
          !choice.layer_outputs.empty() && answers[i].metrics.cached_tokens > 0 ? 1 : 0;
      if (!requests[i].output.routed_experts || choice.tokens.empty()) continue;
      EXPECT_EQ(choice.routed_experts.size(),
                (requests[i].prompt.size() + choice.tokens.size() - 1) *
                    engine.info().expert_layers * engine.info().experts_per_token);
      routed_after_a_hit_ += answers[i].metrics.cached_tokens > 0 ? 1 : 0;
      routed_after_a_preemption_ += answers[i].metrics.preemptions;
    }
  }
  for (const auto& [turn, position] : reply_ends) {
    resumed_replies_ += hybrid && answers[turn].metrics.cached_tokens == position ? 1 : 0;
  }
  engine.audit();
  for (const AdapterStatus& adapter : engine.adapters()) {
    adapters_brought_back_ += adapter.uploads > 1 ? 1 : 0;
  }
  const Statistics stats = engine.mailbox().statistics();
  seen_.steps += stats.steps;
  seen_.graph_steps += stats.graph_steps;
  seen_.cached_tokens += stats.cached_tokens;
  seen_.preemptions += stats.preemptions;
  seen_.tower_runs += stats.tower_runs;
  seen_.drafted_tokens += stats.drafted_tokens;
  seen_.accepted_drafts += stats.accepted_drafts;
  seen_.kv_cache.evicted_blocks += stats.kv_cache.evicted_blocks;
  seen_.kv_cache.onboarded_blocks += stats.kv_cache.onboarded_blocks;
  if (!hybrid) return;
  Statistics& own = hybrids_[model == MixModel::kGdn ? 1 : 0];
  own.cached_tokens += stats.cached_tokens;
  own.accepted_drafts += stats.accepted_drafts;
}

}  // namespace tokenmill
