#include "support/safetensors_writer.h"

#include "base/format.h"

namespace tokenmill {

std::string safetensors_bytes(const TestTensors& tensors) {
  const std::map<DType, const char*> types{
      {DType::kF32, "F32"}, {DType::kF16, "F16"}, {DType::kBF16, "BF16"}, {DType::kFp8, "F8_E4M3"}};
  std::string header = R"({"__metadata__": {"format": "pt"})";
  std::string data;
  for (const auto& [name, tensor] : tensors) {
    std::vector<float> codes(tensor.values.size());
    narrow(tensor.values.data(), codes.data(), tensor.dtype, std::ssize(codes));
    const std::size_t start = data.size();
    data.append(reinterpret_cast<const char*>(codes.data()), codes.size() * size_of(tensor.dtype));
    header += text(R"(, "{}": {{"dtype": "{}", "shape": [{}], "data_offsets": [{},{}]}})", name,
                   types.at(tensor.dtype), comma_list(tensor.shape), start, data.size());
  }
  return safetensors_bytes(header + "}", data);
}

std::string safetensors_bytes(const std::string& header, const std::string& data) {
  const std::uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + header + data;
}

}  // namespace tokenmill
