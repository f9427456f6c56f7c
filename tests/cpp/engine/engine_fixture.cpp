#include "engine_fixture.h"

#include "base/error.h"
#include "kernels/pointwise/pointwise.h"
#include "ranks/rank_server.h"
#include "stand_in_ops.h"

namespace tokenmill {
namespace {

// Another model, whose embedding goes through a callback.
class WrappedModel : public Model {
 public:
  using Callback = std::function<Residual(const Model& inner, Step&)>;
  WrappedModel(std::unique_ptr<Model> inner, Callback embed)
      : inner_(std::move(inner)), embed_(std::move(embed)) {}

  const ModelInfo& info() const override { return inner_->info(); }
  const Network& network() const override { return inner_->network(); }
  const Tower* tower() const override { return inner_->tower(); }
  Residual embed(Step& step) const override { return embed_(*inner_, step); }
  void run_layer(Step& step, Residual& x, int layer, const RowChoice& wanted) const override {
    inner_->run_layer(step, x, layer, wanted);
  }
  void head(Step& step, const Residual& x, const std::int32_t* rows,
            const Matrix& logits) const override {
    inner_->head(step, x, rows, logits);
  }

 private:
  std::unique_ptr<Model> inner_;
  Callback embed_;
};

class ModelWithStandInTower final : public WrappedModel, Tower {
 public:
  ModelWithStandInTower(std::unique_ptr<Model> inner, int deepstack_layers)
      : WrappedModel(std::move(inner), &Model::embed), info_(WrappedModel::info()) {
    const int width = info_.segments.embedding_width + deepstack_layers * info_.hidden;
    info_.tower = {
        .patch_values = width / 4, .merge = 2, .max_tokens = kStandInTokens, .width = width};
  }

  const ModelInfo& info() const override { return info_; }
  const Tower* tower() const override { return this; }
  std::int64_t activation_bytes(Stream& /*stream*/, int /*lora_rank_groups*/) const override {
    return 1 << 16;
  }
  void run(std::span<const TowerInput> inputs, const AdapterTables& /*adapters*/, Stream& stream,
           Arena arena) const override {
    void* scratch = arena.push_scratch(1 << 16);
    for (const TowerInput& input : inputs) {
      const Matrix& out = input.out;
      const std::vector<float>& values = input.image->values;
      std::vector<std::byte> narrowed(out.bytes());
      narrow(values.data(), narrowed.data(), out.dtype, std::ssize(values));
      stream.copy(scratch, narrowed.data(), out.bytes());
      stream.copy(out.data, scratch, out.bytes());
    }
  }

 private:
  ModelInfo info_;
};

class CallbackDrafter final : public Drafter {
 public:
  CallbackDrafter(int drafts, Propose propose)
      : Drafter({.max_drafts = drafts}), propose_(std::move(propose)) {}
  void propose(Step& step, const DraftInputs& in) const override { propose_(step, in); }

