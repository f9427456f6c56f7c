#include "checkpoint/module_names.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/format.h"

namespace tokenmill {

std::string common_module_name(std::string module) {
  using Renaming = std::pair<std::string_view, std::string_view>;
  static constexpr Renaming kRenamings[] = {{".embed_out.", ".lm_head."},
                                            {".wte.", ".embed_tokens."},
                                            {".word_embeddings.", ".embed_tokens."},
                                            {".vision_tower.vision_model.", ".vision_tower."},
                                            {".h.", ".layers."},
                                            {".blocks.", ".layers."},
                                            {".attn.attention.", ".self_attn."},
                                            {".attention.", ".self_attn."},
                                            {".self_attn.dense.", ".self_attn.o_proj."},
                                            {".self_attn.out_proj.", ".self_attn.o_proj."},
                                            {".self_attn.g_proj.", ".self_attn.gate_proj."},
                                            {".q_gate_proj.", ".q_proj."},
                                            {".block_sparse_moe.", ".mlp."},
                                            {".c_fc_0.", ".gate_proj."},
                                            {".c_fc_1.", ".up_proj."},
                                            {".mlp.c_proj.", ".mlp.down_proj."},
                                            {".router.layer.", ".gate."},
                                            {".router.gate.", ".gate."},
                                            {".router.", ".gate."},
                                            {".shared_mlp.", ".shared_experts."},
                                            {".shared_expert.", ".shared_experts."}};
  for (const std::string_view root :
       {"model.language_model.", "model.text_model.", "language_model.model.", "language_model.",
        "model.", "backbone.", "transformer.", "bert.", "roberta.", "mpnet.",
        "distilbert.transformer.", "distilbert."}) {
    if (!module.starts_with(root)) continue;
    module.erase(0, root.size());
    break;
  }
  module = text(".{}.", module);
  for (const auto& [before, now] : kRenamings) {
    if (const std::size_t at = module.find(before); at != std::string::npos) {
      module.replace(at, before.size(), now);
    }
  }
  return module.substr(1, module.size() - 2);
}

bool is_of_tower(std::string_view name) {
  constexpr std::array kTowers{
      "visual.",       "vision_tower.", "vision_model.", "audio_tower.", "multi_modal_projector.",
      "mm_projector.", "connector.",    "embed_vision.", "embed_audio.", "mlp1."};
  if (name.starts_with("model.")) name.remove_prefix(name.find('.') + 1);
  return std::ranges::any_of(kTowers, [&](const char* root) { return name.starts_with(root); });
}

}  // namespace tokenmill
