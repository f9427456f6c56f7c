#include "checkpoint/formats/scheme.h"

namespace tokenmill {
namespace {

// `own` overrides `settings`. Old files that do not say `sym` may have any zero points.
WeightFormat gptq_format(const Json& settings, const Json& own) {
  const auto setting = [&](const char* key) { return (own[key].present() ? own : settings)[key]; };
  require_four_bits(setting("bits"));
  return int4_format(setting("group_size"), /*zeros=*/!setting("sym").flag_or(false));
}

// GPTQModel's rules for single modules: "-:pattern" leaves some out, and "+:pattern" or "pattern"
// changes their settings.
void add_gptq_rules(const Json& settings, QuantizationScheme& scheme) {
  const Json rules = settings["dynamic"];
  for (const std::string& rule : rules.keys()) {
    if (rule.starts_with("-:")) {
      scheme.ignored.add("re:" + rule.substr(2), rules, {});
    } else {
      scheme.targets.add("re:" + rule.substr(rule.starts_with("+:") ? 2 : 0), rules,
                         gptq_format(settings, rules[rule]));
    }
  }
}

}  // namespace

QuantizationScheme read_gptq(const Json& settings) {
  const WeightFormat format = gptq_format(settings, settings);
  const char* advice =
      "those weights are packed for another engine's kernels; use a checkpoint whose format is "
      "\"gptq\" or \"gptq_v2\"";
  const Json packing =
      settings[settings["checkpoint_format"].present() ? "checkpoint_format" : "format"];
  const std::string version = packing.string_or("gptq");
  if (version != "gptq" && version != "gptq_v2") packing.refuse(advice);
  if (settings["is_marlin_format"].flag_or(false)) settings["is_marlin_format"].refuse(advice);
  if (settings["pack_dtype"].string_or("int32") != "int32") settings["pack_dtype"].refuse(advice);
  for (const char* key : {"rotation", "adapter"}) {  // which would have to run with the weights
    if (settings[key].present()) refuse_quantization(settings[key]);
  }
  QuantizationScheme scheme{.method = QuantMethod::kGptq,
                            .zero_offset = version == "gptq" ? 1 : 0,
                            .scattered_groups = settings["desc_act"].flag_or(false) &&
                                                !settings["static_groups"].flag_or(false)};
  const std::vector<Json> chosen = settings["modules_in_block_to_quantize"].items();
  for (const Json& modules : chosen) scheme.targets.add(modules, format);
  if (chosen.empty()) scheme.targets.add("Linear", settings, format);
  if (settings["lm_head"].flag_or(false)) scheme.targets.add("lm_head", settings, format);
  scheme.ignored.add(settings["modules_to_not_convert"]);
  add_gptq_rules(settings, scheme);
  return scheme;
}

}  // namespace tokenmill
