// An Eagle3 head: a projection of the target's features, and a Llama or Qwen3 layer whose attention
// reads the next token's embedding beside them.

#include "base/error.h"
#include "checkpoint/torch_file.h"
#include "kernels/pointwise/convert.h"
#include "models/families/moe_decoder.h"
#include "speculation/drafters.h"
#include "speculation/eagle3_config.h"
#include "speculation/head.h"

namespace tokenmill {
namespace {

Linear load_wide_linear(const Scope& scope, const Slice& outputs, std::int64_t inputs,
                        const char* label) {
  return {{.parts = {{scope.path(), outputs}}, .inputs = Slice::whole(inputs), .keep_wide = true},
          scope,
          label};
}

OutputHead load_draft_head(const Scope& scope, const Eagle3Config& config) {
  return {scope, config.draft_vocab,
          load_wide_linear(scope, scope.share(config.draft_vocab), config.decoder.norm.size,
                           "gemm draft head")};
}

AttentionConfig joined_attention(const DecoderConfig& c) {
  AttentionConfig attention = c.attention_of(0);
  attention.inputs = 2 * c.norm.size;
  attention.input_norms = {"input_layernorm", "hidden_norm"};
  return attention;
}

// Absent if the head shares the target's.
std::optional<Embedding> load_own_embedding(const Eagle3Config& config, const Scope& scope) {
  const std::string name = scope.path() + ".weight";
  const VocabularyConfig& shape = config.decoder.vocabulary;
  if (shape.norm.size == config.target_hidden && scope.context().weights.find(name) == nullptr) {
    return std::nullopt;
  }
  return Embedding(scope, name, shape.size, shape.norm.size);
}

struct Eagle3Layers {
  Eagle3Layers(const Eagle3Config& config, const Scope& root, const Scope& first)
      : embedding(load_own_embedding(config, root / "embed_tokens")),
        fc(load_wide_linear(root / "fc", Slice::whole(config.decoder.norm.size),
                            std::ssize(config.aux_layers) * config.target_hidden,
                            "gemm draft input")),
        rotary(root, config.decoder.rope),
        token_norm(first / "input_layernorm", config.decoder.norm),
        state_norm(first / "hidden_norm", config.decoder.norm),
        attention(first / "self_attn", joined_attention(config.decoder), rotary, 0),
        mlp_norm(first / "post_attention_layernorm", config.decoder.norm),
        mlp(first / "mlp", config.decoder.mlp),
        norm(root / "norm", config.decoder.norm),
        head(load_draft_head(root / "lm_head", config)) {
    const DecoderConfig& c = config.decoder;
    const auto aux_layers = static_cast<int>(config.aux_layers.size());
    if (config.norm_before_fc) {
      feature_norms.emplace_back(root / "input_norm",
                                 NormConfig{aux_layers * config.target_hidden, c.norm.epsilon});
    }
    for (int aux = 0; config.fc_norm && aux < aux_layers; ++aux) {
      feature_norms.emplace_back(root / "fc_norm" / aux,
                                 NormConfig{config.target_hidden, c.norm.epsilon});
    }
    for (int layer = 1; layer < c.layers; ++layer) {
      const Scope s = root / "layers" / layer;
      further.emplace_back(
          new DecoderBlock(c, s, Attention(s / "self_attn", c.attention_of(layer), rotary, layer),
                           GatedMlp(s / "mlp", c.mlp)));
    }
  }

  std::optional<Embedding> embedding;
  std::vector<RmsNorm> feature_norms;  // each over an equal part of the features
  Linear fc;
  Rotary rotary;
  RmsNorm token_norm;
  RmsNorm state_norm;
  Attention attention;
  RmsNorm mlp_norm;
  GatedMlp mlp;
  std::vector<std::unique_ptr<Block>> further;
  RmsNorm norm;
  OutputHead head;
};

// What the layers point into.
struct Eagle3Memory {
  Buffer weights{};
  Buffer tokens{};
  std::set<std::string> step_keys{};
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
    return {layers_.norm, layers_.head, config_.decoder.norm.size, config_.norm_output,
            memory_.tokens.data<Token>()};
  }

