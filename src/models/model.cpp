#include "models/model.h"

#include <array>

#include "base/error.h"
#include "models/network.h"

namespace tokenmill {
namespace {

struct ModelFamily {
  const char* model_type;
  const char* architecture;
  Network (*build)(const ModelConfig&, const Scope&);
};

constexpr std::array kModelFamilies{
    ModelFamily{"llama", "LlamaForCausalLM", build_llama},
    ModelFamily{"mistral", "MistralForCausalLM", build_mistral},
    ModelFamily{"ministral", "MinistralForCausalLM", build_mistral},
    ModelFamily{"qwen2", "Qwen2ForCausalLM", build_qwen2},
    ModelFamily{"qwen3", "Qwen3ForCausalLM", build_qwen3},
    ModelFamily{"mixtral", "MixtralForCausalLM", build_mixtral},
    ModelFamily{"qwen2_moe", "Qwen2MoeForCausalLM", build_qwen2_moe},
    ModelFamily{"qwen3_moe", "Qwen3MoeForCausalLM", build_qwen3_moe},
    ModelFamily{"glm4_moe", "Glm4MoeForCausalLM", build_glm4_moe},
    ModelFamily{"deepseek_v2", "DeepseekV2ForCausalLM", build_deepseek_v2},
    ModelFamily{"deepseek_v3", "DeepseekV3ForCausalLM", build_deepseek_v3},
    ModelFamily{"mamba2", "Mamba2ForCausalLM", build_mamba2},
    ModelFamily{"nemotron_h", "NemotronHForCausalLM", build_nemotron_h},
    ModelFamily{"granitemoehybrid", "GraniteMoeHybridForCausalLM", build_granite_hybrid},
    ModelFamily{"qwen3_next", "Qwen3NextForCausalLM", build_qwen3_next},
    ModelFamily{"qwen3_5", "Qwen3_5ForConditionalGeneration", build_qwen3_5},
    ModelFamily{"qwen3_5_text", "Qwen3_5ForCausalLM", build_qwen3_5},
    ModelFamily{"qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", build_qwen3_5_moe},
    ModelFamily{"qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", build_qwen3_5_moe},
};

// As in transformers, `model_type` decides; `architectures` must be a model that generates text.
const ModelFamily& find_family(const ModelConfig& config) {
  std::string advice = "the architectures that are supported are";
  for (const ModelFamily& family : kModelFamilies) {
    advice += text("{} {}", &family == kModelFamilies.data() ? "" : ",", family.architecture);
  }
  const auto find = [&](const Json& name, const char* ModelFamily::*field) -> const ModelFamily& {
    for (const ModelFamily& family : kModelFamilies) {
      if (name.string_or("") == family.*field) return family;
    }
    name.refuse(advice);
  };
  const std::vector<Json> architectures = config["architectures"].items();
  const ModelFamily* family = nullptr;
  if (!architectures.empty()) family = &find(architectures[0], &ModelFamily::architecture);
  if (family == nullptr || config["model_type"].present()) {
    family = &find(config["model_type"], &ModelFamily::model_type);
  }
  if (config["draft_vocab_size"].present()) {
    config["draft_vocab_size"].refuse("this is an Eagle3 draft, so load the model it drafts for");
  }
  return *family;
}

DType checkpoint_dtype(const ModelConfig& config, WeightLoader& weights) {
  const Json stated = config["dtype"];
  if (!stated.present()) {
    const StoredTensor* norm = weights.find("model.norm.weight");
    if (norm == nullptr) norm = weights.find("backbone.norm_f.weight");
    return norm == nullptr || norm->dtype() == DType::kFp8 ? DType::kBF16 : norm->dtype();
  }
  if (stated.string() == "bfloat16") return DType::kBF16;
  if (stated.string() == "float16") return DType::kF16;
  if (stated.string() == "float32") return DType::kF32;
  stated.refuse("choose the dtype bfloat16, float16 or float32 yourself");
}

std::optional<DType> dtype_of(Precision precision) {
  if (precision == Precision::kAuto) return std::nullopt;
  if (precision == Precision::kFloat32) return DType::kF32;
  return precision == Precision::kFloat16 ? DType::kF16 : DType::kBF16;
}

DType choose_dtype(Precision precision, const ModelConfig& config, WeightLoader& weights,
                   const Device& device) {
  const bool on_cpu = device.kind() == DeviceKind::kCpu;
  require(on_cpu || precision != Precision::kFloat32,
          "dtype float32 runs only on the CPU; choose bfloat16 or float16 for a GPU");
  if (const std::optional<DType> chosen = dtype_of(precision)) return *chosen;
  const DType stored = checkpoint_dtype(config, weights);
  return stored == DType::kF32 && !on_cpu ? DType::kBF16 : stored;
}

class LoadedModel final : public Model {
 public:
  LoadedModel(ModelInfo info, Network network, Buffer weights, std::set<std::string> step_keys)
      : info_(std::move(info)),
        network_(std::move(network)),
        weights_(std::move(weights)),
        step_keys_(std::move(step_keys)) {}

