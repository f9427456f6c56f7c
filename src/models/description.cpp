#include "models/description.h"

#include "models/encoder.h"
#include "models/registry.h"

namespace tokenmill {

ModelDescription::ModelDescription(const EngineConfig& settings)
    : config(settings.model, settings.config_overrides, settings.max_seq_len.value_or(0)) {
  ClassHead head{};
  if (settings.model_spec.empty()) {
    const ModelFamily& family = find_family(config);
    spec = family.describe(config);
    head = head_of_class(config, family, is_bidirectional(spec));
    const std::vector<Json> classes = config["architectures"].items();
    const bool is_usual = head == ClassHead::kLanguageModel || classes.empty();
    architecture = is_usual ? family.architecture : classes[0].string();
  } else {
    spec = file.emplace(settings.model_spec, config).describe();
    architecture = file->architecture();
    head = head_by_ending(architecture);
    if (head == ClassHead::kUnknown) head = ClassHead::kLanguageModel;
  }
  config.refuse_if_unread("per_layer_config", "this family's layers cannot differ in that way");
  choose_encoder(spec, head, config, settings);
}

}  // namespace tokenmill
