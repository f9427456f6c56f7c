#include "checkpoint/formats/scheme.h"

namespace tokenmill {

// gpt-oss's, which only experts have.
QuantizationScheme read_transformers_mxfp4(const Json& settings) {
  QuantizationScheme scheme{.method = QuantMethod::kMxFp4};
  scheme.targets.add("experts", settings, {.q4 = kMxFp4});
  scheme.ignored.add(settings["modules_to_not_convert"]);
  return scheme;
}

}  // namespace tokenmill
