#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "base/dtype.h"
#include "checkpoint/file.h"

namespace tokenmill {

using Shape = std::vector<std::int64_t>;

// Where a tensor's bytes are. They lie inside the file, and match the shape if the type is known.
struct StoredTensor {
  std::string name{};
  std::string type{};  // as the file spells it
  Shape shape{};
  std::shared_ptr<const File> file{};
  std::int64_t offset = 0;
  std::int64_t bytes = 0;

  DType dtype() const;  // throws for a type that no op takes
  void require_shape(const Shape& expected) const;
  // For scales and the like: all values, or `count` from `first` on. These also take F8_E8M0.
  std::vector<float> read_floats() const;
  std::vector<float> read_floats(std::int64_t first, std::int64_t count) const;
  std::int64_t values() const;
  bool same_values(const StoredTensor& other) const;
  // With a copy of its bytes, in host memory.
  StoredTensor copied() const;
};

// 0 for a type that is not known: such a tensor is an error only if the model needs it.
int stored_element_bytes(const std::string& type);

using TensorIndex = std::map<std::string, StoredTensor>;

// Those whose names start so.
TensorIndex starting_with(const TensorIndex& tensors, const std::string& prefix);

// These read only headers, each at most `Json::kMaxBytes` long.
TensorIndex read_safetensors(const std::string& path);
// model.safetensors or the shards that its index names, or else the same of pytorch_model.bin.
TensorIndex read_checkpoint(const std::string& folder);
// The names of the files that it would read now.
std::vector<std::string> checkpoint_files(const std::string& folder);

}  // namespace tokenmill
