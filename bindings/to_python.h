#pragma once

// The engine's results as plain Python values: tuples for responses, which come by the thousand,
// and dictionaries keyed by member name for the rest. python/tokenmill/_core.pyi has the shapes.

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <initializer_list>
#include <span>
#include <utility>

#include "fields/fields.h"
#include "tokenmill/engine.h"

namespace tokenmill::bindings {

namespace py = pybind11;

// A message can quote a damaged file, so it need not be UTF-8.
inline py::object to_text(std::string_view text) {
  return py::reinterpret_steal<py::object>(
      PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), "replace"));
}

// The clock of time.monotonic().
inline py::object to_seconds(std::optional<TimePoint> time) {
  if (!time) return py::none();
  return py::float_(std::chrono::duration<double>(time->time_since_epoch()).count());
}

// A copy that Python owns; None if there are no values.
template <class Values>
py::object to_buffer(const Values& values) {
  if (values.empty()) return py::none();
  return py::bytearray(reinterpret_cast<const char*>(values.data()),
                       std::span(values).size_bytes());
}

template <class Items, class Convert>
py::list to_list(const Items& items, Convert convert) {
  py::list list(items.size());
  Py_ssize_t index = 0;
  for (const auto& item : items) {
    PyList_SET_ITEM(list.ptr(), index++, convert(item).release().ptr());
  }
  return list;
}

inline py::list to_tokens(std::span<const Token> tokens) {
  return to_list(tokens, [](Token token) { return py::int_(token); });
}

// Packed, because as Python's objects they would take ten times the memory while they wait.
inline py::bytes to_position(const PositionLogprobs& position) {
  static_assert(sizeof(TokenLogprob) == 12);
  std::vector<TokenLogprob> entries = position.top;
  entries.push_back(position.chosen);
  return {reinterpret_cast<const char*>(entries.data()), std::span(entries).size_bytes()};
}

inline py::tuple to_choice(const ChoiceOutput& choice) {
  return py::make_tuple(choice.index, to_tokens(choice.tokens),
                        to_list(choice.logprobs, to_position), to_buffer(choice.logits),
                        choice.cumulative_logprob, static_cast<int>(choice.finish_reason),
                        to_buffer(choice.routed_experts), to_buffer(choice.layer_outputs));
}

inline py::tuple to_response(const Response& response) {
  const RequestMetrics& metrics = response.metrics;
  return py::make_tuple(
      response.request, response.is_final, response.error ? to_text(*response.error) : py::none(),
      to_list(response.choices, to_choice), to_list(response.prompt_logprobs, to_position),
      to_buffer(response.encoding.empty() ? response.context_logits : response.encoding),
      py::make_tuple(to_seconds(metrics.arrived), to_seconds(metrics.first_scheduled),
                     to_seconds(metrics.first_token), to_seconds(metrics.last_token),
                     metrics.cached_tokens, metrics.generated_tokens, metrics.generation_steps,
                     metrics.drafted_tokens, metrics.accepted_drafts),
      response.not_ready);
}

struct Entry {
  template <class T>
  Entry(const char* name, const T& member) : key(name), value(py::cast(member)) {}
  Entry(const char* name, py::object object) : key(name), value(std::move(object)) {}
  Entry(const char* name, py::list list) : key(name), value(std::move(list)) {}

  const char* key;
  py::object value;
};

inline py::object to_dict(std::initializer_list<Entry> entries) {
  py::dict dictionary;
  for (const Entry& entry : entries) dictionary[entry.key] = entry.value;
  return dictionary;
}

// A member of `from`, under its own name.
#define TM_ENTRY(name) Entry(#name, from.name)

template <class Enum>
py::object to_name(Enum value) {
  for (const auto& [name, named] : names_of(value)) {
    if (named == value) return py::str(name);
  }
  return py::none();
}

inline py::object to_encoder_info(const std::optional<EncoderInfo>& encoder) {
  if (!encoder) return py::none();
  const EncoderInfo& from = *encoder;
  return to_dict({TM_ENTRY(bidirectional), TM_ENTRY(classifies), TM_ENTRY(width), TM_ENTRY(labels),
                  Entry("pooling", to_list(from.pooling, to_name<Pooling>)), TM_ENTRY(pools_prompt),
                  TM_ENTRY(normalizes), TM_ENTRY(token_types), TM_ENTRY(pad_token)});
}

inline py::object to_tower_info(const std::optional<TowerInfo>& tower) {
  if (!tower) return py::none();
  const TowerInfo& from = *tower;
  return to_dict({TM_ENTRY(patch_values), TM_ENTRY(merge), TM_ENTRY(side), TM_ENTRY(max_tokens),
                  TM_ENTRY(width), TM_ENTRY(patch_side), TM_ENTRY(patch_depth)});
}

