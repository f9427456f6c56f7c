#include "kernels/draft/ngram.h"

#include "speculation/drafters.h"

namespace tokenmill {
namespace {

class NGramDrafter final : public Drafter {
 public:
  NGramDrafter(const SpeculationConfig& config, Device& device)
      : Drafter({.max_drafts = config.max_drafts, .cost = 0.005, .has_pool = config.ngram.shared}),
        config_(config.ngram) {
    if (!config_.shared) return;
    pool_ = device.allocate(PoolEntry::kCapacity * sizeof(PoolEntry), "the draft pool");
  }

  void propose(Step& step, const DraftInputs& in) const override {
    if (config_.shared) step.run(FillPool{in.memory, pool_.data<PoolEntry>()});
    if (in.drafts == 0) return;
    step.run(MatchNGram{.memory = in.memory,
                        .batch = step.batch(),
                        .pool = pool_.data<PoolEntry>(),
                        .max_size = config_.max_size,
                        .oldest = config_.oldest,
                        .drafts = in.drafts});
  }

 private:
  NGramConfig config_;
  Buffer pool_;
};

}  // namespace

std::unique_ptr<Drafter> make_ngram_drafter(const SpeculationConfig& config, Device& device) {
  return std::make_unique<NGramDrafter>(config, device);
}

}  // namespace tokenmill
