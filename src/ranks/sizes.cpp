#include "ranks/sizes.h"

#include <set>

#include "base/error.h"
#include "speculation/drafters.h"

namespace tokenmill {
namespace {

constexpr int kMostListedSize = 64;

void dry_load_drafter(const EngineConfig& config, const ModelInfo& model, Communicator& ranks,
                      const Placement& placement) {
  if (config.speculation.method == DraftMethod::kEagle3) {
    dry_load_eagle3(config, model, ranks);
  } else if (config.speculation.method == DraftMethod::kDraftModel) {
    dry_load_model(draft_model_config(config), ranks, placement);
  }
}

// Why the ranks cannot share the models, if they cannot.
std::optional<std::string> obstacle_to(const EngineConfig& config, int tensor, int experts) {
  try {
    // A cut that does not fit shows in the second share or the last. Each rank checks its own too.
    for (const int rank : std::set{1 % tensor, tensor - 1}) {
      SingleRank absent(rank, tensor);
      const Placement placement{.expert_groups = experts};
      dry_load_drafter(config, dry_load_model(config, absent, placement), absent, placement);
    }
  } catch (const InvalidArgument& error) {
    const std::string reason = error.what();
    return reason.substr(0, reason.find(';'));  // without its advice
  }
  return std::nullopt;
}

// The numbers of groups that the experts can form, up to the first `wanted` of them.
std::vector<int> expert_sizes(const EngineConfig& config, bool has_experts, int tensor,
                              std::size_t wanted) {
  std::vector<int> sizes;
  for (int size = 1; size <= (has_experts ? tensor : 1) && sizes.size() < wanted; ++size) {
    if (tensor % size == 0 && !obstacle_to(config, tensor, size)) sizes.push_back(size);
  }
  return sizes;
}

}  // namespace

void check_sizes_for_gpus(const EngineConfig& config) {
  require(!config.deterministic || config.parallel.tensor <= 2,
          "deterministic allows a tensor_parallel_size of at most 2 on GPUs, because the order of "
          "NCCL's sums depends on the step's size; use a pipeline for more");
}

ModelInfo dry_load_whole_model(const EngineConfig& config) {
  SingleRank alone;
  ModelInfo whole = dry_load_model(config, alone, {});
  dry_load_drafter(config, whole, alone, {});
  return whole;
}

ParallelConfig settle_parallel_sizes(const EngineConfig& config) {
  ParallelConfig settled = config.parallel;
  const int tensor = settled.tensor;
  if (tensor * settled.pipeline == 1) return settled;
  if (config.device == DeviceChoice::kCuda) check_sizes_for_gpus(config);
  // A drafter that no size would suit says so itself.
  const ModelInfo whole = dry_load_whole_model(config);
  const int most_stages = whole.layers - whole.joined_layers + 1;
  require(
      settled.pipeline <= most_stages,
      "pipeline_parallel_size is {}, and the model has {} layers{}; sizes from 1 to {} divide it",
      settled.pipeline, whole.layers,
      whole.joined_layers > 1 ? ", of which the last share their keys and values" : "",
      most_stages);
  const bool has_experts = whole.expert_layers > 0;
  require(has_experts || settled.experts.value_or(1) == 1,
          "moe_expert_parallel_size is {}, and a {} has no routed experts; use "
          "tensor_parallel_size alone",
          settled.experts.value_or(1), whole.architecture);

  const std::optional<std::string> obstacle =
      obstacle_to(config, tensor, settled.experts.value_or(1));
  if (!obstacle) {
    settled.experts = settled.experts.value_or(1);
    return settled;
  }
  const std::vector<int> groups =
      expert_sizes(config, has_experts, tensor, settled.experts ? kMostListedSize : 1);
  if (!groups.empty()) {
    require(!settled.experts,
            "moe_expert_parallel_size {} does not divide the model: {}. With "
            "tensor_parallel_size {}, these do: {}",
            settled.experts.value_or(1), *obstacle, tensor, comma_list(groups));
    settled.experts = groups.front();
    return settled;
  }
  std::vector<int> sizes;
  for (int size = 1; size <= kMostListedSize; ++size) {
    if (!expert_sizes(config, has_experts, size, 1).empty()) sizes.push_back(size);
  }
  fail("tensor_parallel_size {} does not divide the model: {}. These do: {}", tensor, *obstacle,
       comma_list(sizes));
}

}  // namespace tokenmill
