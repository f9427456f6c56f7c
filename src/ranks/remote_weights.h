#pragma once

#include "ranks/protocol.h"
#include "ranks/pulse.h"

// Both sides of updates and sleep, for ranks in other processes.
//
// An update's command carries only names, types and shapes. Each rank then asks for the bytes that
// it needs, so no process holds a second copy of a bucket. A rank on the engine's machine maps
// the tensors that are in a GPU's memory instead. It reports when it has checked the tensors, hears
// whether all have, and reports again when it has written them.

namespace tokenmill {

// The engine's side. These throw the first rank's error, once all have reported.
void update_remote_weights(Channel& channel, const TensorIndex& tensors, bool on_gpu,
                           const std::function<void()>& accepted);
void command_ranks(Channel& channel, const Bytes& command);

// A rank's side of either.
void obey_weights_command(StepCommand command, WireReader& message, Ranks& rank, Channel& channel,
                          PulseServer& pulse);

}  // namespace tokenmill
