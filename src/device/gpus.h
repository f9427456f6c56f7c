#pragma once

#include <string>
#include <vector>

namespace tokenmill {

#ifdef TOKENMILL_CUDA
// The UUIDs, as nvidia-smi spells them, of the GPUs that CUDA_VISIBLE_DEVICES leaves. Empty without
// a driver.
std::vector<std::string> visible_gpus();

// Makes one of those the GPU that `open_cuda_device` opens on this thread.
void select_gpu(int index);
#else
inline std::vector<std::string> visible_gpus() { return {}; }
inline void select_gpu(int /*index*/) {}
#endif

}  // namespace tokenmill
