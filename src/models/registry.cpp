#include "models/registry.h"

#include <strings.h>

#include <algorithm>
#include <cstring>

#include "base/error.h"
#include "base/spelling.h"
#include "models/encoder.h"
#include "models/unread_keys.h"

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

namespace {

// How well a family suits a config that is not of it.
struct Kinship {
  const ModelFamily* family = nullptr;
  double score = -1;
  std::vector<std::string> unread{};
};

// By the name, and by the share of the keys that the family's function reads.
Kinship kinship(const ModelFamily& family, ModelConfig config, const std::string& name) {
  const auto keys = static_cast<double>(unread_keys(config).size());
  config.set("model_type", Json::parse(text(R"({{"a":"{}"}})", family.model_type), "")["a"]);
  bool accepts = true;
  try {
    family.describe(config);
  } catch (const Error&) {
    accepts = false;
  }
  Kinship result{&family, 0, unread_keys(config)};
  const double by_name = std::max(likeness(name, family.model_type) - 0.5, 0.0);  // or by chance
  const double by_keys = 1 - static_cast<double>(result.unread.size()) / std::max(keys, 1.0);
  // Of equals the plainest wins: Llama, and then, as a rule, the shortest name. A family with a
  // vision tower may take any text model.
  const bool is_llama = family.model_type == std::string_view("llama");
  const std::string_view architecture = family.architecture;
  const bool has_tower = architecture.ends_with("ConditionalGeneration") ||
                         architecture.find("_Omni_") != std::string_view::npos;
  const double plainness =
      (is_llama ? 0.02 : 0) - (has_tower ? 0.1 : 0) - 0.001 * std::strlen(family.model_type);
  result.score = by_name + by_keys + (accepts ? 0.1 : 0) + plainness;
  if (!accepts) result.unread.clear();
  return result;
}

[[noreturn]] void refuse_unknown(const ModelConfig& config, const Json& stated) {
  std::string name = stated.string_or("");
  name = name.substr(0, name.find("For"));  // of a class
  Kinship nearest;
  for (const ModelFamily& family : kModelFamilies) {
    Kinship other = kinship(family, config, name);
    if (other.score > nearest.score) nearest = std::move(other);
  }
  const std::string unread =
      nearest.unread.empty() ? ""
                             : text(", which does not read {:.300}", comma_list(nearest.unread));
  stated.refuse(
      text("tokenmill does not know this architecture. The nearest family that it knows is {}{}. "
           "To run the model, say how it differs in a spec file, and give that as model_spec",
           nearest.family->model_type, unread));
}

const ModelFamily* family_named(const Json& name, const char* ModelFamily::*field) {
  std::string wanted = name.string_or("");
  if (wanted.starts_with("Kimi_K25")) std::erase(wanted, '_');  // transformers' name for the class
  const auto* found = std::ranges::find_if(kModelFamilies, [&](const ModelFamily& family) {
    // Authors and transformers often disagree on a class's capitals, as in PhiMoE and Phimoe.
    return field == &ModelFamily::architecture ? strcasecmp(family.*field, wanted.c_str()) == 0
                                               : wanted == family.*field;
  });
  return found == std::end(kModelFamilies) ? nullptr : found;
}

}  // namespace

std::span<const ModelFamily> model_families() { return kModelFamilies; }

const ModelFamily& find_family(const ModelConfig& config) {
  require_causal_model(config);
  const Json type = config["model_type"];
  const std::vector<Json> classes = config["architectures"].items();
  const ModelFamily* of_class =
      classes.empty() ? nullptr : family_named(classes[0], &ModelFamily::architecture);
  const bool by_type = type.present() || classes.empty();
  const ModelFamily* family = by_type ? family_named(type, &ModelFamily::model_type) : of_class;
  if (family == nullptr) refuse_unknown(config, by_type ? type : classes[0]);
  return *family;
}

ClassHead head_of_class(const ModelConfig& config, const ModelFamily& family, bool bidirectional) {
  const std::vector<Json> classes = config["architectures"].items();
  if (classes.empty()) return ClassHead::kLanguageModel;
  const std::string name = classes[0].string_or("");
  if (const ClassHead head = head_by_ending(name); head != ClassHead::kUnknown) return head;
  if (bidirectional) {
    const bool pretrains = name.ends_with("ForMaskedLM") || name.ends_with("ForPreTraining");
    return pretrains || name.find("For") == std::string::npos ? ClassHead::kNone
                                                              : ClassHead::kUnknown;
  }
  const auto without_head = [](const std::string& full) {
    return full.substr(0, std::min(full.rfind("For"), full.rfind("LMHead")));
  };
  const ModelFamily* of_class = family_named(classes[0], &ModelFamily::architecture);
  if (of_class != nullptr && (without_head(name) != name || !name.ends_with("Model"))) {
    return ClassHead::kLanguageModel;
  }
  const std::string stem = without_head(family.architecture);
  if (name == stem + "Model" || name == stem + "TextModel") return ClassHead::kNone;
  classes[0].refuse(
      text("of the family {}, tokenmill runs {}, which generates text, the model without its head, "
           "classifiers and reward models. If this class generates text too, say how it differs in "
           "a spec file, and give that as model_spec",
           family.model_type, family.architecture));
}

void require_causal_model(const ModelConfig& config) {
  if (config["draft_vocab_size"].present()) {
    config["draft_vocab_size"].refuse("this is an Eagle3 draft, so load the model it drafts for");
  }
  if (!config["is_causal"].flag_or(true)) {
    config["is_causal"].refuse("only causal attention is supported, so use another model");
  }
}

}  // namespace tokenmill
