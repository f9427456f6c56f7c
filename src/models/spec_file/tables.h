#pragma once

#include "models/families/decoder_config.h"
#include "models/spec_file/options.h"

// The tables of options, one for each struct of a `ModelSpec`. After changing one, run
// scripts/models.py.

namespace tokenmill {

constexpr OptionRange<int> kWidthOption{8, kMaxWidth, false, 8};
constexpr OptionRange<int> kWidthOrNoneOption{8, kMaxWidth, true, 8};
constexpr OptionRange<double> kScaleOption{1e-6, 1e6};
constexpr OptionRange<double> kScaleOrNoneOption{1e-6, 1e6, true};
constexpr OptionRange<double> kEpsilonOption{1e-30, 100};

// All but `version`, `base` and what else is settled before the base describes the model.
void model_options(Options& o, ModelSpec& spec);
// A norm that is new starts as the model's last one, without its name.
NormSpec fresh_norm(const Options& o);
void norm_options(Options& o, NormSpec& norm);
void optional_norm(Options& o, const char* name, std::optional<NormSpec>& norm,
                   const char* meaning);

void op_options(Options& o, AttentionSpec& attention);
void op_options(Options& o, EncoderAttentionSpec& attention);
void op_options(Options& o, MlaSpec& mla);
void op_options(Options& o, RecurrentSpec& recurrent);
void op_options(Options& o, ShortConvolutionSpec& convolution);
void op_options(Options& o, MlpSpec& mlp);
void op_options(Options& o, MoeSpec& moe);
void op_options(Options& o, LayerInputGateSpec& gate);

// Calls `visit` with each norm of the model.
void for_each_norm(ModelSpec& spec, const std::function<void(NormSpec&)>& visit);

// Refuses the combinations that families never make, and that layers therefore take on trust.
void check_edited_spec(ModelSpec& spec);

}  // namespace tokenmill