  Matrix first_state(Step& step, const Matrix& features) const override {
    const Step::Frame frame(step);
    const std::int64_t parts = std::ssize(layers_.feature_norms);
    const Matrix input =
        parts > 0 ? step.scratch(features.rows, features.cols, features.dtype) : features;
    for (std::int64_t part = 0; part < parts; ++part) {
      const std::int64_t width = features.cols / parts;
      layers_.feature_norms[part].write(step, {features.col_range(part * width, width)},
                                        input.col_range(part * width, width));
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
    Residual x{state};
    x += layers_.attention(step, layers_.state_norm(x), joined);
    x += layers_.mlp(step, layers_.mlp_norm(x));
    for (const std::unique_ptr<Block>& block : layers_.further) (*block)(step, x);
    return x;
  }

  void fill_cache(Step& step, const Matrix& state) const override {
    if (layers_.further.empty()) {
      layers_.attention.cache(step, attention_input(step, state));
    } else {
      run_layers(step, state);
    }
  }

  Matrix attention_input(Step& step, const Matrix& state) const {
    return join_norms(step, layers_.token_norm, embed(step), layers_.state_norm, state);
  }

  Matrix embed(Step& step) const {
    return layers_.embedding ? (*layers_.embedding)(step) : target_.embed(step).sum;
  }

  Eagle3Config config_;
  Eagle3Layers layers_;
  Eagle3Memory memory_;
  const Vocabulary& target_;
};

TensorIndex read_head_tensors(const std::string& folder) {
  const std::string pickled = folder + "/pytorch_model.bin";
  const bool only_pickled = path_exists(pickled) && !path_exists(folder + "/model.safetensors");
  return only_pickled ? read_torch_file(pickled) : read_checkpoint(folder);
}

}  // namespace

void dry_load_eagle3(const EngineConfig& config, const ModelInfo& model,
                     const Communicator& ranks) {
  const ModelConfig file = read_eagle3_file(config.speculation.model);
  const std::unique_ptr<Device> cpu = open_cpu_device(1);
  WeightLoader weights(file, {.dummy = true, .quantize = config.quantization == Quantization::kFp8},
                       *cpu);
  StateLayout state(config.kv_cache.tokens_per_block);
  std::set<std::string> step_keys;
  BuildContext context{.weights = weights,
                       .state = state,
                       .ranks = ranks,
                       .step_keys = step_keys,
                       .dtype = model.dtype,
                       .kv_dtype = model.kv_dtype};
  const Scope root(context);
  const Eagle3Layers layers(Eagle3Config(file, model, config.speculation.eagle3_layers), root,
                            root / "midlayer");
}

std::unique_ptr<Drafter> load_eagle3(const EngineConfig& config, const Model& model,
                                     const ModelTarget& target) {
  const ModelInfo& about = model.info();
  const ModelConfig file = read_eagle3_file(config.speculation.model);
  Eagle3Config head(file, about, config.speculation.eagle3_layers);
  WeightLoader weights(file,
                       {.dummy = config.load_format == LoadFormat::kDummy,
                        .quantize = config.quantization == Quantization::kFp8,
                        .read = read_head_tensors},
                       target.device);
  const std::vector<Token> tokens = read_draft_tokens(weights, head);
  const std::string first =
      weights.find("layers.0.hidden_norm.weight") != nullptr ? "layers.0" : "midlayer";
  head.decoder.attention.head_norms |= weights.find(first + ".self_attn.q_norm.weight") != nullptr;
  Eagle3Memory memory;
  const auto build = [&](StateLayout& state) {
    BuildContext context{.weights = weights,
                         .state = state,
                         .ranks = target.ranks,
                         .step_keys = memory.step_keys,
                         .dtype = about.dtype,
                         .kv_dtype = about.kv_dtype,
                         .window_limits = config.kv_cache.max_attention_window};
    const Scope root(context);
    return Eagle3Layers(head, root, root / first);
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
  return std::make_unique<Eagle3Drafter>(std::move(traits), std::move(head), std::move(layers),
                                         std::move(memory), model.network().vocabulary);
}

}  // namespace tokenmill
