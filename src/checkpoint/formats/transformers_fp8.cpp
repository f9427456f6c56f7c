#include "checkpoint/formats/scheme.h"

namespace tokenmill {

// Blocks, or without a block size one scale per tensor.
QuantizationScheme read_transformers_fp8(const Json& settings) {
  const std::string format = settings["fmt"].string_or("e4m3");
  if (format != "e4m3" && format != "float8_e4m3fn") refuse_quantization(settings["fmt"]);
  // "ue8m0" only says that the scales are powers of two.
  const std::string scales = settings["scale_fmt"].string_or("float");
  if (scales != "float" && scales != "ue8m0") refuse_quantization(settings["scale_fmt"]);
  const Json activations = settings["activation_scheme"];
  const bool dynamic = activations.string_or("dynamic") == "dynamic";
  const bool blocks = settings["weight_block_size"].present();
  if (!dynamic && (blocks || activations.string() != "static")) refuse_quantization(activations);
  if (blocks) require_fp8_blocks(settings["weight_block_size"]);
  const WeightFormat whole{DType::kFp8, Scaling::kTensor,
                           dynamic ? Scaling::kRow : Scaling::kTensor};
  QuantizationScheme scheme{.method = QuantMethod::kFp8};
  scheme.targets.add("Linear", settings, blocks ? kFp8Blocks : whole);
  scheme.ignored.add(settings["modules_to_not_convert"]);
  scheme.ignored.add(settings["ignored_layers"]);
  return scheme;
}

}  // namespace tokenmill
