#pragma once

// How a warp chooses one row's experts.

#include <cfloat>

#include "kernels/common/cuda/warp.cuh"
#include "kernels/moe/experts.h"

namespace tokenmill::experts {

struct Choice {
  int expert;
  float weight;
};

// Lane g judges group g.
__device__ inline void rule_out_groups(const RouterRule& rule, float* keys) {
  const int lane = threadIdx.x % 32;
  const int size = rule.experts / rule.groups;
  float best = -INFINITY;
  float second = -INFINITY;
  for (int i = 0; i < size && lane < rule.groups; ++i) {
    const float key = keys[lane * size + i];
    second = fmaxf(second, fminf(best, key));
    best = fmaxf(best, key);
  }
  const float merit = rule.group_top == 2 && size > 1 ? best + second : best;
  int ahead = 0;
  for (int other = 0; other < rule.groups; ++other) {
    const float theirs = __shfl_sync(kAllLanes, merit, other);
    if (theirs > merit || (theirs == merit && other < lane)) ++ahead;
  }
  const unsigned kept = __ballot_sync(kAllLanes, ahead < rule.kept_groups);
  __syncwarp();
  for (int e = lane; e < rule.experts; e += 32) {
    if ((kept >> (e / size) & 1) == 0) keys[e] = -INFINITY;
  }
}

// Gives lane l choice l and its key. Key i of lane l is expert 32 * i + l's, or 0 if there is none.
template <int kKeys>
__device__ int take_best(unsigned (&keys)[kKeys], int choices, unsigned& own_key) {
  const int lane = threadIdx.x % 32;
  int own = 0;
#pragma unroll 1
  for (int choice = 0; choice < choices; ++choice) {
    unsigned best = 0;
#pragma unroll
    for (const unsigned key : keys) best = max(best, key);
    const unsigned winning = __reduce_max_sync(kAllLanes, best);
    int first = kMaxExperts;
#pragma unroll
    for (int i = kKeys - 1; i >= 0; --i) first = keys[i] == best ? 32 * i + lane : first;
    const int winner = __reduce_min_sync(kAllLanes, best == winning ? first : kMaxExperts);
#pragma unroll
    for (int i = 0; i < kKeys; ++i) keys[i] = winner == 32 * i + lane ? 0 : keys[i];
    if (choice == lane) {
      own = winner;
      own_key = winning;
    }
  }
  return own;
}

// The score of lane l's choice, which is expert `own` with this logit.
__device__ inline float mixer_score(const RouterRule& rule, const float* logits, int own,
                                    float logit) {
  const int lane = threadIdx.x % 32;
  float mass = 0;
#pragma unroll 1
  for (int e = 0; e < rule.experts && lane < rule.choices; ++e) {
    mass += rule.mixer_term(own, logit, e, __fmul_rn(__ldcg(logits + e), rule.logit_scale));
  }
  return 1 / mass;
}

template <int kKeys>
__device__ Choice choose_among(const RouterRule& rule, const float* logits, const float* bias,
                               float* scratch) {
  const int lane = threadIdx.x % 32;
  const auto exists = [&](int i) { return 32 * i + lane < rule.experts; };
  float values[kKeys];
  float largest = -FLT_MAX;
#pragma unroll
  for (int i = 0; i < kKeys; ++i)
    values[i] = exists(i) ? __ldcg(logits + 32 * i + lane) : -INFINITY;
  const bool shifts = bias != nullptr && rule.bias == RouterBias::kLogits;
  const bool steers = bias != nullptr && !shifts;
  const auto add_bias = [&] {
#pragma unroll
    for (int i = 0; i < kKeys; ++i) values[i] += exists(i) ? bias[32 * i + lane] : 0;
  };
#pragma unroll
  for (int i = 0; i < kKeys; ++i) values[i] = __fmul_rn(values[i], rule.logit_scale);
  if (shifts) add_bias();
  const bool grouped = 32 * kKeys <= kUsualExperts && rule.kept_groups < rule.groups;
  const bool by_logit = !steers && !grouped;  // scores are in the same order
  float mass = 1;                             // unless it cancels out
  if (!rule.sigmoid) {
#pragma unroll
    for (const float value : values) largest = fmaxf(largest, value);
    largest = from_ordered(__reduce_max_sync(kAllLanes, ordered(largest)));
    if (!by_logit || !rule.normalise || rule.epsilon > RouterRule{}.epsilon) {
      mass = 0;
#pragma unroll
      for (const float value : values) mass += expf(value - largest);
      mass = lane_sum(mass);
    }
  }
  const auto score = [&](float logit) {
    const float power = expf(rule.sigmoid ? -logit : logit - largest);
    return __fdividef(rule.sigmoid ? 1 : power, rule.sigmoid ? 1 + power : mass);
  };
  if (steers ? rule.bias == RouterBias::kScoreChoice : grouped) {
#pragma unroll
    for (int i = 0; i < kKeys; ++i) values[i] = score(values[i]);
  }
  if (steers) add_bias();
    // NaN becomes the least number, so that even then a row's experts exist and differ. Adding 0
    // makes the two zeros tie.
#pragma unroll
  for (float& value : values) value = fmaxf(value, -FLT_MAX) + 0.0F;
  if (grouped) {
#pragma unroll
    for (int i = 0; i < kKeys; ++i) scratch[32 * i + lane] = values[i];
    __syncwarp();
    rule_out_groups(rule, scratch);
#pragma unroll
    for (int i = 0; i < kKeys; ++i) values[i] = scratch[32 * i + lane];
  }
  unsigned keys[kKeys];
#pragma unroll
  for (int i = 0; i < kKeys; ++i) keys[i] = exists(i) ? ordered(values[i]) : 0;
  unsigned key = 0;
  const int own = take_best(keys, rule.choices, key);
  const float logit =
      by_logit ? from_ordered(key)
               : __fmul_rn(__ldcg(logits + own), rule.logit_scale) + (shifts ? bias[own] : 0);
  float weight = rule.sparse_mixer ? mixer_score(rule, logits, own, logit) : score(logit);
  if (lane >= rule.choices) weight = 0;
  return {own, weight * (rule.normalise ? __fdividef(rule.scale, lane_sum(weight) + rule.epsilon)
                                        : rule.scale)};
}

// Lane l ends with choice l. `scratch` is the warp's `kUsualExperts` floats of shared memory, which
// only a rule with groups uses.
template <int kMostExperts = kUsualExperts>
__device__ Choice choose(const RouterRule& rule, const float* logits, const float* bias,
                         float* scratch) {
  if (kMostExperts == kUsualExperts && rule.experts <= 128)
    return choose_among<4>(rule, logits, bias, scratch);
  return choose_among<kMostExperts / 32>(rule, logits, bias, scratch);
}

}  // namespace tokenmill::experts
