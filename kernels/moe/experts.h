#pragma once

#include "kernels/common/token_log.h"
#include "kernels/gemm/gemm.h"
#include "kernels/pointwise/pointwise.h"

// An MoE layer in three ops. A pair is a row and one expert that it chose. Pairs get
// places that put each expert's together, and the experts' activations have a row per place. No
// count reaches the host, so a captured launch serves every routing.

namespace tokenmill {

constexpr int kMaxExperts = 1024;
constexpr int kUsualExperts = 512;  // only so many can have groups, or run as an `ExpertGemv`
constexpr int kMaxExpertChoices = 32;
constexpr int kMaxExpertGroups = 32;

// What a router's bias is added to.
enum class RouterBias : std::uint8_t {
  kScoreChoice,  // the scores, only to choose
  kLogitChoice,  // the logits, only to choose
  kLogits,       // the logits, as a linear layer's is
};

// How a row's logits become experts and weights. Ties go to the lower index.
struct RouterRule {
  int experts = 0;
  int choices = 0;
  bool sigmoid = false;  // of each logit; otherwise scores are their softmax
  // Experts are chosen from the `kept_groups` best of `groups` equal ranges. A group is as good as
  // the sum of its best `group_top` experts, 1 or 2.
  int groups = 1;
  int kept_groups = 1;
  int group_top = 1;
  bool normalise = false;                      // the chosen scores, to a sum of 1
  float scale = 1;                             // multiplies them after that
  float epsilon = 1e-20F;                      // joins the sum by which they are normalised
  float logit_scale = 1;                       // multiplies the logits, before any bias
  RouterBias bias = RouterBias::kScoreChoice;  // if there is one
  // Phi-MoE's SparseMixer, with no bias or groups: each choice's score is its softmax over itself
  // and the worse experts whose logits are within a share `2 * jitter` of its own.
  bool sparse_mixer = false;
  float jitter = 0;
  bool weighs_inputs = false;  // a weight multiplies its expert's input, and not its result

  // What expert `other` adds to the denominator of SparseMixer's softmax for the choice `own`.
  TM_PORTABLE float mixer_term(int own, float own_logit, int other, float logit) const {
    const bool taken = logit > own_logit || (logit == own_logit && other < own);
    const bool far = (own_logit - logit) / fmaxf(fabsf(logit), own_logit) > 2 * jitter;
    return taken || far ? 0 : expf(logit - own_logit);
  }
};

// Up to `Routes::tile_rows()` places of one expert. All tiles of an expert hold the same values.
struct alignas(16) ExpertTile {
  std::int32_t expert = 0;       // among this rank's
  std::int32_t first_tile = 0;   // the expert's
  std::int32_t first_place = 0;  // likewise
  std::int32_t places = 0;       // likewise; 0 for the entries after the last tile
};

// Where a step's rows go. The order of an expert's places is arbitrary, and changes no result.
struct Routes {
  static constexpr int kShortTile = 16;
  static constexpr int kTallTile = 128;
  static constexpr int kMostShares = 32;  // of the pairs, which a GPU places side by side

  int rows = 0;
  int choices = 0;
  int experts = 0;       // of all ranks
  int first_expert = 0;  // this rank holds these
  int held_experts = 0;
  ExpertTile* tiles = nullptr;      // [most_tiles()]
  std::int32_t* chosen = nullptr;   // [rows, choices], best first; -1 on inert rows
  float* weights = nullptr;         // [rows, choices]
  std::int32_t* places = nullptr;   // [rows, choices]; -1 on inert rows and for others' experts
  std::int32_t* sources = nullptr;  // [pairs()]: the row of each place that is in use
  std::int32_t* counts = nullptr;   // [kMostShares, held_experts], the router's scratch
  // [2], with which a GPU's GEMMs share out their work; zeros between ops.
  unsigned* claims = nullptr;

  TM_PORTABLE int pairs() const { return rows * choices; }
  // Short where an expert can expect few rows, so that reading the weights is all the work.
  TM_PORTABLE int tile_rows() const {
    return rows <= kShortTile || pairs() <= 12 * experts ? kShortTile : kTallTile;
  }
  TM_PORTABLE int most_tiles() const {
    const int padded = (pairs() + held_experts * (tile_rows() - 1)) / tile_rows();
    return padded < pairs() ? padded : pairs();
  }

