#include "fake_nvml.h"

// Structures are addressed by word, so that this checks the layouts that the engine declares.
#pragma GCC visibility push(default)
extern "C" {

__attribute__((visibility("default"))) FakeNvml fake_nvml;

int nvmlInit_v2() {
  if (fake_nvml.init_status == 0) ++fake_nvml.inits;
  return fake_nvml.init_status;
}

int nvmlShutdown() {
  ++fake_nvml.shutdowns;
  return 0;
}

int nvmlSystemGetConfComputeSettings(unsigned* words) {
  constexpr int kUninitialised = 1;
  constexpr int kVersionMismatch = 25;
  if (fake_nvml.inits == fake_nvml.shutdowns) return kUninitialised;
  if (words[0] != 0x1000014) return kVersionMismatch;
  words[2] = fake_nvml.settings_feature;
  words[4] = fake_nvml.multi_gpu_mode;
  return fake_nvml.settings_status;
}

int nvmlSystemGetConfComputeState(unsigned* words) {
  words[1] = fake_nvml.state_feature;
  return fake_nvml.state_status;
}
}
#pragma GCC visibility pop
