#include <strings.h>

#include "checkpoint/formats/scheme.h"

namespace tokenmill {

// AutoAWQ's own quant_config.json has other names for the bits and the group.
QuantizationScheme read_awq(const Json& settings) {
  const auto either = [&](const char* key, const char* other) {
    return settings[settings[key].present() ? key : other];
  };
  require_four_bits(either("bits", "w_bit"));
  const Json version = either("version", "format");
  if (strcasecmp(version.string_or("gemm").c_str(), "gemm") != 0) {
    version.refuse("that packing is not supported; use an AWQ checkpoint of the version \"gemm\"");
  }
  if (settings["backend"].string_or("") == "llm-awq") refuse_quantization(settings["backend"]);
  QuantizationScheme scheme{.method = QuantMethod::kAwq};
  scheme.targets.add("Linear", settings,
                     int4_format(either("group_size", "q_group_size"), /*zeros=*/true));
  scheme.ignored.add(settings["modules_to_not_convert"]);
  return scheme;
}

}  // namespace tokenmill
