#pragma once

#include <memory>

#include "device/device.h"
#include "parallel/channel.h"
#include "parallel/communicator.h"

namespace tokenmill {

// Some of a job's ranks: `first`, `first + stride` and so on. This process is the `own`th of them.
struct RankGroup {
  int first = 0;
  int stride = 1;
  int size = 1;
  int own = 0;

  int member(int index) const { return first + index * stride; }
};

// For the CPU. It sums in FP32 in the order of the ranks, so a row's result depends on no other.
std::unique_ptr<Communicator> open_channel_communicator(Channel& channel, const RankGroup& group);

// What NCCL must know before it starts, which it takes from the process's environment.
struct NcclSetup {
  bool is_local = false;     // all ranks are on this machine
  bool shares_gpus = false;  // some have the same GPU
  int rank = 0;
};

// Only in a build with CUDA. NCCL is loaded by the first call, which `setup` configures. All of the
// group call it together. It returns with every connection made, which a capture must not be left
// to do: between all ranks, or if `chained` from each to the next. Graphs that hold its calls must
// be destroyed before it is.
std::unique_ptr<Communicator> open_nccl_communicator(Channel& channel, const RankGroup& group,
                                                     bool chained, const NcclSetup& setup,
                                                     Device& device, Stream& stream);

}  // namespace tokenmill
