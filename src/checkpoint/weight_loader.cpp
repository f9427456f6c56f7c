#include "checkpoint/weight_loader.h"

#include <sys/mman.h>

#include <cstring>
#include <numbers>

#include "base/error.h"
#include "base/log.h"

namespace tokenmill {
namespace {

constexpr int kWeightAlignment = 256;

}  // namespace

std::uint64_t dummy_seed(const std::string& name, const Slice& rows, const Slice& cols) {
  std::uint64_t seed = mix_bits(rows.first) + cols.first;
  for (const char c : name) seed = mix_bits(seed + static_cast<unsigned char>(c));
  return seed;
}

WeightLoader::WeightLoader(const ModelConfig& config, const Options& options, Device& device)
    : options_(options),
      device_(device),
      folder_(config.folder()),
      cut_short_(config.overrides("num_hidden_layers") || config.overrides("n_layer")),
      scheme_(read_quantization(config)),
      tensors_(options.dummy ? TensorIndex{} : read_checkpoint(folder_)) {}

WeightLoader::WeightLoader(QuantizationScheme scheme, TensorIndex tensors, Device& device)
    : device_(device),
      folder_("the update"),
      cut_short_(false),
      scheme_(std::move(scheme)),
      tensors_(std::move(tensors)),
      dry_run_(false) {}

std::string WeightLoader::quantization() const {
  std::set<std::string> names;
  if (scheme_.has_fp8() || fp8_layers_ + dequantised_layers_ > 0) names.insert("fp8");
  for (const WeightFormat& format : scheme_.targets.formats()) {
    if (format.q4.codes == Q4Codes::kNvFp4) names.insert("nvfp4");
    if (format.q4.codes == Q4Codes::kMxFp4) names.insert("mxfp4");
    if (format.q4.codes != Q4Codes::kInteger) continue;
    names.insert(scheme_.method == QuantMethod::kAwq    ? "awq"
                 : scheme_.method == QuantMethod::kGptq ? "gptq"
                                                        : "w4a16");
  }
  std::string joined;
  for (const std::string& name : names) joined += joined.empty() ? name : "+" + name;
  return joined;
}

void WeightLoader::add_folder(const std::string& name) {
  if (options_.dummy || stores(name)) return;
  for (auto& [own, tensor] : read_checkpoint(folder_ + "/" + name)) {
    tensor.name = text("{}.{}", name, own);
    tensors_.emplace(tensor.name, tensor);
  }
}

const StoredTensor* WeightLoader::find_first(const std::vector<std::string>& names) {
  for (const std::string& name : names) {
    if (!tensors_.contains(name)) continue;
    used_.insert(name);
    return &tensors_.at(name);
  }
  return nullptr;
}

bool WeightLoader::stores(const std::string& path) const {
  const std::string prefix = path.empty() ? path : path + '.';
  const auto next = tensors_.lower_bound(prefix);
  return tensors_.contains(path) || (next != tensors_.end() && next->first.starts_with(prefix));
}

const StoredTensor& WeightLoader::get_first(const std::vector<std::string>& names) {
  if (const StoredTensor* tensor = find_first(names)) return *tensor;
  const std::string& name = names.back();
  const std::string module = name.substr(0, name.rfind('.'));
  for (const std::string& packed : {module + ".qweight", name + "_packed", name + "_blocks"}) {
    if (!tensors_.contains(packed) || used_.contains(packed)) continue;
    fail<CheckpointError>("{} holds {}, which is quantised, {}", folder_, packed,
                          scheme_.has_q4()
                              ? "but not as config.json says, or not in a linear layer"
                              : "and config.json does not say how; download the whole model");
  }
  fail<CheckpointError>(
      "the checkpoint in {} has no tensor {}; check that config.json and any overrides belong to "
      "these weights, or download the model again",
      folder_, name);
}

void WeightLoader::leave_to_others(const std::string& prefix) {
  for (auto tensor = tensors_.lower_bound(prefix);
       tensor != tensors_.end() && tensor->first.starts_with(prefix); ++tensor) {
    used_.insert(tensor->first);
  }
}

bool WeightLoader::duplicates(const std::string& name, const std::string& other) {
  const auto [answer, unknown] = duplicates_.try_emplace({name, other}, false);
  if (unknown && find(name) != nullptr && find(other) != nullptr) {
    answer->second = get(name).same_values(get(other));
  }
  return answer->second;
}

Matrix WeightLoader::allocate(std::int64_t rows, std::int64_t cols, DType dtype) {
  void* place = places() ? memory_.data() + bytes_ : static_cast<void*>(this);
  const Matrix matrix{place, dtype, rows, cols};
  if (!skips_) bytes_ += round_up(matrix.bytes(), kWeightAlignment);
  require<CheckpointError>(dry_run_ || bytes_ <= memory_.bytes(),
                           "the files in {} changed while they were being loaded", folder_);
  return matrix;
}

std::byte* WeightLoader::allocate_zeros(std::int64_t bytes) {
  const Matrix place = allocate(1, bytes, DType::kFp8);
  if (places()) zeroed_.push_back(place);
  return static_cast<std::byte*>(place.data);
}

const std::int32_t* WeightLoader::upload_indices(const std::vector<std::int32_t>& values) {
  std::vector<float> bits(values.size());
  std::memcpy(bits.data(), values.data(), values.size() * sizeof(float));
  return reinterpret_cast<const std::int32_t*>(upload(std::move(bits)));
}

void WeightLoader::add(const std::vector<Upload>& uploads) {
  q4_uploads_.insert(q4_uploads_.end(), uploads.begin(), uploads.end());
}

float* WeightLoader::upload(std::vector<float> values) {
  const Matrix place = allocate(1, std::ssize(values), DType::kF32);
  upload(std::move(values), place);
  return place.at<float>(0);
}

void WeightLoader::upload(std::vector<float> values, const Matrix& out) {
  if (places()) uploads_.emplace_back(out, std::move(values));
}

void WeightLoader::fill(const std::string& name, Transfer transfer, const DummyValues& dummy) {
  fill(name, {transfer.rows.total, transfer.cols.total}, transfer, dummy);
}

void WeightLoader::fill_vector(const std::string& name, const Slice& slice, const Matrix& out,
                               const DummyValues& dummy) {
  fill(name, {slice.total}, {.rows = Slice::whole(1), .cols = slice, .out = {out}}, dummy);
}

void WeightLoader::fill_one_plus(const std::string& name, const Matrix& out,
                                 const DummyValues& dummy) {
  note_tensor(name, Shape{out.cols});
  note_rule({{name}, [name, out](WeightLoader& update) { update.fill_one_plus(name, out, {}); }});
  if (options_.dummy) {
    const Slice all = Slice::whole(out.cols);
    return fill_dummy(name, {.rows = Slice::whole(1), .cols = all, .out = {out}}, dummy);
  }
  const StoredTensor& tensor = get(name);
  tensor.require_shape({out.cols});
  require<CheckpointError>(
      tensor.dtype() != DType::kFp8,
      "{}: {} is FP8, which a norm's weight may not be; use another checkpoint",
      tensor.file->path(), name);
  if (!places()) return;
  std::vector<float> values = tensor.read_floats();
  for (float& value : values) value += 1;
  uploads_.emplace_back(out, std::move(values));
}

void WeightLoader::fill_padding(const Matrix& out) {
  if (out.cols > 0 && places()) fills_.push_back({.out = out});
}

void WeightLoader::fill_dummy(const std::string& name, const Transfer& transfer,
                              const DummyValues& dummy) {
  if (!places()) return;
  const bool to_fp8 = transfer.out.values.dtype == DType::kFp8;
  fills_.push_back({.out = transfer.out.values,
                    .seed = dummy_seed(name, transfer.rows, transfer.cols),
                    .mean = dummy.mean,
                    .spread = to_fp8 ? kFp8Max : dummy.deviation * std::numbers::sqrt3_v<float>});
}

void WeightLoader::fill(const std::string& name, const Shape& shape, Transfer transfer,
                        const DummyValues& dummy) {
  note_tensor(name, shape);
  if (places()) recipe_.transfers[name].push_back(transfer);
  if (options_.dummy) return fill_dummy(name, transfer, dummy);
  const bool to_fp8 = transfer.out.values.dtype == DType::kFp8;
  transfer.tensor = &get(name);
  require<CheckpointError>(
      transfer.tensor->dtype() != DType::kFp8 || to_fp8 || transfer.scaling != Scaling::kNone,
      "{}: {} is FP8, which only the weights of linear layers may be; use another checkpoint",
      transfer.tensor->file->path(), name);
  transfer.tensor->require_shape(shape);
  if (places()) transfers_.push_back(transfer);
}

void WeightLoader::reserve() {
  const std::int64_t free = device_.free_bytes();
  require<OutOfMemory>(
      bytes_ <= free,
      "the model's weights need {}, and {} has {} free; use a smaller model, a "
      "narrower dtype, several GPUs or a device with more memory{}",
      byte_size(bytes_), device_.name(), byte_size(free),
      device_.profile().fp8 && quantization().empty() ? ", or quantization \"fp8\"" : "");
  if (dequantised_layers_ > 0) {
    log_line(
        Severity::kWarning, "{} FP8 layers run dequantised, which saves no memory or time: {}",
        dequantised_layers_,
        device_.profile().fp8
            ? "no FP8 kernel for this device takes their shapes, scales or unquantised activations"
            : "this device cannot multiply FP8");
  }
  if (unpacked_layers_ > 0) {
    log_line(Severity::kWarning,
             "{} 4-bit layers run dequantised, which saves no memory or time: their experts or "
             "fused parts differ in format",
             unpacked_layers_);
  }
  memory_ = device_.allocate_releasable(bytes_, "the model's weights");
  // All of it will be touched, and page faults would take as long as reading the files.
  if (device_.kind() == DeviceKind::kCpu) madvise(memory_.data(), bytes_, MADV_HUGEPAGE);
  recipe_.memory = {memory_.data(), static_cast<std::size_t>(bytes_)};
  bytes_ = 0;
  dry_run_ = false;
}

Buffer WeightLoader::finish(Stream& stream) {
  for (auto& [place, values] : uploads_) {
    if (place.dtype != DType::kF32) {
      const std::vector<float> wide = values;
      narrow(wide.data(), values.data(), place.dtype, place.cols);
    }
    stream.copy(place.data, values.data(), place.bytes());
  }
  for (const FillRandom& fill : fills_) run(fill, stream);
  for (const Matrix& place : zeroed_) stream.fill(place.data, 0, place.bytes());
  for (const FillQ4& fill : q4_fills_) run(fill, stream);
  if (!q4_uploads_.empty()) run_uploads(q4_uploads_, device_, stream);
  run_transfers(transfers_, device_, stream);
  for (const auto& change : changes_) change();
  return std::move(memory_);
}

}  // namespace tokenmill
