#include "models/model.h"

#include "base/error.h"
#include "base/log.h"
#include "models/description.h"
#include "models/layer_log.h"
#include "models/network.h"
#include "models/towers/choice.h"
#include "models/towers/vision_tower.h"

namespace tokenmill {
namespace {

DType checkpoint_dtype(const ModelConfig& config, const ModelSpec& spec, WeightLoader& weights) {
  const Json stated = config["dtype"];
  if (!stated.present()) {
    const auto weight = [&](const std::string& module) {
      return stored_path(weights, stored_path(weights, "", spec.root), module) + ".weight";
    };
    const StoredTensor* sample =
        weights.find_first({weight(spec.vocabulary.norm.name), weight(spec.vocabulary.embedding)});
    return sample == nullptr || sample->dtype() == DType::kFp8 ? DType::kBF16 : sample->dtype();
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

DType choose_dtype(Precision precision, const ModelConfig& config, const ModelSpec& spec,
                   WeightLoader& weights) {
  const bool on_cpu = weights.device().kind() == DeviceKind::kCpu;
  require(on_cpu || precision != Precision::kFloat32,
          "dtype float32 runs only on the CPU; choose bfloat16 or float16 for a GPU");
  if (const std::optional<DType> chosen = dtype_of(precision)) return *chosen;
  const DType stored = checkpoint_dtype(config, spec, weights);
  return stored == DType::kF32 && !on_cpu ? DType::kBF16 : stored;
}

SegmentRules segment_rules(const ModelSpec& spec) {
  const VocabularySpec& ends = spec.vocabulary;
  SegmentRules rules{ends.width > 0 ? ends.width : spec.hidden, ends.segment_scale};
  for (const LayerSpec& layer : spec.layers) {
    for (const BranchSpec& branch : layer) {
      if (const auto* attention = std::get_if<AttentionSpec>(&branch.op)) {
        rules.mrope |= !attention->rope.axes.empty();
        rules.bidirectional_images |= attention->bidirectional_images;
      }
    }
  }
  return rules;
}

// The experts that each token goes to, in each of the layers that have them.
ExpertOutput declare_expert_output(const ModelSpec& spec, ModelInfo& info) {
  info.expert_layers = 0;
  for (const LayerSpec& layer : spec.layers) {
    for (const BranchSpec& branch : layer) {
      if (const auto* moe = std::get_if<MoeSpec>(&branch.op)) {
        ++info.expert_layers;
        info.experts_per_token = std::max(info.experts_per_token, moe->router.choices);
      }
    }
  }
  if (info.expert_layers == 0) return {};
  const auto layer_bytes = static_cast<int>(info.experts_per_token * sizeof(std::int16_t));
  const ByteRange range = info.outputs.declare("routed_experts", info.expert_layers * layer_bytes);
  return {&info.outputs, range.offset, layer_bytes, info.expert_layers};
}

// Of the experts too.
LayerLog declare_outputs(const ModelSpec& spec, bool records_layers, ModelInfo& info,
                         BuildContext& context) {
  info.outputs = {};
  context.experts = declare_expert_output(spec, info);
  const auto bytes = static_cast<int>((info.layers + 1) * info.hidden * size_of(info.dtype));
  const ByteRange range =
      records_layers ? info.outputs.declare("layer_outputs", bytes) : ByteRange{};
  if (info.outputs.words() > 0) info.outputs.place(context.state);
  if (!records_layers) return {};
  const LayerLog log(info.outputs, range, info.hidden, info.dtype);
  context.written.push_back(log.written(context.placement, info.layers));
  return log;
}

class LoadedModel final : public Model {
 public:
  LoadedModel(ModelInfo info, Network network, std::unique_ptr<Tower> tower, Buffer weights,
              const LayerLog& log)
      : info_(std::move(info)),
        network_(std::move(network)),
        tower_(std::move(tower)),
        weights_(std::move(weights)),
        log_(log) {}

  const ModelInfo& info() const override { return info_; }
  const Network& network() const override { return network_; }
  const Tower* tower() const override { return tower_.get(); }
  Residual embed(Step& step) const override {
    Residual x = network_.embed(step);
    log_.write(step, x, 0);
    return x;
  }
  void run_layer(Step& step, Residual& x, int layer, const RowChoice& wanted) const override {
    const bool reads_all =
        log_.present() || (network_.encoder && network_.encoder->reads_all_rows());
    network_.blocks[layer](step, x, reads_all ? RowChoice{} : wanted);
    log_.write(step, x, layer + 1);
  }
  void head(Step& step, const Residual& x, const std::int32_t* rows,
            const Matrix& logits) const override {
    if (network_.encoder) return (*network_.encoder)(step, network_.vocabulary, x, rows, logits);
    network_.vocabulary.head(step, x, rows, logits);
  }

 private:
  ModelInfo info_;
  Network network_;
  std::unique_ptr<Tower> tower_;
  Buffer weights_;
  LayerLog log_;
};

// Without `loads` it is a dry run, and the model can do nothing but tell about itself.
std::unique_ptr<Model> build_model(const EngineConfig& config, const ModelTarget& target,
                                   bool loads) {
  for (const int window : config.kv_cache.max_attention_window) {
    require(window > 0, "max_attention_window holds {}; each window must be positive", window);
  }
  const ModelDescription described(config);
  const ModelConfig& model = described.config;
  const std::optional<SpecFile>& file = described.file;
  const ModelSpec spec = with_divided_stream(described.spec);
  WeightLoader weights(model,
                       {.dummy = config.load_format == LoadFormat::kDummy || !loads,
                        .quantize = config.quantization == Quantization::kFp8},
                       target.device);
  const DType dtype = choose_dtype(config.dtype, model, spec, weights);
  const bool fp8_kv_demanded = config.kv_cache.dtype == KvCacheType::kFp8;
  const bool fp8_kv = fp8_kv_demanded || (weights.scheme().fp8_kv && target.device.profile().fp8);
  ModelInfo info{.architecture = described.architecture,
                 .vocab_size = spec.vocabulary.size,
                 .layers = static_cast<int>(spec.layers.size()),
                 .joined_layers = count_joined_layers(spec),
                 .hidden = spec.hidden,
                 .layer_input_width = spec.layer_inputs ? spec.layer_inputs->width : 0,
                 .residual_scale = described.spec.residual_multiplier,
                 .max_positions = spec.max_positions,
                 .dtype = dtype,
                 .kv_dtype = fp8_kv ? DType::kFp8 : dtype,
                 .segments = segment_rules(spec)};
  if (spec.encoder) info.encoder = spec.encoder->info;
  const TowerChoice choice(config, described, weights, info);
  if (loads && !choice.fault.empty()) {
    log_line(Severity::kWarning, "the model runs without its vision tower: {}", choice.fault);
  }

  const DraftMethod method = config.speculation.method;
  LayerLog log;
  std::unique_ptr<Tower> tower;
  const auto build = [&](StateLayout& state) {
    info.adapter_targets.clear();
    BuildContext context{
        .weights = weights,
        .state = state,
        .ranks = target.ranks,
        .dtype = dtype,
        .hidden = spec.hidden,
        .max_positions = spec.max_positions,
        .kv_dtype = info.kv_dtype,
        .kv_dtype_demanded = fp8_kv_demanded,
        .window_limits = config.kv_cache.max_attention_window,
        .recurrent_dtype = dtype_of(config.kv_cache.recurrent_dtype),
        .max_drafts = target.max_drafts,
        .adapter_targets = &info.adapter_targets,
        .added_tokens = config.lora.extra_vocab_size,
        .placement = target.placement,
        .drafter_embeds = method == DraftMethod::kMtp || method == DraftMethod::kEagle3,
        .replayed_routes = config.replayed_routes};
    context.placement.joined_layers = info.joined_layers;
    log = declare_outputs(spec, config.record_layers, info, context);
    if (choice.spec) {
      const StagePart part(Scope(context), target.placement.is_first());
      tower = std::make_unique<VisionTower>(context, *choice.spec, info.tower.value());
    }
    Network network(Scope(context), spec, method == DraftMethod::kMtp);
    info.kv_dtype = context.kv_dtype;
    info.short_context = context.short_context;
    info.reads_wide_spans = context.reads_wide_spans;
    info.outputs.written = std::move(context.written);
    return network;
  };
  StateLayout trial_state = target.state;
  Network network = build(trial_state);
  const auto replayed = static_cast<int>(config.replayed_routes.size());
  require(
      replayed == 0 || (info.expert_layers > 0 && replayed == 1) || replayed == info.expert_layers,
      "the routing to replay has {} layers, and the model has {} with experts", replayed,
      info.expert_layers);
  info.end_tokens = model.end_tokens(info.vocab_size);
  info.weight_bytes = weights.bytes();
  info.quantization = weights.quantization();
  if (file) file->require_every_key_read(spec);
  model.require_known_overrides();

  Buffer memory;
  if (loads) {
    if (file) file->require_every_tensor_used(spec, weights);
    weights.check_unused();
    weights.reserve();
    network = build(target.state);
    memory = weights.finish(target.stream);
    if (target.recipes != nullptr) target.recipes->push_back(weights.take_recipe());
  }
  return std::make_unique<LoadedModel>(std::move(info), std::move(network), std::move(tower),
                                       std::move(memory), log);
}

}  // namespace

std::unique_ptr<Model> load_model(const EngineConfig& config, const ModelTarget& target) {
  return build_model(config, target, /*loads=*/true);
}

LoadedTower load_tower(const EngineConfig& config, Device& device, Stream& stream) {
  const ModelDescription described(config);
  WeightLoader weights(described.config, {.dummy = config.load_format == LoadFormat::kDummy},
                       device);
  ModelInfo info{.architecture = described.architecture,
                 .hidden = described.spec.hidden,
                 .max_positions = described.spec.max_positions,
                 .dtype = choose_dtype(config.dtype, described.config, described.spec, weights)};
  const TowerChoice choice(config, described, weights, info);
  if (!choice.spec || !info.tower) {
    fail<CheckpointError>("the model has no vision tower: {}",
                          choice.fault.empty() ? info.tower_obstacle : choice.fault);
  }
  described.config.require_known_overrides();
  const SingleRank alone;
  StateLayout state(config.kv_cache.tokens_per_block);
  const BuildContext context{
      .weights = weights, .state = state, .ranks = alone, .dtype = info.dtype};
  const VisionTower counted(context, *choice.spec, *info.tower);
  weights.reserve();
  auto tower = std::make_unique<VisionTower>(context, *choice.spec, *info.tower);
  return {*info.tower, info.dtype, weights.finish(stream), std::move(tower)};
}

ModelInfo dry_load_model(const EngineConfig& config, Communicator& ranks,
                         const Placement& placement) {
  const std::unique_ptr<Device> cpu = open_cpu_device(1);
  const std::unique_ptr<Stream> stream = cpu->make_stream();
  StateLayout state(config.kv_cache.tokens_per_block);
  return build_model(config, {*cpu, *stream, ranks, state, 0, placement}, /*loads=*/false)->info();
}

}  // namespace tokenmill
