#include "checkpoint/safetensors.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <set>

#include "base/error.h"
#include "checkpoint/json.h"
#include "checkpoint/torch_file.h"
#include "kernels/common/cpu/simd.h"

namespace tokenmill {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

constexpr std::int64_t kMaxTensorBytes = std::int64_t{1} << 48;
constexpr std::size_t kMaxTensorRank = 8;
constexpr const char* kPowersOfTwo = "F8_E8M0";

// The offset is still relative to the end of the header.
StoredTensor parse_tensor_entry(const std::string& name, const Json& entry) {
  StoredTensor tensor{.name = name, .type = entry["dtype"].string()};
  const Json shape = entry["shape"];
  const std::vector<Json> sizes = shape.items();
  if (!shape.present() || sizes.size() > kMaxTensorRank) {
    shape.refuse(text("it must be a list of at most {} sizes", kMaxTensorRank));
  }
  const int element = stored_element_bytes(tensor.type);
  std::int64_t bytes = element;
  for (const Json& size : sizes) {
    tensor.shape.push_back(size.integer(0, kMaxTensorBytes));
    if (__builtin_mul_overflow(bytes, tensor.shape.back(), &bytes)) shape.refuse("it is too large");
  }
  const Json offsets = entry["data_offsets"];
  const std::vector<Json> ends = offsets.items();
  if (ends.size() != 2) offsets.refuse("it must be a start and an end");
  tensor.offset = ends[0].integer(0, kMaxTensorBytes);
  tensor.bytes = ends[1].integer(tensor.offset, kMaxTensorBytes) - tensor.offset;
  if (element != 0 && tensor.bytes != bytes) {
    offsets.refuse(
        text("the tensor's shape and type need {} bytes, so the file is damaged", bytes));
  }
  return tensor;
}

// The format has its tensors fill the file, without gaps or overlaps.
void check_tensors_tile(const TensorIndex& tensors, const File& file, std::int64_t start) {
  std::vector<std::pair<std::int64_t, std::int64_t>> ranges;
  for (const auto& [name, tensor] : tensors) ranges.emplace_back(tensor.offset, tensor.bytes);
  std::sort(ranges.begin(), ranges.end());
  std::int64_t end = start;
  for (const auto& [offset, bytes] : ranges) {
    require<CheckpointError>(offset == end,
                             "{} is damaged: its tensors {} at byte {}; download it again",
                             file.path(), offset < end ? "overlap" : "leave a gap", end);
    end += bytes;
  }
  require<CheckpointError>(
      end == file.size(),
      "{} is {}: it has {} bytes, and its header describes {}; download it again", file.path(),
      end > file.size() ? "truncated" : "damaged", file.size(), end);
}

std::int64_t read_header_length(const File& file) {
  std::uint64_t length = 0;
  file.read(&length, 0, sizeof length);
  require<CheckpointError>(
      std::bit_cast<std::uint64_t>(std::array{'v', 'e', 'r', 's', 'i', 'o', 'n', ' '}) != length,
      "{} is a Git LFS pointer, not the weights; run `git lfs pull` in its folder", file.path());
  require<CheckpointError>(length <= Json::kMaxBytes,
                           "{} is not a safetensors file, or its header is over the limit of {}; "
                           "download it again",
                           file.path(), byte_size(Json::kMaxBytes));
  require<CheckpointError>(length <= file.size() - sizeof length,
                           "{} is truncated inside its header; download it again", file.path());
  return static_cast<std::int64_t>(length);
}

bool stays_in_folder(const std::string& name) {
  return !name.empty() && name.front() != '/' && name.find('\0') == std::string::npos &&
         ("/" + name + "/").find("/../") == std::string::npos;
}

struct WeightFiles {
  const char* name;
  bool is_index;
  TensorIndex (*read)(const std::string& path);  // that file, or each that it names
};

// In transformers' order. If the folder has none, the first.
WeightFiles find_weight_files(const std::string& folder) {
  constexpr std::array<WeightFiles, 4> kChoices{
      {{"model.safetensors", false, read_safetensors},
       {"model.safetensors.index.json", true, read_safetensors},
       {"pytorch_model.bin", false, read_torch_file},
       {"pytorch_model.bin.index.json", true, read_torch_file}}};
  for (const WeightFiles& files : kChoices) {
    if (path_exists(text("{}/{}", folder, files.name))) return files;
  }
  return kChoices[0];
}

TensorIndex read_shards(const std::string& folder, const Json& weight_map,
                        const WeightFiles& files) {
  if (!weight_map.present()) weight_map.refuse("it must give each tensor's file");
  std::map<std::string, TensorIndex> shards;
  TensorIndex tensors;
  for (const std::string& name : weight_map.keys()) {
    const Json entry = weight_map[name];
    const std::string file = entry.string();
    if (!stays_in_folder(file)) entry.refuse("a shard must be a file inside the model's folder");
    const auto [shard, unread] = shards.try_emplace(file);
    if (unread) shard->second = files.read(text("{}/{}", folder, file));
    auto tensor = shard->second.extract(name);
    if (tensor.empty()) entry.refuse("that file has no such tensor, so download the model again");
    tensors.insert(std::move(tensor));
  }
  // transformers also takes what the index leaves out.
  for (auto& [file, rest] : shards) tensors.merge(rest);
  return tensors;
}

}  // namespace

