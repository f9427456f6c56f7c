#include "layers/attention/projections.h"

#include <algorithm>

#include "base/error.h"

namespace tokenmill {
namespace {

// Makes dummy attention sharp enough to pick out tokens, so that context and position matter.
constexpr float kDummyQkvGain = 1.5F;

// One projection's rows, where a module stores them in equal runs.
struct StoredRuns {
  std::string module;
  Slice own;  // of the projection's rows, as if they were stored together
  std::int64_t groups;
  std::vector<LinearPart>* parts;
  std::string piece;  // see `LinearPart`

  std::int64_t run() const { return own.total / groups; }
};

std::string last_alternative(const std::string& names) {
  return names.substr(names.rfind('|') + 1);
}

Slice attention_inputs(const Scope& scope, const AttentionSpec& spec) {
  const auto norms = std::max<std::int64_t>(std::ssize(spec.input_norms), 1);
  return Slice::whole(norms * scope.context().hidden);
}

}  // namespace

QkvParts qkv_parts(const Scope& scope, const AttentionSpec& spec) {
  const AttentionShape& shape = spec.shape;
  QkvParts parts;
  std::vector<StoredRuns> stored;
  // Under names such as "qkv|q_proj" and "qkv|k_proj", adapters may have either form.
  const AttentionSpec::Names& names = spec.names;
  const bool splits = (scope / names.queries).path() == (scope / names.keys).path() &&
                      last_alternative(names.queries) != last_alternative(names.keys);
  const auto add = [&](const std::string& name, int heads, int size, int groups, auto& to) {
    stored.push_back({(scope / name).path(), scope.share_heads(heads, size), groups, &to,
                      splits ? (scope / last_alternative(name)).path() : ""});
  };
  const int groups = spec.qkv_groups;
  const bool gates = spec.gate_in_queries();
  add(spec.names.queries, shape.heads, shape.head_dim, gates ? shape.heads : groups, parts.queries);
  if (gates) add(spec.names.queries, shape.heads, shape.head_dim, shape.heads, parts.gates);
  if (!spec.kv_from) add(spec.names.keys, shape.kv_heads, shape.head_dim, groups, parts.keys);
  if (!spec.kv_from && !spec.values_from_keys) {
    add(spec.names.values, shape.kv_heads, spec.value_size(), groups, parts.values);
  }
  if (spec.values_first) std::swap(stored[1], stored[2]);

  for (const StoredRuns& rows : stored) {
    std::int64_t offset = 0;  // within a group
    std::int64_t group_rows = 0;
    for (const StoredRuns& other : stored) {
      if (&other == &rows) offset = group_rows;
      if (other.module == rows.module) group_rows += other.run();
    }
    const std::int64_t end = rows.own.first + rows.own.count;
    for (std::int64_t row = rows.own.first; row < end;) {
      const std::int64_t within = row % rows.run();
      const Slice outputs{row / rows.run() * group_rows + offset + within,
                          std::min(rows.run() - within, end - row), rows.groups * group_rows};
      rows.parts->push_back({.module = rows.module,
                             .outputs = outputs,
                             .transposed = spec.transposed,
                             .piece = rows.piece,
                             .piece_outputs = {row, outputs.count, rows.own.total}});
      row += outputs.count;
    }
  }
  return parts;
}

LinearSpec qkv_projection(const Scope& scope, const AttentionSpec& spec) {
  const QkvParts parts = qkv_parts(scope, spec);
  LinearSpec linear{
      .inputs = attention_inputs(scope, spec), .bias = spec.qkv_bias, .dummy_gain = kDummyQkvGain};
  for (const auto* some : {&parts.queries, &parts.keys, &parts.values, &parts.gates}) {
    linear.parts.insert(linear.parts.end(), some->begin(), some->end());
  }
  return linear;
}

LinearSpec gate_projection(const Scope& scope, const AttentionSpec& spec,
                           const OutputGateSpec& gate) {
  const Slice outputs = scope.share_heads(spec.shape.heads, gate.per_head ? 1 : spec.value_size());
  return {.parts = scope.linear_parts({{gate.name, outputs}}, spec.transposed),
          .inputs = attention_inputs(scope, spec),
          .keep_wide = gate.per_head};
}

LinearSpec output_projection(const Scope& scope, const AttentionSpec& spec) {
  const Slice inputs = scope.share_heads(spec.shape.heads, spec.value_size());
  require(inputs.count % 8 == 0,
          "{}: a rank's heads have {} values in all, which must be a multiple of 8", scope.path(),
          inputs.count);
  return {.parts = scope.linear_parts({{spec.names.output, Slice::whole(scope.context().hidden)}},
                                      spec.transposed),
          .inputs = inputs,
          .bias = spec.output_bias};
}

}  // namespace tokenmill
