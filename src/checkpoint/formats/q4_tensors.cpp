// Which modules have 4 bits is told by their tensors, since exporters' lists of names are often
// incomplete. The config says how to read them.

#include "checkpoint/formats/q4_tensors.h"

#include <algorithm>

#include "base/error.h"
#include "checkpoint/formats/fp8_scales.h"

namespace tokenmill {
namespace {

constexpr int kWordCodes = 8;

void require_stored_type(const StoredTensor& tensor, const char* type) {
  require<CheckpointError>(tensor.type == type,
                           "{}: {} has type {:.20}, and its 4-bit format needs {}; check that "
                           "config.json belongs to these weights",
                           tensor.file->path(), tensor.name, tensor.type, type);
}

std::vector<std::int32_t> read_words(const StoredTensor& tensor, std::int64_t count) {
  std::vector<std::int32_t> words(count);
  tensor.file->read(words.data(), tensor.offset, count * 4);
  return words;
}

class PackedReader {
 public:
  PackedReader(const LinearPart& part, std::int64_t inputs, WeightLoader& loader)
      : part_(part),
        weight_(part.module + part.suffix),
        module_(weight_.ends_with(".weight") ? weight_.substr(0, weight_.rfind('.')) : weight_),
        outputs_(part.stored_rows()),
        inputs_(inputs),
        loader_(loader) {}

  PackedModule read() const {
    const QuantMethod method = loader_.scheme().method;
    if (method == QuantMethod::kAwq || method == QuantMethod::kGptq) return awq_or_gptq();
    if (method == QuantMethod::kCompressedTensors) return compressed_tensors();
    return method == QuantMethod::kModelOpt ? modelopt() : gpt_oss();
  }

 private:
  PackedModule awq_or_gptq() const {
    const StoredTensor* codes = loader_.find(module_ + ".qweight");
    if (codes == nullptr) return {};
    require_stackable(*codes, false);
    const bool awq = loader_.scheme().method == QuantMethod::kAwq;
    const StoredTensor& scales = loader_.get(module_ + ".scales");
    PackedModule packed{.format = declared(*codes, Q4Codes::kInteger, scales),
                        .zero_offset = loader_.scheme().zero_offset};
    const std::int64_t groups = stored_group_count(packed.format, inputs_);
    const std::int64_t words = ceil_div(outputs_, kWordCodes);
    packed.codes = {
        checked(*codes, "I32", awq ? Shape{inputs_, words} : Shape{inputs_ / kWordCodes, outputs_}),
        true, awq ? Q4Packing::kAwqOutputs : Q4Packing::kInputs};
    packed.scales = {integer_scales(scales, {groups, outputs_}, packed.format), true};
    packed.zeros = {checked(loader_.get(module_ + ".qzeros"), "I32", {groups, words}), true,
                    awq ? Q4Packing::kAwqOutputs : Q4Packing::kOutputs};
    // Symmetric zero points are not kept, if the first group's bear the config out.
    const auto middle = static_cast<std::int32_t>(0x11111111U * (8 - packed.zero_offset));
    packed.format.zeros =
        packed.format.zeros ||
        std::ranges::count(read_words(*packed.zeros.tensor, words), middle) != words;
    const std::string order = module_ + ".g_idx";
    if ((loader_.scheme().scattered_groups && groups > 1) || loader_.find(order) != nullptr) {
      packed.groups = read_groups(loader_.get(order), packed.format);
    }
    return packed;
  }

  PackedModule compressed_tensors() const {
    const StoredTensor* codes = loader_.find(weight_ + "_packed");
    if (codes == nullptr) return {};
    require_stackable(*codes, !part_.transposed);
    loader_.find(weight_ + "_shape");  // the model's config says it too
    const StoredTensor& scales = loader_.get(weight_ + "_scale");
    if (codes->type == "U8") {
      const bool nvfp4 = scales.type == "F8_E4M3";
      PackedModule packed = fp4(*codes, scales, nvfp4 ? Q4Codes::kNvFp4 : Q4Codes::kMxFp4);
      if (nvfp4) packed.output_scale = 1 / read_scale(loader_.get(weight_ + "_global_scale"));
      loader_.find(module_ + ".input_global_scale");  // activations stay in 16 bits
      return packed;
    }
    PackedModule packed{.format = declared(*codes, Q4Codes::kInteger, scales)};
    const std::int64_t groups = stored_group_count(packed.format, inputs_);
    packed.codes = {checked(*codes, "I32", shape(outputs_, inputs_ / kWordCodes))};
    packed.scales = {integer_scales(scales, shape(outputs_, groups), packed.format)};
    // Some symmetric files hold zero points of 0, which are not packed.
    const StoredTensor* zeros = loader_.find(weight_ + "_zero_point");
    if (packed.format.zeros || (zeros != nullptr && zeros->type == "I32")) {
      packed.format.zeros = true;
      packed.zeros = {checked(loader_.get(weight_ + "_zero_point"), "I32",
                              shape(ceil_div(outputs_, kWordCodes), groups)),
                      false, Q4Packing::kOutputs};
    }
    if (const StoredTensor* order = loader_.find(weight_ + "_g_idx")) {
      packed.groups = read_groups(*order, packed.format);
    }
    return packed;
  }

  PackedModule modelopt() const {
    const StoredTensor* codes = loader_.find(weight_);
    if (codes == nullptr || codes->type != "U8") return {};
    require_stackable(*codes, false);
    PackedModule packed = fp4(*codes, loader_.get(weight_ + "_scale"), Q4Codes::kNvFp4);
    packed.output_scale = read_scale(loader_.get(weight_ + "_scale_2"));
    loader_.find(module_ + ".input_scale");  // activations stay in 16 bits
    return packed;
  }

