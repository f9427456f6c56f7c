#include "device/gpus.h"

#include "base/format.h"
#include "device/cuda/cuda_stream.h"

namespace tokenmill {

std::vector<std::string> visible_gpus() {
  int count = 0;
  if (cudaGetDeviceCount(&count) != cudaSuccess) {
    cudaGetLastError();
    return {};
  }
  std::vector<std::string> ids;
  for (int index = 0; index < count; ++index) {
    cudaDeviceProp properties{};
    check_cuda(cudaGetDeviceProperties(&properties, index), "reading a GPU's properties");
    std::string& id = ids.emplace_back("GPU");
    for (int i = 0; i < 16; ++i) {
      if (i == 0 || i == 4 || i == 6 || i == 8 || i == 10) id += '-';
      id += text("{:02x}", static_cast<unsigned char>(properties.uuid.bytes[i]));
    }
  }
  return ids;
}

void select_gpu(int index) { check_cuda(cudaSetDevice(index), "choosing a GPU"); }

}  // namespace tokenmill
