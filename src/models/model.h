#pragma once

#include <memory>
#include <string>
#include <vector>

#include "checkpoint/weight_recipe.h"
#include "device/device.h"
#include "layers/residual.h"
#include "layers/step.h"
#include "lora/target.h"
#include "models/tower.h"
#include "plan/output_layout.h"
#include "plan/sampling_settings.h"
#include "plan/state_layout.h"
#include "tokenmill/config.h"

namespace tokenmill {

struct Network;

// How the language model takes segments.
struct SegmentRules {
  int embedding_width = 0;
  float scale = 1;  // see `VocabularySpec::segment_scale`
  bool mrope = false;
  bool bidirectional_images = false;  // in some layer, so no chunk may end inside one
};

struct ModelInfo {
  std::string architecture{};
  int vocab_size = 0;
  int layers = 0;         // of all stages
  int joined_layers = 1;  // see `Placement`
  int hidden = 0;
  int layer_input_width = 0;  // see `LayerInputsSpec`
  float residual_scale = 1;   // the model's true hidden states are `Residual`'s times this
  int max_positions = 0;
  std::vector<Token> end_tokens{};  // of config.json and generation_config.json together
  DType dtype = DType::kBF16;
  DType kv_dtype = DType::kBF16;
  std::string quantization{};
  std::int64_t weight_bytes = 0;
  int expert_layers = 0;
  int experts_per_token = 0;
  OutputLayout outputs{};
  std::vector<AdapterTarget> adapter_targets{};
  // If positive, the model has LongRoPE: once a sequence has more tokens than this, all its keys
  // change, and must be computed again.
  int short_context = 0;
  bool reads_wide_spans = false;  // a layer is faster when `Batch::wide` is known
  std::optional<EncoderInfo> encoder{};
  SegmentRules segments{};
  std::optional<TowerInfo> tower{};  // on every stage
  std::string tower_obstacle{};      // why it has none
};

// The one forward path, in the pieces that a pipeline stage or a drafter needs. It owns its
// weights.
class Model {
 public:
  virtual ~Model() = default;
  virtual const ModelInfo& info() const = 0;
  virtual const Network& network() const = 0;             // for drafters, which share parts of it
  virtual const Tower* tower() const { return nullptr; }  // only the first stage may run it

  virtual Residual embed(Step& step) const = 0;
  // `wanted` is as in `Block`.
  virtual void run_layer(Step& step, Residual& x, int layer, const RowChoice& wanted) const = 0;
  Residual run_whole(Step& step) const {
    Residual x = embed(step);
    for (int layer = 0; layer < info().layers; ++layer) run_layer(step, x, layer, {});
    return x;
  }
  // logits[i], FP32, is made from row `rows[i]` of x; -1 marks padding. An encoder writes its
  // outputs there, and must be called even if there are none.
  virtual void head(Step& step, const Residual& x, const std::int32_t* rows,
                    const Matrix& logits) const = 0;
};

// Where a model is loaded to. Its layers declare their state in `state`.
struct ModelTarget {
  Device& device;
  Stream& stream;
  Communicator& ranks;
  StateLayout& state;
  int max_drafts = kMaxDrafts;  // in one span; recurrent layers keep room for them
  Placement placement{};
  std::vector<WeightRecipe>* recipes = nullptr;  // each checkpoint adds its own, unless it is null
};

// Reads `model`, `config_overrides`, `model_spec`, `record_layers`, `dtype`, `load_format`,
// `quantization`, `kv_cache.dtype`, `kv_cache.recurrent_dtype`, `kv_cache.max_attention_window`,
// `encoder`, `language_model_only`, `max_image_tokens`, `max_seq_len` and `speculation.method`. The
// stream is idle on return.
std::unique_ptr<Model> load_model(const EngineConfig& config, const ModelTarget& target);

// A model's tower by itself.
struct LoadedTower {
  TowerInfo info;
  DType dtype;
  Buffer weights;
  std::unique_ptr<Tower> tower;
};
LoadedTower load_tower(const EngineConfig& config, Device& device, Stream& stream);

// What `load_model` would give, from the config alone and with the same refusals.
ModelInfo dry_load_model(const EngineConfig& config, Communicator& ranks,
                         const Placement& placement);

}  // namespace tokenmill
