#pragma once

namespace tokenmill {

// What a device can do and how it is balanced. A feature is set only if this build's kernels have
// it too. Code asks for the feature that it uses, never for a generation of GPU.
struct DeviceProfile {
  bool wgmma = false;  // with TMA tiles and clusters: all that the kernels in sm90/ folders need
  bool tma = false;    // bulk copies to shared memory
  bool pdl = false;    // a kernel may start before the one ahead has ended
  bool fp8 = false;    // tensor cores that multiply FP8
  bool block_fp8 = false;  // and a dense GEMM with block scales that is no slower than in 16 bits

  int sms = 0;
  int shared_bytes = 0;  // the most that a block can ask for

  // Both are 0 where a step's time is in proportion to its rows, as on the CPU.
  int tile_rows = 0;  // a GEMM multiplies this many at a time
  int wave_rows = 0;  // whose tiles fill the device once, for 4,096 outputs
  // At about this many rows, multiplying by a weight takes as long as reading it.
  double balance_rows = 3;
};

}  // namespace tokenmill