 private:
  Propose propose_;
};

template <class T>
void extend(std::vector<T>& whole, const std::vector<T>& part) {
  whole.insert(whole.end(), part.begin(), part.end());
}

}  // namespace

void Answer::add(const Response& response) {
  EXPECT_FALSE(ended) << "a response came after the final one";
  for (const ChoiceOutput& news : response.choices) {
    ChoiceOutput& choice = choices[news.index];
    EXPECT_EQ(choice.finish_reason, FinishReason::kNone);
    extend(choice.tokens, news.tokens);
    extend(choice.logprobs, news.logprobs);
    extend(choice.logits, news.logits);
    extend(choice.routed_experts, news.routed_experts);
    extend(choice.layer_outputs, news.layer_outputs);
    choice.cumulative_logprob = news.cumulative_logprob;
    choice.finish_reason = news.finish_reason;
  }
  extend(prompt_logprobs, response.prompt_logprobs);
  extend(context_logits, response.context_logits);
  error = response.error;
  metrics = response.metrics;
  ended = response.is_final;
  ++responses;
}

Answer await_answer(EngineCore& engine, RequestId request) {
  Answer answer;
  while (!answer.ended) {
    const std::vector<Response> responses = engine.mailbox().await(request, kDeadline);
    require<Error>(!responses.empty(), "request {} hangs", request);
    for (const Response& response : responses) answer.add(response);
  }
  return answer;
}

Answer answer_of(EngineCore& engine, Request request) {
  return await_answer(engine, engine.submit({std::move(request)}).front());
}

std::vector<Token> tiny_prompt(int length, int seed) {
  std::vector<Token> tokens(length);
  for (int i = 0; i < length; ++i) {
    tokens[i] = static_cast<Token>(mix_bits(seed * 1000 + i + 1) % kTinyVocab);
  }
  return tokens;
}

void add_recurrent_layer(TestHooks& hooks) {
  hooks.load_model = [](const EngineConfig& config, const ModelTarget& target) {
    std::unique_ptr<Model> model = load_model(config, target);
    const StateRef state = target.state.declare_fixed(5000);
    return std::make_unique<WrappedModel>(std::move(model), [=](const Model& inner, Step& step) {
      step.run(StirTokens{step.batch(), state, kTinyVocab});
      return inner.embed(step);
    });
  };
}

void add_stand_in_tower(TestHooks& hooks, int deepstack_layers) {
  hooks.load_model = [=, load = hooks.load_model ? hooks.load_model : load_model](
                         const EngineConfig& config, const ModelTarget& target) {
    return std::make_unique<ModelWithStandInTower>(load(config, target), deepstack_layers);
  };
}

InputSegment random_segment(const EngineInfo& info, SegmentKind kind, int begin, PatchGrid grid,
                            int seed) {
  const auto tokens = static_cast<int>(grid.patches());
  const bool is_text = kind == SegmentKind::kEmbeddings;
  const std::int64_t width = is_text ? info.embedding_width : info.tower.value().width;
  SegmentContent content{kind, random_values(tokens * width, seed)};
  if (!is_text) content.grid = {grid.frames, 2 * grid.rows, 2 * grid.columns};
  if (grid.frames > 1) content.frame_step = 4.5F;
  return {begin, begin + tokens, std::make_shared<SegmentContent>(std::move(content))};
}

// It adds a second embedding, which is zero but for one row of NaN.
void spoil_token(TestHooks& hooks, Token token, const std::shared_ptr<std::atomic<bool>>& active) {
  hooks.load_model = [=, load = hooks.load_model ? hooks.load_model : load_model](
                         const EngineConfig& config, const ModelTarget& target) {
    std::unique_ptr<Model> model = load(config, target);
    const auto memory = std::make_shared<DeviceMemory>(target.device);
    const Matrix table = memory->poisoned(kTinyVocab, model->info().hidden, model->info().dtype);
    memory->stream().fill(table.data, 0, table.bytes());
    memory->stream().fill(table.at(token), 0xff, table.bytes() / kTinyVocab);
    memory->stream().synchronize();
    return std::make_unique<WrappedModel>(
        std::move(model), [memory, table, active](const Model& inner, Step& step) {
          const Matrix second = step.keep(step.batch().rows, table.cols, table.dtype);
          step.run(Embed{table, step.batch().token_ids, second});
          Residual x = inner.embed(step);
          return active == nullptr || *active ? Residual(x.settled(step), second) : x;
        });
  };
}

void add_drafter(TestHooks& hooks, int drafts, const Propose& propose) {
  hooks.make_drafter = [=](const ModelTarget&) {
    return std::make_unique<CallbackDrafter>(drafts, propose);
  };
}

void add_scripted_drafter(TestHooks& hooks, std::vector<Token> script, int drafts, int lookahead) {
  script.resize(FollowScript::kEntries, -1);
  hooks.make_drafter = [=, script = std::move(script)](const ModelTarget& target) {
    target.state.declare_lookahead(lookahead);
    const auto memory = std::make_shared<DeviceMemory>(target.device);
    return std::make_unique<CallbackDrafter>(
        drafts, [memory, table = memory->upload(script)](Step& step, const DraftInputs& in) {
          step.run(FollowScript{step.batch(), in.memory, table, in.drafts});
        });
  };
}

void add_to_script(std::vector<Token>& script, const std::vector<Token>& prompt,
                   const std::vector<Token>& output, int wrong_every) {
  script.resize(FollowScript::kEntries, -1);
  for (int i = 1; i < std::ssize(output); ++i) {
    const int position = static_cast<int>(prompt.size()) + i - 1;
    const Token draft = (output[i] + (i % wrong_every == 0 ? 3 : 0)) % kTinyVocab;
    script[FollowScript::entry(position, output[i - 1])] = draft;
    // The chain goes on after a wrong draft, too.
    if (draft != output[i]) script[FollowScript::entry(position + 1, draft)] = draft;
  }
}

std::shared_ptr<AdapterWeights> with_trainable_rows(const AdapterWeights& adapter,
                                                    const ModelInfo& model) {
  auto weights = std::make_shared<AdapterWeights>(adapter);
  const AdapterTarget& embedding = model.adapter_targets.front();
  weights->config.insert(1, R"("trainable_token_indices": [3, 1, 0, 5, 4, 2], )");
  weights->tensors[embedding.module + ".token_adapter.trainable_tokens_delta"] = {
      {6, embedding.width}, random_values(6 * embedding.width, 1)};
  return weights;
}

std::shared_ptr<AdapterWeights> with_own_tables(const AdapterWeights& adapter,
                                                const ModelInfo& model, int added) {
  auto weights = std::make_shared<AdapterWeights>(adapter);
  const std::int64_t tokens = model.vocab_size + added;
  const auto draw = [&](AdapterTensor& tensor, const Shape& shape, float deviation) {
    const std::int64_t count = shape[0] * (shape.size() > 1 ? shape[1] : 1);
    tensor = {shape, random_values(count, weights->tensors.size(), deviation)};
  };
  for (auto& [name, factor] : weights->tensors) {
    if (name.ends_with("embed_tokens.lora_embedding_A"))
      draw(factor, {factor.shape[0], tokens}, 0.5F);
    if (name.ends_with("lm_head.lora_B.weight")) draw(factor, {tokens, factor.shape[1]}, 0.1F);
  }
  for (const AdapterTarget& target : model.adapter_targets) {
    if (!target.tokens) continue;
    const std::string module = "base_model.model." + target.module;
    draw(weights->tensors[module + ".weight"], {tokens, target.weight.inputs},
         target.embedding ? 1 : 0.2F);
    if (target.tokens->bias.present()) draw(weights->tensors[module + ".bias"], {tokens}, 0.1F);
  }
  return weights;
}

void ThirdsConstraint::allow(std::span<std::uint32_t> mask) {
  for (Token token = 0; token < kTinyVocab; ++token) {
    if (allows(sums_.back(), token)) mask[token / 32] |= 1U << token % 32;
  }
}

ThreadedEngine::ThreadedEngine(EngineConfig config, const TestHooks& hooks) {
  const int ranks = config.parallel.tensor * config.parallel.pipeline;
  check_config(config);
  if (ranks > 1) config.parallel.rendezvous = std::make_shared<Rendezvous>();
  for (int rank = 0; ranks > 1 && rank < ranks; ++rank) {
    ranks_.emplace_back([ticket = config.parallel.rendezvous->ticket(), rank, hooks] {
      run_rank(ticket, rank, {.owns_process = false, .hooks = hooks});
    });
  }
  core_.emplace(config, hooks);
}

EngineConfig EngineFixture::small_config() const {
  EngineConfig config = model_.config(on_gpu() ? DeviceChoice::kCuda : DeviceChoice::kCpu);
  config.dtype = on_gpu() ? Precision::kFloat16 : Precision::kFloat32;
  config.max_batch_size = 8;
  config.max_num_tokens = 128;
  config.max_seq_len = 128;
  config.steps_in_flight = 2;
  config.cpu_threads = 1;
  config.kv_cache.max_tokens = 1024;
  config.kv_cache.tokens_per_block = 8;
  return config;
}

}  // namespace tokenmill
