#include "models/spec_file/spec_file.h"

#include <fnmatch.h>

#include <algorithm>
#include <array>

#include "base/spelling.h"
#include "models/registry.h"
#include "models/spec_file/tables.h"
#include "models/unread_keys.h"

namespace tokenmill {
namespace {

constexpr int kSpecFileVersion = 1;
constexpr const char* kFileTable = "File";
// What quantisers store beside the scales that are used.
constexpr std::array kQuantiserTensors{
    "*.input_scale", "*.input_global_scale", "*.output_scale", "*.[qkv]_scale",  "*.kv_scale",
    "*.prob_scale",  "*.weight_scale*",      "*_zero_point",   "*.weight_shape", "*g_idx"};

std::vector<OptionRow> list_options(std::vector<std::string>& incomplete_tables) {
  std::vector<OptionRow> rows;
  ModelSpec spec;
  SpecEdit edit{.spec = spec, .rows = &rows, .incomplete_tables = &incomplete_tables};
  Options o(edit, kFileTable);
  o.raw("version", "1", "Of this format. Required");
  o.raw("base", "a model type", "The family that the model is a variation of. Required");
  o.raw("config", "a mapping", "Values for keys that the base reads");
  o.raw("require", "a mapping", "Keys that must have these values, if the checkpoint has them");
  o.raw("ignore_keys", "a list of keys", "Those that do not change the equations");
  o.raw("ignore_tensors", "a list of patterns", "Stored tensors that have no use. `*` is any text");
  model_options(o, spec);
  return rows;
}

const ModelFamily& find_base(const Json& name) {
  if (!name.is_string())
    name.refuse("it must name a known family by its model type, such as llama");
  std::vector<std::string> types;
  for (const ModelFamily& family : model_families()) {
    if (name.string() == family.model_type) return family;
    types.emplace_back(family.model_type);
  }
  const std::string nearest = nearest_name(name.string(), types);
  name.refuse("no family has this model type" +
              (nearest.empty() ? "" : text("; did you mean {}?", nearest)));
}

// Such as "attn_config.alibi".
Json nested_key(const ModelConfig& config, const std::string& path) {
  const std::size_t dot = path.find('.');
  const Json outer = config[path.substr(0, dot)];
  return dot == std::string::npos ? outer : outer[path.substr(dot + 1)];
}

bool has_temperature(const ModelSpec& spec) {
  const auto in_op = [](const auto& op) {
    if constexpr (requires { op.temperature; }) return op.temperature.scale != 0;
    return false;
  };
  return std::ranges::any_of(spec.layers, [&](const LayerSpec& layer) {
    return std::ranges::any_of(layer,
                               [&](const BranchSpec& one) { return std::visit(in_op, one.op); });
  });
}

}  // namespace

std::vector<OptionRow> spec_file_options() {
  std::vector<std::string> incomplete_tables;
  return list_options(incomplete_tables);
}

void require_complete_spec_file_options() {
  std::vector<std::string> tables;
  list_options(tables);
  require<Error>(tables.empty(), "in src/models/spec_file, give each new member an option in: {}",
                 comma_list(std::set(tables.begin(), tables.end())));
}

SpecFile::SpecFile(const std::string& json, ModelConfig& config)
    : file_(Json::parse(json, "model_spec")), config_(config), checkpoint_(config) {
  const Json version = file_["version"];
  if (!version.is_number() || version.number() != kSpecFileVersion) {
    const bool later = version.is_number() && version.number() > kSpecFileVersion;
    version.refuse(text("this tokenmill reads version {}{}", kSpecFileVersion,
                        later ? ", so upgrade it" : ", so write \"version: 1\""));
  }
  check_option_names(file_, {kFileTable}, spec_file_options());
  base_ = find_base(file_["base"]).describe;
  collect_named_keys(file_, accounted_);
  for (const Json& key : file_["ignore_keys"].items()) accounted_.insert(key.string());
  for (const Json& pattern : file_["ignore_tensors"].items()) pattern.string();
  for (const std::string& key : file_["require"].keys()) accounted_.insert(key);
  require_values();
  set_base_keys();
  require_causal_model(config_);
}

void SpecFile::require_values() const {
  for (const std::string& key : file_["require"].keys()) {
    const Json stated = nested_key(checkpoint_, key);
    const Json wanted = json_value(with_keys_filled_in(file_["require"][key], {checkpoint_}));
    if (stated.stated() && !same_value(stated, wanted)) {
      stated.refuse(text("model_spec requires {:.100}, so it is for another model", wanted.dump()));
    }
  }
}

void SpecFile::set_base_keys() {
  const Json keys = file_["config"];
  for (const std::string& key : keys.keys()) {
    if (config_.overrides(key) && !accounted_.contains(key)) {
      keys[key].refuse("model_kwargs sets this key too, so remove one of them");
    }
  }
  const std::string filled = with_keys_filled_in(keys, {checkpoint_});
  config_.apply(Json::parse("{\"config\":" + filled + "}", "model_spec")["config"]);
  config_.set("model_type", file_["base"]);
  config_.set("architectures", json_value("null"));
}

std::string SpecFile::architecture() const {
  const std::vector<Json> classes = checkpoint_["architectures"].items();
  return (classes.empty() ? checkpoint_["model_type"] : classes[0]).string_or("model");
}

ModelSpec SpecFile::describe() const {
  ModelSpec spec = [&] {
    try {
      return base_(config_);
    } catch (const CheckpointError& error) {
      fail<CheckpointError>(
          "{}. That is a rule of the base, {}; model_spec's config can give it "
          "another value for the key",
          error.what(), file_["base"].string());
    }
  }();
  SpecEdit edit{.spec = spec, .checkpoint = &checkpoint_, .config = &config_};
  Options options(edit, kFileTable, file_);
  model_options(options, spec);
  check_edited_spec(spec);
  return spec;
}

std::vector<std::string> SpecFile::unread_keys_of(const ModelSpec& spec) const {
  std::vector<std::string> unread;
  const auto add_members = [&](const std::string& key, const auto& is_read) {
    const Json mapping = checkpoint_[key];
    for (const std::string& member : mapping.keys()) {
      const std::string path = text("{}.{}", key, member);
      if (mapping[member].present() && !accounted_.contains(path) &&
          !is_read(member, mapping[member])) {
        unread.push_back(path);
      }
    }
  };
  const auto names_member_of = [&](const std::string& key) {
    const auto next = accounted_.lower_bound(key + ".");
    return next != accounted_.end() && next->starts_with(key + ".");
  };
  for (const std::string& key : unread_keys(config_)) {
    if (accounted_.contains(key)) continue;
    if (!checkpoint_[key].is_object() || !names_member_of(key)) {
      unread.push_back(key);
    } else {
      add_members(key,
                  [](const std::string& name, const Json&) { return is_outside_equations(name); });
    }
  }
  if (config_.asked("rope_scaling") && !file_["config"]["rope_scaling"].stated()) {
    add_members("rope_scaling", [&](const std::string& name, const Json& value) {
      return name == "llama_4_scaling_beta" ? has_temperature(spec)
                                            : is_rope_key(name) || value.is_object();
    });
  }
  return unread;
}

void SpecFile::require_every_key_read(const ModelSpec& spec) const {
  const Json keys = file_["config"];
  for (const std::string& key : keys.keys()) {
    const std::string read = key == "rope_parameters" ? "rope_scaling" : key;
    if (config_.asked(read) || key == "dtype" || key == "torch_dtype") continue;
    keys[key].refuse(text("the base, {}, does not read this key here; correct or remove it",
                          file_["base"].string()));
  }
  const std::vector<std::string> unread = unread_keys_of(spec);
  require<CheckpointError>(
      unread.empty(),
      "neither model_spec nor its base reads these keys of config.json: {:.1000}. Use each in the "
      "spec, state its value under require, or list it under ignore_keys if it cannot change the "
      "equations",
      comma_list(unread));
  // So model_kwargs may set a key that only the file reads.
  for (const std::string& key : accounted_) config_[key.substr(0, key.find('.'))];
}

void SpecFile::require_every_tensor_used(const ModelSpec& spec, WeightLoader& weights) const {
  std::vector<std::string> patterns{"*.inv_freq"};
  for (const Json& pattern : file_["ignore_tensors"].items()) patterns.push_back(pattern.string());
  if (weights.scheme().quantised()) {
    patterns.insert(patterns.end(), kQuantiserTensors.begin(), kQuantiserTensors.end());
  }
  // The module is loaded only to draft, and `model_kwargs` may leave out the last layers.
  if (spec.mtp && weights.stores(stored_path(weights, "", spec.mtp->projection))) {
    const MtpSpec& mtp = *spec.mtp;
    for (const std::string& module : {mtp.layer_name, mtp.projection, mtp.token_norm.name,
                                      mtp.state_norm.name, mtp.output_norm.name}) {
      patterns.push_back(stored_path(weights, "", module) + ".*");
    }
  }
  const std::string list =
      stored_path(weights, stored_path(weights, "", spec.root), spec.layers_name);
  for (auto layer = spec.layers.size(); weights.cut_short() && layer < kMaxLayers; ++layer) {
    patterns.push_back(text("{}.{}.*", list, layer));
  }
  std::vector<std::string> unused;
  for (const std::string& name : weights.unused_tensors()) {
    const auto matches = [&](const std::string& pattern) {
      return fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
    };
    if (std::ranges::any_of(patterns, matches)) {
      weights.find(name);
    } else {
      unused.push_back(name);
    }
  }
  if (unused.empty()) return;
  fail<CheckpointError>(
      "the checkpoint holds {:.200}{}, which model_spec has no use for; describe what it is part "
      "of, "
      "or list it under ignore_tensors",
      unused.front(), unused.size() > 1 ? text(" and {} more tensors", unused.size() - 1) : "");
}

}  // namespace tokenmill