  // Of the arrays together. It never shrinks as the rows grow.
  std::int64_t bytes() const;
  // Puts the arrays in `bytes()` of memory, aligned to 16.
  void place_at(void* memory);
};

// Chooses each live row's experts, and fills `routes`.
struct RouteTokens {
  static constexpr const char* kName = "route";
  Batch batch{};
  RouterRule rule{};
  Matrix logits{};              // [rows, experts] FP32
  const float* bias = nullptr;  // [experts] or null: see `RouterBias`
  Routes routes{};
  TokenLog log{};                        // if present, it also gets the choices, as 16-bit ids
  const float* expert_scales = nullptr;  // [experts] or null: they multiply the final weights
  // If set, [wanted_count]: the rows whose results are read. Others are logged, and then are inert.
  const std::int32_t* wanted = nullptr;
  int wanted_count = 0;

  Cost cost() const { return {static_cast<double>(logits.bytes() + routes.bytes()), 0}; }
};

// For each place in use, out[place] = its pair's weight * x[its row].
struct WeighInputs {
  static constexpr const char* kName = "weigh_inputs";
  Routes routes{};
  Matrix x{};    // [rows, hidden]
  Matrix out{};  // [pairs, hidden]

  Cost cost() const { return {static_cast<double>(x.bytes() + out.bytes()), 0}; }
};

// For each place in use, out[place] = x[place] * its expert's weight^T + its bias. Types, scalings
// and alignment are those of `Gemm`; with block scales an expert's outputs fill whole blocks.
struct ExpertGemm {
  static constexpr const char* kName = "expert_gemm";
  Routes routes{};
  Operand x{};          // [pairs, inputs]
  bool gather = false;  // x is [rows, inputs] instead, and is read at each place's source
  Operand weight{};     // [held experts * outputs, inputs]
  Operand out{};        // [pairs, outputs], or half as wide under kGlu
  Epilogue epilogue = Epilogue::kStore;
  Activation activation{};  // as in `Gemm`
  Matrix bias{};            // [1, held experts * outputs], or absent

  TM_PORTABLE std::int64_t outputs() const { return weight.values.rows / routes.held_experts; }
  // For rows that choose their experts at random.
  Cost cost() const;
};

// out[row] = sum of weight * values[place] over the row's choices, in their order and in FP32, plus
// shared_scale * shared[row] * sigmoid(shared_gate[row]).
struct CombineExperts {
  static constexpr const char* kName = "combine";
  Routes routes{};
  Matrix values{};       // [pairs, hidden]
  Matrix shared{};       // [rows, hidden], or absent
  Matrix shared_gate{};  // [rows, 1] FP32, or absent for a factor of 1
  Matrix out{};          // [rows, hidden]
  float shared_scale = 1;
  bool weighs = true;  // otherwise every weight counts as 1

  Cost cost() const { return {static_cast<double>(values.bytes() + 2 * out.bytes()), 0}; }
};

// Whether a kernel can write this op's `out`. Besides what a `Gemm` may write, some can quantise
// a gate's result by groups, under block scales.
bool can_fuse(const ExpertGemm& op, Stream& stream);
bool can_fuse_cuda(const ExpertGemm& op, CudaStream& stream);

// Throws `InvalidArgument` for a rule that no op can follow.
void validate(const RouterRule& rule, bool has_bias);
void validate(const RouteTokens& op);
void validate(const WeighInputs& op);
void validate(const ExpertGemm& op);
void validate(const CombineExperts& op);

void run_cpu(const RouteTokens& op, ThreadPool& pool);
void run_cuda(const RouteTokens& op, CudaStream& stream);
void run_cpu(const WeighInputs& op, ThreadPool& pool);
void run_cuda(const WeighInputs& op, CudaStream& stream);
void run_cpu(const ExpertGemm& op, ThreadPool& pool);
void run_cuda(const ExpertGemm& op, CudaStream& stream);
void run_cpu(const CombineExperts& op, ThreadPool& pool);
void run_cuda(const CombineExperts& op, CudaStream& stream);

}  // namespace tokenmill