  // Unlike its 16-bit tensors, these are not transposed.
  PackedModule gpt_oss() const {
    const StoredTensor* codes = loader_.find(weight_ + "_blocks");
    if (codes == nullptr) return {};
    const Shape scales = shape(outputs_, stored_group_count(kMxFp4, inputs_));
    Shape blocks = scales;
    blocks.push_back(kMxFp4.group / 2);
    require<CheckpointError>(inputs_ % kMxFp4.group == 0,
                             "{}: {} is for {} inputs, which blocks of {} do not divide",
                             codes->file->path(), codes->name, inputs_, kMxFp4.group);
    return {.format = kMxFp4,
            .codes = {checked(*codes, "U8", blocks)},
            .scales = {checked(loader_.get(weight_ + "_scales"), "U8", scales)}};
  }

  PackedModule fp4(const StoredTensor& codes, const StoredTensor& scales, Q4Codes kind) const {
    const Q4Format format = declared(codes, kind, scales);
    const char* exponents = scales.type == "F8_E8M0" ? "F8_E8M0" : "U8";
    return {.format = format,
            .codes = {checked(codes, "U8", shape(outputs_, inputs_ / 2))},
            .scales = {checked(scales, kind == Q4Codes::kNvFp4 ? "F8_E4M3" : exponents,
                               shape(outputs_, stored_group_count(format, inputs_)))}};
  }

  // The first of the config's formats that has these codes and so many scales. If none fits, the
  // caller's check of the shape says so.
  Q4Format declared(const StoredTensor& codes, Q4Codes kind, const StoredTensor& scales) const {
    const std::vector<Q4Format> formats = loader_.scheme().stored_q4_formats(module_, kind);
    require<CheckpointError>(!formats.empty(),
                             "{}: {} is in a 4-bit format that config.json does not declare; check "
                             "that it belongs to these weights",
                             codes.file->path(), codes.name);
    std::int64_t count = 1;
    for (const std::int64_t size : scales.shape) count *= size;
    const auto fitting = std::ranges::find(formats, count, [&](const Q4Format& format) {
      return part_.outputs.total * stored_group_count(format, inputs_);
    });
    return fitting != formats.end() ? *fitting : formats.front();
  }

  std::vector<std::int32_t> read_groups(const StoredTensor& stored, const Q4Format& format) const {
    std::vector<std::int32_t> groups = read_words(*checked(stored, "I32", {inputs_}), inputs_);
    const auto [least, most] = std::ranges::minmax(groups);
    if (least == -1 && most == -1) return {};  // compressed-tensors' way to say that it is unused
    const std::int64_t count = stored_group_count(format, inputs_);
    require<CheckpointError>(least >= 0 && most < count,
                             "{}: {} names group {}, and there are {}; quantise the model again",
                             stored.file->path(), stored.name, least < 0 ? least : most, count);
    for (int input = 0; count > 1 && input < inputs_; ++input) {
      if (groups[input] != input / format.group) return groups;
    }
    return {};
  }

  void require_stackable(const StoredTensor& codes, bool stackable) const {
    require<CheckpointError>(stackable || part_.stacked == 0,
                             "{}: {} stacks 4-bit experts in a way that is not supported; use a "
                             "checkpoint that stores its experts one by one",
                             codes.file->path(), codes.name);
  }

  Shape shape(std::int64_t rows, std::int64_t cols) const {
    LinearPart upright = part_;
    upright.transposed = false;
    return upright.stored_shape(rows, cols);
  }

  static const StoredTensor* checked(const StoredTensor& tensor, const char* type,
                                     const Shape& shape) {
    require_stored_type(tensor, type);
    tensor.require_shape(shape);
    return &tensor;
  }

  static const StoredTensor* integer_scales(const StoredTensor& tensor, const Shape& shape,
                                            Q4Format& format) {
    const bool wide = tensor.type == "F32" || tensor.type == "BF16";
    format.scales = checked(tensor, wide ? tensor.type.c_str() : "F16", shape)->dtype();
    return &tensor;
  }

  const LinearPart& part_;
  std::string weight_;  // the name of its tensor, were it not quantised
  std::string module_;
  std::int64_t outputs_;  // of each stacked matrix
  std::int64_t inputs_;
  WeightLoader& loader_;
};

PackedModule dummy_packed_module(const LinearSpec& spec, const LinearPart& part,
                                 const QuantizationScheme& scheme) {
  if (spec.always_dequantise || (spec.keep_wide && !scheme.targets.names(part.module))) return {};
  PackedModule packed{.format = scheme.declared_format(part.module).q4,
                      .output_scale = FillQ4::kDummyOutputScale};
  const std::int64_t groups = stored_group_count(packed.format, spec.inputs.total);
  if (!scheme.scattered_groups || packed.format.codes != Q4Codes::kInteger || groups == 1) {
    return packed;
  }
  for (std::int64_t input = 0; input < spec.inputs.total; ++input) {
    packed.groups.push_back(static_cast<std::int32_t>(input % groups));
  }
  return packed;
}

}  // namespace

PackedModule find_packed_module(const LinearSpec& spec, const LinearPart& part,
                                WeightLoader& loader) {
  if (!loader.scheme().has_q4()) return {};
  PackedModule packed = loader.dummy() ? dummy_packed_module(spec, part, loader.scheme())
                                       : PackedReader(part, spec.inputs.total, loader).read();
  require<CheckpointError>(!packed.present() || spec.inputs.total % kWordCodes == 0,
                           "{} has {} inputs, and 4-bit weights need a multiple of {}", part.module,
                           spec.inputs.total, kWordCodes);
  return packed;
}

}  // namespace tokenmill
