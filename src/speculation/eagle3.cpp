// An Eagle3 head: a projection of the target's features, and a Llama or Qwen3 layer whose attention
// reads the next token's embedding beside them.

#include "base/error.h"
#include "kernels/pointwise/pointwise.h"
#include "models/network.h"
#include "speculation/drafters.h"
#include "speculation/eagle3_config.h"
#include "speculation/head.h"

namespace tokenmill {
namespace {

constexpr const char* kFirstLayer = "midlayer|layers.0";

Linear load_wide_linear(const Scope& scope, const Slice& outputs, std::int64_t inputs,
                        const char* label) {
  return {{.parts = {{scope.path(), outputs}}, .inputs = Slice::whole(inputs), .keep_wide = true},
          scope,
          label};
}

OutputHead load_draft_head(const Scope& scope, const Eagle3Config& config) {
  return {scope, config.draft_vocab,
          load_wide_linear(scope, scope.share(config.draft_vocab), config.decoder.hidden,
                           "gemm draft head")};
}

// Absent if the head shares the target's.
std::optional<Embedding> load_own_embedding(const Eagle3Config& config, const Scope& scope) {
  const DecoderConfig& c = config.decoder;
  if (c.hidden == config.target_hidden && !scope.context().weights.stores(scope.path())) {
    return std::nullopt;
  }
  return Embedding(scope, scope.path() + ".weight", c.vocab, c.hidden);
}

struct Eagle3Layers {
  Eagle3Layers(const Eagle3Config& config, const DecoderConfig& c, const Scope& root)
      : embedding(load_own_embedding(config, root / "embed_tokens")),
        fc(load_wide_linear(root / "fc", Slice::whole(c.hidden),
                            std::ssize(config.aux_layers) * config.target_hidden,
                            "gemm draft input")),
        token_norm(root / kFirstLayer, c.norm.named("input_layernorm"), c.hidden),
        state_norm(root / kFirstLayer, c.norm.named("hidden_norm"), c.hidden),
        norm(root, c.norm.named("norm"), c.hidden),
        head(load_draft_head(root / "lm_head", config)) {
    const auto parts = static_cast<int>(config.aux_layers.size());
    if (config.norm_before_fc) {
      feature_norms.emplace_back(root, c.norm.named("input_norm"), parts * config.target_hidden);
    }
    for (int part = 0; config.fc_norm && part < parts; ++part) {
      feature_norms.emplace_back(root, c.norm.named(text("fc_norm.{}", part)),
                                 config.target_hidden);
    }
    AttentionSpec joined = c.attention_of(0);
    joined.input_norms = {c.norm.named("input_layernorm"), c.norm.named("hidden_norm")};
    LayerSpec first = c.layer(joined, c.mlp);
    first.front().before.reset();
    blocks.emplace_back(root / kFirstLayer, first, 0);
    for (int layer = 1; layer < c.layers; ++layer) {
      blocks.emplace_back(root / "layers" / layer, c.layer(c.attention_of(layer), c.mlp), layer);
    }
  }

  std::optional<Embedding> embedding;
  std::vector<Norm> feature_norms;  // each over an equal part of the features
  Linear fc;
  Norm token_norm;
  Norm state_norm;
  std::vector<Block> blocks;
  Norm norm;
  OutputHead head;
};

// What it cannot state itself, it has from the model that it drafts for.
Eagle3Layers build_head(const Eagle3Config& config, const ModelInfo& model, BuildContext context) {
  context.dtype = model.dtype;
  context.hidden = config.decoder.hidden;
  context.max_positions = model.max_positions;  // its own are only those it was trained on
  context.kv_dtype = model.kv_dtype;
  return {config, config.decoder, Scope(context)};
}

// What the layers point into.
struct Eagle3Memory {
  Buffer weights{};
  Buffer tokens{};
};

class Eagle3Drafter final : public HeadDrafter {
 public:
  Eagle3Drafter(DrafterTraits traits, Eagle3Config config, Eagle3Layers layers, Eagle3Memory memory,
                const Vocabulary& target)
      : HeadDrafter(std::move(traits)),
        config_(std::move(config)),
        layers_(std::move(layers)),
        memory_(std::move(memory)),
        target_(target) {}

 private:
  Output output() const override {
    return {layers_.norm, layers_.head, config_.decoder.hidden, config_.norm_output,
            memory_.tokens.data<Token>()};
  }

