#include <algorithm>
#include <cmath>
#include <limits>

#include "kernels/moe/experts.h"

namespace tokenmill {
namespace {

constexpr float kRuledOut = -std::numeric_limits<float>::infinity();

void score_experts(const RouterRule& rule, const float* logits, float* scores) {
  if (rule.sigmoid) {
    for (int e = 0; e < rule.experts; ++e) scores[e] = 1 / (1 + std::exp(-logits[e]));
    return;
  }
  const float largest = *std::max_element(logits, logits + rule.experts);
  float sum = 0;
  for (int e = 0; e < rule.experts; ++e) sum += scores[e] = std::exp(logits[e] - largest);
  for (int e = 0; e < rule.experts; ++e) scores[e] /= sum;
}

float mixer_score(const RouterRule& rule, const float* logits, int own) {
  float mass = 0;
  for (int e = 0; e < rule.experts; ++e) mass += rule.mixer_term(own, logits[own], e, logits[e]);
  return 1 / mass;
}

void rule_out_groups(const RouterRule& rule, float* keys) {
  const int size = rule.experts / rule.groups;
  float merits[kMaxExpertGroups];
  for (int group = 0; group < rule.groups; ++group) {
    float best = kRuledOut;
    float second = kRuledOut;
    for (int e = group * size; e < (group + 1) * size; ++e) {
      second = std::max(second, std::min(best, keys[e]));
      best = std::max(best, keys[e]);
    }
    merits[group] = rule.group_top == 2 && size > 1 ? best + second : best;
  }
  for (int group = 0; group < rule.groups; ++group) {
    int ahead = 0;
    for (int other = 0; other < rule.groups; ++other) {
      if (merits[other] > merits[group] || (merits[other] == merits[group] && other < group)) {
        ++ahead;
      }
    }
    if (ahead >= rule.kept_groups) std::fill_n(keys + group * size, size, kRuledOut);
  }
}

void choose_experts(const RouteTokens& op, std::int64_t row) {
  const RouterRule& rule = op.rule;
  std::int32_t* chosen = op.routes.chosen + row * rule.choices;
  float* weights = op.routes.weights + row * rule.choices;
  const int cache_index = op.batch.cache_index[row];
  if (cache_index < 0) {
    std::fill_n(chosen, rule.choices, -1);
    std::fill_n(weights, rule.choices, 0.0F);
    return;
  }
  const auto bias_as = [&](RouterBias use, int expert) {
    return op.bias != nullptr && rule.bias == use ? op.bias[expert] : 0;
  };
  float logits[kMaxExperts] = {};
  float scores[kMaxExperts];
  float keys[kMaxExperts];
  for (int e = 0; e < rule.experts; ++e) {
    logits[e] = *op.logits.at<float>(row, e) * rule.logit_scale + bias_as(RouterBias::kLogits, e);
  }
  score_experts(rule, logits, scores);
  const bool grouped = rule.kept_groups < rule.groups;
  const bool by_logit = op.bias == nullptr || rule.bias == RouterBias::kLogits
                            ? !grouped
                            : rule.bias == RouterBias::kLogitChoice;
  for (int e = 0; e < rule.experts; ++e) {
    const float key = by_logit ? logits[e] + bias_as(RouterBias::kLogitChoice, e)
                               : scores[e] + bias_as(RouterBias::kScoreChoice, e);
    // NaN becomes the least number, so that even then a row's experts exist and differ.
    keys[e] = std::fmax(key, std::numeric_limits<float>::lowest());
  }
  if (grouped) rule_out_groups(rule, keys);
  float sum = 0;
  for (int i = 0; i < rule.choices; ++i) {
    chosen[i] = static_cast<int>(std::max_element(keys, keys + rule.experts) - keys);
    keys[chosen[i]] = kRuledOut;
    sum += weights[i] =
        rule.sparse_mixer ? mixer_score(rule, logits, chosen[i]) : scores[chosen[i]];
  }
  const float factor = rule.normalise ? rule.scale / (sum + rule.epsilon) : rule.scale;
  for (int i = 0; i < rule.choices; ++i) {
    weights[i] *= factor;
    if (op.expert_scales != nullptr) weights[i] *= op.expert_scales[chosen[i]];
  }
  if (op.log.present()) {
    std::int16_t* entry =
        op.log.entry<std::int16_t>(op.batch, op.batch.spans[op.batch.row_spans[row]], cache_index);
    for (int i = 0; i < rule.choices; ++i) entry[i] = static_cast<std::int16_t>(chosen[i]);
  }
  if (op.wanted != nullptr && std::count(op.wanted, op.wanted + op.wanted_count, row) == 0) {
    std::fill_n(chosen, rule.choices, -1);
  }
}

void place_pairs(const Routes& routes) {
  const auto held_expert = [&](int pair) {
    const int expert = routes.chosen[pair] - routes.first_expert;
    return expert < routes.held_experts ? expert : -1;
  };
  int next[kMaxExperts] = {};  // first each expert's count, then its next place
  for (int pair = 0; pair < routes.pairs(); ++pair) {
    if (held_expert(pair) >= 0) ++next[held_expert(pair)];
  }
  int tiles = 0;
  for (int expert = 0, places = 0; expert < routes.held_experts; ++expert) {
    const ExpertTile tile{expert, tiles, places, next[expert]};
    for (int done = 0; done < tile.places; done += routes.tile_rows()) routes.tiles[tiles++] = tile;
    next[expert] = places;
    places += tile.places;
  }
  std::fill(routes.tiles + tiles, routes.tiles + routes.most_tiles(), ExpertTile{});
  for (int pair = 0; pair < routes.pairs(); ++pair) {
    const int expert = held_expert(pair);
    routes.places[pair] = expert < 0 ? -1 : next[expert]++;
    if (expert >= 0) routes.sources[routes.places[pair]] = pair / routes.choices;
  }
}

}  // namespace

void run_cpu(const RouteTokens& op, ThreadPool& pool) {
  validate(op);
  pool.for_each(op.routes.rows, [&](std::int64_t row, int /*thread*/) { choose_experts(op, row); });
  place_pairs(op.routes);
}

}  // namespace tokenmill
