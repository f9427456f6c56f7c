#pragma once

// What the stand-in for NVML answers, and what it has seen. The library exports one as `fake_nvml`.
struct FakeNvml {
  int init_status = 0;
  int settings_status = 0;
  unsigned settings_feature = 0;
  unsigned multi_gpu_mode = 0;
  int state_status = 0;
  unsigned state_feature = 0;
  int inits = 0;
  int shutdowns = 0;
};