  Matrix first_state(Step& step, const Matrix& features) const override {
    const Step::Frame frame(step);
    const std::int64_t parts = std::ssize(layers_.feature_norms);
    const Matrix input =
        parts > 0 ? step.scratch(features.rows, features.cols, features.dtype) : features;
    for (std::int64_t part = 0; part < parts; ++part) {
      const std::int64_t width = features.cols / parts;
      layers_.feature_norms[part](step, features.col_range(part * width, width),
                                  {input.col_range(part * width, width)});
    }
    const Matrix state = step.keep(features.rows, layers_.fc.outputs(), features.dtype);
    layers_.fc(step, {input}, state);
    return state;
  }

  Residual run_layers(Step& step, const Matrix& state) const override {
    const Matrix joined = attention_input(step, state);
    if (config_.norm_before_residual) {
      step.run(Convert{.in = {joined.col_range(state.cols, state.cols)}, .out = {state}});
    }
    Residual x(state);
    layers_.blocks.front()(step, x, {}, joined);
    for (const Block& block : std::span(layers_.blocks).subspan(1)) block(step, x);
    return x;
  }

  void fill_cache(Step& step, const Matrix& state) const override {
    if (layers_.blocks.size() == 1) {
      layers_.blocks.front().fill_cache(step, attention_input(step, state));
    } else {
      run_layers(step, state);
    }
  }

  Matrix attention_input(Step& step, const Matrix& state) const {
    return join_norms(step, layers_.token_norm, embed(step), layers_.state_norm, state);
  }

  Matrix embed(Step& step) const {
    return layers_.embedding ? (*layers_.embedding)(step) : target_.embed_tokens(step);
  }

  Eagle3Config config_;
  Eagle3Layers layers_;
  Eagle3Memory memory_;
  const Vocabulary& target_;
};

}  // namespace

void dry_load_eagle3(const EngineConfig& config, const ModelInfo& model,
                     const Communicator& ranks) {
  const ModelConfig file = read_eagle3_file(config.speculation.model);
  const std::unique_ptr<Device> cpu = open_cpu_device(1);
  WeightLoader weights(file, {.dummy = true, .quantize = config.quantization == Quantization::kFp8},
                       *cpu);
  StateLayout state(config.kv_cache.tokens_per_block);
  build_head({file, model, config.speculation.eagle3_layers}, model, {weights, state, ranks});
}

std::unique_ptr<Drafter> load_eagle3(const EngineConfig& config, const Model& model,
                                     const ModelTarget& target) {
  const ModelInfo& about = model.info();
  const ModelConfig file = read_eagle3_file(config.speculation.model);
  Eagle3Config head(file, about, config.speculation.eagle3_layers);
  WeightLoader weights(file,
                       {.dummy = config.load_format == LoadFormat::kDummy,
                        .quantize = config.quantization == Quantization::kFp8},
                       target.device);
  const std::vector<Token> tokens = read_draft_tokens(weights, head);
  if (weights.stores(stored_path(weights, "", kFirstLayer) + ".self_attn.q_norm")) {
    head.decoder.attention.head_norms = head.decoder.norm;
  }
  Eagle3Memory memory;
  const auto build = [&](StateLayout& state) {
    return build_head(head, about,
                      {.weights = weights,
                       .state = state,
                       .ranks = target.ranks,
                       .window_limits = config.kv_cache.max_attention_window});
  };
  StateLayout trial_state = target.state;
  const std::optional<Embedding> dry_run = build(trial_state).embedding;
  const std::int64_t unread_bytes = dry_run ? dry_run->table().bytes() : 0;
  const double share =
      static_cast<double>(weights.bytes() - unread_bytes) / static_cast<double>(about.weight_bytes);
  DrafterTraits traits{.max_drafts = config.speculation.max_drafts,
                       .cost = std::max(share, 1.0 / about.layers),
                       .aux_layers = head.aux_layers,
                       .has_state = true,
                       .weight_bytes = weights.bytes()};

  weights.check_unused();
  weights.reserve();
  Eagle3Layers layers = build(target.state);
  target.state.declare_lookahead(1);
  memory.tokens =
      target.device.allocate(std::ssize(tokens) * sizeof(Token), "the draft vocabulary");
  target.stream.copy(memory.tokens.data(), tokens.data(), memory.tokens.bytes());
  memory.weights = weights.finish(target.stream);
  weights.note_fixed("d2t", "is the drafter's vocabulary");
  if (target.recipes != nullptr) target.recipes->push_back(weights.take_recipe());
  return std::make_unique<Eagle3Drafter>(std::move(traits), std::move(head), std::move(layers),
                                         std::move(memory), model.network().vocabulary);
}

}  // namespace tokenmill
