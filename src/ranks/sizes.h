#pragma once

#include "models/model.h"
#include "tokenmill/config.h"

namespace tokenmill {

// A dry run of loading the model and its drafter as one rank would hold them.
ModelInfo dry_load_whole_model(const EngineConfig& config);

// `config.parallel`, with `experts` chosen if there are several ranks. Sizes that do not divide the
// model, or its drafter, throw `InvalidArgument` with those that do. It reads only configs.
ParallelConfig settle_parallel_sizes(const EngineConfig& config);

// What only GPUs refuse. If the device is left to the ranks, they call it once they have chosen.
void check_sizes_for_gpus(const EngineConfig& config);

}  // namespace tokenmill
