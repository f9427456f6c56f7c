#include "speculation/drafters.h"

namespace tokenmill {

std::unique_ptr<Drafter> make_drafter(const EngineConfig& config, const Model& model,
                                      const ModelTarget& target) {
  switch (config.speculation.method) {
    case DraftMethod::kNGram:
      return make_ngram_drafter(config.speculation, target.device);
    case DraftMethod::kEagle3:
      return load_eagle3(config, model, target);
    case DraftMethod::kMtp:
      return make_mtp_drafter(config.speculation, model, target.state);
    case DraftMethod::kDraftModel:
      return load_draft_model(config, model, target);
    case DraftMethod::kNone:
    case DraftMethod::kUser:
      break;
  }
  return nullptr;
}

}  // namespace tokenmill