inline py::object to_info(const EngineInfo& from) {
  py::dict startup;
  for (const EngineInfo::Phase& phase : from.startup) startup[phase.name.c_str()] = phase.seconds;
  const py::object ranks = to_list(from.ranks, [](const EngineInfo::Rank& from) {
    return to_dict({TM_ENTRY(host), TM_ENTRY(process), TM_ENTRY(weight_bytes)});
  });
  return to_dict({TM_ENTRY(architecture),
                  TM_ENTRY(device),
                  TM_ENTRY(device_name),
                  TM_ENTRY(device_note),
                  TM_ENTRY(dtype),
                  TM_ENTRY(kv_cache_dtype),
                  TM_ENTRY(quantization),
                  TM_ENTRY(vocab_size),
                  TM_ENTRY(layers),
                  TM_ENTRY(residual_scale),
                  TM_ENTRY(max_seq_len),
                  TM_ENTRY(max_num_tokens),
                  TM_ENTRY(attention_window),
                  TM_ENTRY(expert_layers),
                  TM_ENTRY(experts_per_token),
                  TM_ENTRY(end_tokens),
                  TM_ENTRY(steps_in_flight),
                  TM_ENTRY(graphs),
                  TM_ENTRY(pinned_memory),
                  TM_ENTRY(async_readback),
                  TM_ENTRY(weight_bytes),
                  TM_ENTRY(kv_cache_bytes),
                  TM_ENTRY(kv_cache_tokens),
                  TM_ENTRY(tensor_parallel),
                  TM_ENTRY(pipeline_parallel),
                  TM_ENTRY(expert_parallel),
                  Entry("ranks", ranks),
                  Entry("encoder", to_encoder_info(from.encoder)),
                  TM_ENTRY(embedding_width),
                  Entry("tower", to_tower_info(from.tower)),
                  Entry("startup", py::object(std::move(startup)))});
}

inline py::object to_adapter_status(const AdapterStatus& from) {
  return to_dict({TM_ENTRY(id), TM_ENTRY(rank), TM_ENTRY(bytes), TM_ENTRY(reads), TM_ENTRY(uploads),
                  TM_ENTRY(on_host), TM_ENTRY(on_device),
                  Entry("path", py::object(py::bytes(from.path)))});
}

inline py::object to_cache_stats(const KvCacheStats& from) {
  return to_dict({TM_ENTRY(tokens_per_block), TM_ENTRY(max_blocks), TM_ENTRY(used_blocks),
                  TM_ENTRY(cached_blocks), TM_ENTRY(host_blocks), TM_ENTRY(allocated_blocks),
                  TM_ENTRY(reused_blocks), TM_ENTRY(missed_blocks), TM_ENTRY(evicted_blocks),
                  TM_ENTRY(offloaded_blocks), TM_ENTRY(onboarded_blocks)});
}

inline py::object to_statistics(const Statistics& from) {
  return to_dict({TM_ENTRY(queued_requests), TM_ENTRY(active_requests), TM_ENTRY(finished_requests),
                  TM_ENTRY(steps), TM_ENTRY(graph_steps), TM_ENTRY(prompt_tokens),
                  TM_ENTRY(cached_tokens), TM_ENTRY(generated_tokens), TM_ENTRY(drafted_tokens),
                  TM_ENTRY(accepted_drafts), TM_ENTRY(draft_checks), TM_ENTRY(preemptions),
                  TM_ENTRY(tower_runs)}) |
         to_cache_stats(from.kv_cache);
}

inline py::object to_sequence_stats(const SequenceStats& from) {
  return to_dict({TM_ENTRY(request), TM_ENTRY(choice), TM_ENTRY(generating), TM_ENTRY(step_tokens),
                  TM_ENTRY(computed_tokens), TM_ENTRY(generated_tokens), TM_ENTRY(drafts)});
}

inline py::object to_iteration_stats(const IterationStats& from) {
  return to_dict({TM_ENTRY(iteration), Entry("finished", to_seconds(from.finished)),
                  TM_ENTRY(seconds), TM_ENTRY(prompt_sequences), TM_ENTRY(generating_sequences),
                  TM_ENTRY(prompt_tokens), TM_ENTRY(generated_tokens), TM_ENTRY(drafted_tokens),
                  TM_ENTRY(accepted_drafts), TM_ENTRY(draft_checks),
                  Entry("totals", to_statistics(from.totals)),
                  Entry("requests", to_list(from.requests, to_sequence_stats))});
}

inline py::object to_event(const KvCacheEvent& from) {
  constexpr std::array kKinds = {"created", "stored", "removed", "updated"};
  return to_dict({TM_ENTRY(id),
                  Entry("kind", to_text(kKinds.at(static_cast<std::size_t>(from.kind)))),
                  TM_ENTRY(blocks_per_level), TM_ENTRY(block_hash), TM_ENTRY(parent_hash),
                  TM_ENTRY(tokens), TM_ENTRY(level), TM_ENTRY(priority), TM_ENTRY(old_level),
                  TM_ENTRY(old_priority), TM_ENTRY(snapshot)});
}

inline py::object to_kernel_time(const KernelTime& from) {
  return to_dict(
      {TM_ENTRY(name), TM_ENTRY(calls), TM_ENTRY(seconds), TM_ENTRY(bytes), TM_ENTRY(flops)});
}

// A default that is a number, a switch or an enum's name; otherwise None.
template <class T>
py::object to_default(const T& value) {
  if constexpr (std::is_enum_v<T>) return to_name(value);
  if constexpr (std::is_arithmetic_v<T>) return py::cast(value);
  return py::none();
}

inline py::tuple to_row(const char* meaning, const std::optional<Range>& range,
                        const py::object& initial) {
  if (!range) return py::make_tuple(meaning, py::none(), initial);
  return py::make_tuple(meaning, py::make_tuple(range->least, range->most, range->above), initial);
}

// The rows under `T`, by path. What is inside an optional or a list has no default.
template <class T>
void add_rows(py::dict& rows, const std::string& prefix, const T* defaults) {
  if constexpr (HasFields<T>) {
    for_each_field<T>([&](const auto& row) {
      const std::string path = prefix + std::string(row.name);
      const auto* value = defaults ? &(defaults->*row.member) : nullptr;
      rows[path.c_str()] = to_row(row.meaning, row.range, value ? to_default(*value) : py::none());
      add_rows(rows, path + ".", value);
    });
  } else if constexpr (requires { requires HasFields<typename T::value_type>; }) {
    add_rows<typename T::value_type>(rows, prefix, nullptr);
  }
}

}  // namespace tokenmill::bindings
