#include "models/registry.h"

#include "base/error.h"

namespace tokenmill {

// The rows are in registry.inc.
namespace families {
#define ROW(type, architecture, function, models) ModelSpec function(const ModelConfig&);
#include "models/registry.inc"
#undef ROW
}  // namespace families

constexpr ModelFamily kModelFamilies[] = {
#define ROW(type, architecture, function, models) {type, architecture, families::function, models},
#include "models/registry.inc"
#undef ROW
};

const ModelFamily& find_family(const ModelConfig& config) {
  std::string advice = "the architectures that are supported are";
  for (const ModelFamily& family : kModelFamilies) {
    advice += text("{} {}", &family == kModelFamilies ? "" : ",", family.architecture);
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
  if (!config["is_causal"].flag_or(true)) {
    config["is_causal"].refuse("only causal attention is supported, so use another model");
  }
  return *family;
}

}  // namespace tokenmill
