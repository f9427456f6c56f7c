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
  // Whether anything but "Linear" does.
  bool names(const std::string& module) const { return find_named(module) != nullptr; }

 private:
  const WeightFormat* find_named(const std::string& module) const;

  struct Pattern {
    std::optional<Regex> regex;  // or it is wildcards
    WeightFormat format;
  };

  std::map<std::string, WeightFormat> names_;  // there may be one for each expert
  std::map<std::string, Pattern> patterns_;
  std::set<WeightFormat> formats_;
};

// Whose config and names of tensors a checkpoint has.
enum class QuantMethod : std::uint8_t {
  kNone,
  kFp8,
  kModelOpt,
  kCompressedTensors,
  kAwq,
  kGptq,
  kMxFp4
};

// How a checkpoint says that it is quantised. Its 4-bit formats are as in `PackedModule`.
struct QuantizationScheme {
  QuantMethod method = QuantMethod::kNone;
  ModuleFormats targets{};
  ModuleFormats ignored{};
  bool fp8_kv = false;
  int zero_offset = 0;            // as in `RepackQ4`
  bool scattered_groups = false;  // GPTQ's desc_act

  bool quantised() const { return !targets.formats().empty(); }
  bool has_fp8() const;
  bool has_q4() const;
  // By its name alone, which is all that dummy weights have.
  WeightFormat declared_format(const std::string& module) const;
  // Of a module whose tensor is FP8; null if the config does not say. Exporters rename
  // modules and not their lists, so names count only where there are several formats.
  const WeightFormat* stored_format(const std::string& module) const;
  // Those that a module with these codes may have, beginning with that of its name.
  std::vector<Q4Format> stored_q4_formats(const std::string& module, Q4Codes codes) const;
};

// From `quantization_config`, or a quantiser's own file. What cannot run is refused by name.
QuantizationScheme read_quantization(const ModelConfig& config);

// It calls one of these readers, each of which has a file.
QuantizationScheme read_modelopt(const Json& settings);
QuantizationScheme read_compressed_tensors(const Json& settings);
QuantizationScheme read_transformers_fp8(const Json& settings);
QuantizationScheme read_transformers_mxfp4(const Json& settings);
QuantizationScheme read_awq(const Json& settings);
QuantizationScheme read_gptq(const Json& settings);

// What the readers share.
[[noreturn]] void refuse_quantization(const Json& setting);
void require_fp8_blocks(const Json& sizes);
void require_fp8_numbers(const Json& arguments);
bool declares_fp8_kv(const Json& setting);
void require_four_bits(const Json& bits);
// A group of -1, or none, is the whole row.
WeightFormat int4_format(const Json& group, bool zeros);

}  // namespace tokenmill
