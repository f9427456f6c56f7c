#pragma once

#include "checkpoint/model_config.h"
#include "checkpoint/regex.h"
#include "kernels/common/weight.h"

namespace tokenmill {

// Modules' formats, by the names, wildcards and "re:" patterns of a config. As in
// compressed-tensors, a name comes before a pattern, and "Linear", which is every module, last.
class ModuleFormats {
 public:
  // `origin` is what an error in `target` is blamed on.
  void add(const std::string& target, const Json& origin, const WeightFormat& format);
  void add(const Json& targets, const WeightFormat& format = {});

  const std::set<WeightFormat>& formats() const { return formats_; }
  // Null if nothing names the module or a run of its dotted name.
  const WeightFormat* find(const std::string& module) const;

 private:
  struct Pattern {
    std::optional<Regex> regex;  // or it is wildcards
    WeightFormat format;
  };

  std::map<std::string, WeightFormat> names_;  // there may be one for each expert
  std::map<std::string, Pattern> patterns_;
  std::set<WeightFormat> formats_;
};

// How a checkpoint says that it is quantised.
struct QuantizationScheme {
  ModuleFormats targets{};
  ModuleFormats ignored{};
  bool fp8_kv = false;

  bool quantised() const { return !targets.formats().empty(); }
  // By its name alone, which is all that dummy weights have.
  WeightFormat declared_format(const std::string& module) const;
  // Of a module whose tensor is quantised; null if the config does not say. Exporters rename
  // modules and not their lists, so names count only where there are several formats.
  const WeightFormat* stored_format(const std::string& module) const;
};

// From `quantization_config` or hf_quant_config.json. Anything but FP8 is refused by name.
QuantizationScheme read_quantization(const ModelConfig& config);

// It calls one of these readers, each of which has a file.
QuantizationScheme read_modelopt(const Json& settings);
QuantizationScheme read_compressed_tensors(const Json& settings);
QuantizationScheme read_transformers_fp8(const Json& settings);

// What the readers share.
[[noreturn]] void refuse_quantization(const Json& setting);
void require_fp8_blocks(const Json& sizes);
void require_fp8_numbers(const Json& arguments);
bool declares_fp8_kv(const Json& setting);

}  // namespace tokenmill