int stored_element_bytes(const std::string& type) {
  if (type == "F64" || type == "I64" || type == "U64") return 8;
  if (type == "F32" || type == "I32" || type == "U32") return 4;
  if (type == "F16" || type == "BF16" || type == "I16" || type == "U16") return 2;
  return type == "BOOL" || type == "I8" || type == "U8" || type.starts_with("F8_") ? 1 : 0;
}

DType StoredTensor::dtype() const {
  if (type == "F32") return DType::kF32;
  if (type == "F16") return DType::kF16;
  if (type == "BF16") return DType::kBF16;
  if (type == "F8_E4M3") return DType::kFp8;
  fail<CheckpointError>("{}: {} has type {:.20}; use a checkpoint in F32, F16, BF16 or F8_E4M3",
                        file->path(), name, type);
}

void StoredTensor::require_shape(const Shape& expected) const {
  if (shape == expected) return;
  fail<CheckpointError>(
      "{}: {} has shape [{}], and the config implies [{}]; check that config.json and any "
      "overrides belong to these weights",
      file->path(), name, comma_list(shape), comma_list(expected));
}

std::int64_t StoredTensor::values() const {
  return bytes / (type == kPowersOfTwo ? 1 : size_of(dtype()));
}

std::vector<float> StoredTensor::read_floats() const { return read_floats(0, values()); }

std::vector<float> StoredTensor::read_floats(std::int64_t first, std::int64_t count) const {
  const std::int64_t element = type == kPowersOfTwo ? 1 : size_of(dtype());
  std::vector<std::uint8_t> raw(count * element);
  file->read(raw.data(), offset + first * element, std::ssize(raw));
  std::vector<float> wide(count);
  if (type == kPowersOfTwo) {
    std::ranges::transform(raw, wide.begin(), [](int code) {
      return code == 255 ? NAN : std::ldexp(1.0F, code - 127);
    });
  } else {
    simd::widen(raw.data(), dtype(), wide.data(), count);
  }
  return wide;
}

bool StoredTensor::same_values(const StoredTensor& other) const {
  if (type != other.type || shape != other.shape || bytes != other.bytes) return false;
  if (file == other.file && offset == other.offset) return true;
  constexpr std::int64_t kPiece = 1 << 18;
  for (std::int64_t done = 0; done < bytes; done += kPiece) {
    const std::int64_t count = std::min(kPiece, bytes - done);
    if (file->read(offset + done, count) != other.file->read(other.offset + done, count))
      return false;
  }
  return true;
}

StoredTensor StoredTensor::copied() const {
  return {name, type, shape, File::holding(file->path(), file->read(offset, bytes)), 0, bytes};
}

TensorIndex starting_with(const TensorIndex& tensors, const std::string& prefix) {
  const auto first = tensors.lower_bound(prefix);
  auto end = first;
  while (end != tensors.end() && end->first.starts_with(prefix)) ++end;
  return {first, end};
}

TensorIndex read_safetensors(const std::string& path) {
  const auto file = std::make_shared<const File>(path);
  const std::int64_t length = read_header_length(*file);
  const std::int64_t start = 8 + length;
  const Json header = Json::parse(file->read(start - length, length), "the header of " + path);
  TensorIndex tensors;
  for (const std::string& name : header.keys()) {
    if (name == "__metadata__") continue;
    StoredTensor tensor = parse_tensor_entry(name, header[name]);
    tensor.file = file;
    tensor.offset += start;
    tensors.emplace(name, std::move(tensor));
  }
  check_tensors_tile(tensors, *file, start);
  return tensors;
}

TensorIndex read_checkpoint(const std::string& folder) {
  const WeightFiles files = find_weight_files(folder);
  const std::string path = text("{}/{}", folder, files.name);
  require<CheckpointError>(path_exists(path),
                           "{} has neither model.safetensors nor pytorch_model.bin, nor the index "
                           "of either's shards; save the weights with transformers, or choose "
                           "load_format \"dummy\" for random ones",
                           folder);
  if (!files.is_index) return files.read(path);
  return read_shards(folder, Json::read(path)["weight_map"], files);
}

std::vector<std::string> checkpoint_files(const std::string& folder) {
  const WeightFiles files = find_weight_files(folder);
  if (!files.is_index) return {files.name};
  std::set<std::string> names{files.name};
  const Json weight_map = Json::read(text("{}/{}", folder, files.name))["weight_map"];
  for (const std::string& tensor : weight_map.keys()) names.insert(weight_map[tensor].string());
  return {names.begin(), names.end()};
}

}  // namespace tokenmill
