#pragma once

#include "base/format.h"
#include "support/device_test.h"
#include "support/safetensors_writer.h"
#include "support/tiny_model.h"

namespace tokenmill {

// One layer of DeepSeek-V2 with random weights: MLA, five experts and a shared one.
struct MoeCheckpoint : TinyModel {
  MoeCheckpoint()
      : TinyModel(R"({"model_type": "deepseek_v2", "num_hidden_layers": 1,
            "tie_word_embeddings": true, "num_key_value_heads": 6, "q_lora_rank": null,
            "kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 24,
            "moe_intermediate_size": 16, "n_routed_experts": 5, "num_experts_per_tok": 2})") {
    TestTensors tensors;
    const auto add = [&](const std::string& module, const std::vector<std::int64_t>& shape) {
      const bool is_norm = shape.size() == 1;
      const std::int64_t count = is_norm ? shape[0] : shape[0] * shape[1];
      const std::uint64_t seed = tensors.size();
      tensors["model." + module + ".weight"] = {shape, DType::kF32,
                                                random_values(count, seed, is_norm ? 1 : 0.15F)};
    };
    const auto add_mlp = [&](const std::string& module, int width) {
      add(module + ".gate_proj", {width, 96});
      add(module + ".up_proj", {width, 96});
      add(module + ".down_proj", {96, width});
    };
    add("embed_tokens", {kVocabSize, 96});
    add("norm", {96});
    add("layers.0.input_layernorm", {96});
    add("layers.0.self_attn.q_proj", {6 * (16 + 8), 96});
    add("layers.0.self_attn.kv_a_proj_with_mqa", {32 + 8, 96});
    add("layers.0.self_attn.kv_a_layernorm", {32});
    add("layers.0.self_attn.kv_b_proj", {6 * (16 + 24), 32});
    add("layers.0.self_attn.o_proj", {96, 6 * 24});
    add("layers.0.post_attention_layernorm", {96});
    add("layers.0.mlp.gate", {5, 96});
    add_mlp("layers.0.mlp.shared_experts", 2 * 16);
    for (int expert = 0; expert < 5; ++expert) add_mlp(text("layers.0.mlp.experts.{}", expert), 16);
    write("model.safetensors", safetensors_bytes(tensors));
  }
};

}  // namespace tokenmill