  const ModelInfo& info() const override { return info_; }
  const Network& network() const override { return network_; }
  Residual embed(Step& step) const override { return network_.vocabulary.embed(step); }
  void run_layers(Step& step, Residual& x, int first, int end) const override {
    for (int layer = first; layer < end; ++layer) {
      const Block& block = *network_.blocks[layer];
      x.may_narrow = layer + 1 == info_.layers && x.wanted.rows != nullptr && block.can_narrow();
      block(step, x);
    }
  }
  void head(Step& step, const Residual& x, const std::int32_t* rows,
            const Matrix& logits) const override {
    network_.vocabulary.head(step, x, rows, logits);
  }

 private:
  ModelInfo info_;
  Network network_;
  Buffer weights_;
  std::set<std::string> step_keys_;
};

// Without `loads` it is a dry run, and the model can do nothing but tell about itself.
std::unique_ptr<Model> build_model(const EngineConfig& config, const ModelTarget& target,
                                   bool loads) {
  for (const int window : config.kv_cache.max_attention_window) {
    require(window > 0, "max_attention_window holds {}; each window must be positive", window);
  }
  const ModelConfig model(config.model, config.config_overrides);
  const ModelFamily& family = find_family(model);
  WeightLoader weights(model,
                       {.dummy = config.load_format == LoadFormat::kDummy || !loads,
                        .quantize = config.quantization == Quantization::kFp8},
                       target.device);
  const DType dtype = choose_dtype(config.dtype, model, weights, target.device);
  const bool fp8_kv_demanded = config.kv_cache.dtype == KvCacheType::kFp8;
  const bool fp8_kv = fp8_kv_demanded || (weights.scheme().fp8_kv && target.device.profile().fp8);
  const bool quantised = weights.quantizes() || weights.scheme().quantised();
  ModelInfo info{.architecture = family.architecture,
                 .dtype = dtype,
                 .kv_dtype = fp8_kv ? DType::kFp8 : dtype,
                 .quantization = quantised ? "fp8" : ""};

  const DraftMethod method = config.speculation.method;
  std::set<std::string> step_keys;
  const auto build = [&](StateLayout& state) {
    info.adapter_targets.clear();
    BuildContext context{
        .weights = weights,
        .state = state,
        .ranks = target.ranks,
        .step_keys = step_keys,
        .dtype = dtype,
        .kv_dtype = info.kv_dtype,
        .kv_dtype_demanded = fp8_kv_demanded,
        .window_limits = config.kv_cache.max_attention_window,
        .recurrent_dtype = dtype_of(config.kv_cache.recurrent_dtype),
        .max_drafts = target.max_drafts,
        .wants_mtp = method == DraftMethod::kMtp,
        .adapter_targets = &info.adapter_targets,
        .placement = target.placement,
        .drafter_embeds = method == DraftMethod::kMtp || method == DraftMethod::kEagle3,
        .replayed_routes = config.replayed_routes};
    Network network = family.build(model, Scope(context));
    info.kv_dtype = context.kv_dtype;
    info.reads_wide_spans = context.reads_wide_spans;
    info.logged_layers = std::move(context.logged_layers);
    return network;
  };
  StateLayout trial_state = target.state;
  Network network = build(trial_state);
  const auto replayed = static_cast<int>(config.replayed_routes.size());
  require(replayed == 0 || (network.routes.layers > 0 && replayed == 1) ||
              replayed == network.routes.layers,
          "the routing to replay has {} layers, and the model has {} with experts", replayed,
          network.routes.layers);
  info.vocab_size = network.vocabulary.size();
  info.layers = static_cast<int>(network.blocks.size());
  info.hidden = network.vocabulary.hidden();
  info.max_positions = network.max_positions;
  info.end_tokens = model.end_tokens(info.vocab_size);
  info.weight_bytes = weights.bytes();
  model.require_known_overrides();

  Buffer memory;
  if (loads) {
    weights.check_unused();
    weights.reserve();
    network = build(target.state);
    memory = weights.finish(target.stream);
  }
  info.routes = network.routes;
  return std::make_unique<LoadedModel>(std::move(info), std::move(network), std::move(memory),
                                       std::move(step_keys));
}

}  // namespace

std::unique_ptr<Model> load_model(const EngineConfig& config, const ModelTarget& target) {
  return build_model(config, target, /*loads=*/true);
}

ModelInfo dry_load_model(const EngineConfig& config, Communicator& ranks,
                         const Placement& placement) {
  const std::unique_ptr<Device> cpu = open_cpu_device(1);
  const std::unique_ptr<Stream> stream = cpu->make_stream();
  StateLayout state(config.kv_cache.tokens_per_block);
  return build_model(config, {*cpu, *stream, ranks, state, 0, placement}, /*loads=*/false)->info();
}

}  // namespace tokenmill
