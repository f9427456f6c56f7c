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
                        to_buffer(choice.routed_experts));
}

inline py::tuple to_response(const Response& response) {
  const RequestMetrics& metrics = response.metrics;
  return py::make_tuple(
      response.request, response.is_final, response.error ? to_text(*response.error) : py::none(),
      to_list(response.choices, to_choice), to_list(response.prompt_logprobs, to_position),
      to_buffer(response.context_logits),
      py::make_tuple(to_seconds(metrics.arrived), to_seconds(metrics.first_scheduled),
                     to_seconds(metrics.first_token), to_seconds(metrics.last_token),
                     metrics.cached_tokens, metrics.generated_tokens, metrics.generation_steps,
                     metrics.drafted_tokens, metrics.accepted_drafts));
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

inline py::object to_info(const EngineInfo& info) {
  py::dict startup;
  for (const EngineInfo::Phase& phase : info.startup) startup[phase.name.c_str()] = phase.seconds;
  const py::object ranks = to_list(info.ranks, [](const EngineInfo::Rank& rank) {
    return to_dict(
        {{"host", rank.host}, {"process", rank.process}, {"weight_bytes", rank.weight_bytes}});
  });
  return to_dict({{"architecture", info.architecture},
                  {"device", info.device},
                  {"device_name", info.device_name},
                  {"device_note", info.device_note},
                  {"dtype", info.dtype},
                  {"kv_cache_dtype", info.kv_cache_dtype},
                  {"quantization", info.quantization},
                  {"vocab_size", info.vocab_size},
                  {"max_seq_len", info.max_seq_len},
                  {"max_num_tokens", info.max_num_tokens},
                  {"attention_window", info.attention_window},
                  {"expert_layers", info.expert_layers},
                  {"experts_per_token", info.experts_per_token},
                  {"end_tokens", info.end_tokens},
                  {"steps_in_flight", info.steps_in_flight},
                  {"graphs", info.graphs},
                  {"pinned_memory", info.pinned_memory},
                  {"async_readback", info.async_readback},
                  {"weight_bytes", info.weight_bytes},
                  {"kv_cache_bytes", info.kv_cache_bytes},
                  {"kv_cache_tokens", info.kv_cache_tokens},
                  {"tensor_parallel", info.tensor_parallel},
                  {"pipeline_parallel", info.pipeline_parallel},
                  {"expert_parallel", info.expert_parallel},
                  {"ranks", ranks},
                  {"startup", py::object(std::move(startup))}});
}

inline py::object to_adapter_status(const AdapterStatus& adapter) {
  py::object status = to_dict({{"rank", adapter.rank},
                               {"bytes", adapter.bytes},
                               {"reads", adapter.reads},
                               {"uploads", adapter.uploads}});
  status["id"] = adapter.id;
  status["path"] = py::bytes(adapter.path);
  status["on_host"] = adapter.on_host;
  status["on_device"] = adapter.on_device;
  return status;
}

inline py::object to_statistics(const Statistics& totals) {
  const KvCacheStats& cache = totals.kv_cache;
  return to_dict({{"queued_requests", totals.queued_requests},
                  {"active_requests", totals.active_requests},
                  {"finished_requests", totals.finished_requests},
                  {"steps", totals.steps},
                  {"graph_steps", totals.graph_steps},
                  {"prompt_tokens", totals.prompt_tokens},
                  {"cached_tokens", totals.cached_tokens},
                  {"generated_tokens", totals.generated_tokens},
                  {"drafted_tokens", totals.drafted_tokens},
                  {"accepted_drafts", totals.accepted_drafts},
                  {"draft_checks", totals.draft_checks},
                  {"preemptions", totals.preemptions},
                  {"tokens_per_block", cache.tokens_per_block},
                  {"max_blocks", cache.max_blocks},
                  {"used_blocks", cache.used_blocks},
                  {"cached_blocks", cache.cached_blocks},
                  {"host_blocks", cache.host_blocks},
                  {"allocated_blocks", cache.allocated_blocks},
                  {"reused_blocks", cache.reused_blocks},
                  {"missed_blocks", cache.missed_blocks},
                  {"evicted_blocks", cache.evicted_blocks},
                  {"offloaded_blocks", cache.offloaded_blocks},
                  {"onboarded_blocks", cache.onboarded_blocks}});
}

inline py::object to_sequence_stats(const SequenceStats& sequence) {
  return to_dict({{"request", sequence.request},
                  {"choice", sequence.choice},
                  {"generating", sequence.generating},
                  {"step_tokens", sequence.step_tokens},
                  {"computed_tokens", sequence.computed_tokens},
                  {"generated_tokens", sequence.generated_tokens},
                  {"drafts", sequence.drafts}});
}

inline py::object to_iteration_stats(const IterationStats& step) {
  return to_dict({{"iteration", step.iteration},
                  {"finished", to_seconds(step.finished)},
                  {"seconds", step.seconds},
                  {"prompt_sequences", step.prompt_sequences},
                  {"generating_sequences", step.generating_sequences},
                  {"prompt_tokens", step.prompt_tokens},
                  {"generated_tokens", step.generated_tokens},
                  {"drafted_tokens", step.drafted_tokens},
                  {"accepted_drafts", step.accepted_drafts},
                  {"draft_checks", step.draft_checks},
                  {"totals", to_statistics(step.totals)},
                  {"requests", to_list(step.requests, to_sequence_stats)}});
}

inline py::object to_event(const KvCacheEvent& event) {
  constexpr std::array kKinds = {"created", "stored", "removed", "updated"};
  return to_dict({{"id", event.id},
                  {"kind", to_text(kKinds.at(static_cast<std::size_t>(event.kind)))},
                  {"blocks_per_level", event.blocks_per_level},
                  {"block_hash", event.block_hash},
                  {"parent_hash", event.parent_hash},
                  {"tokens", event.tokens},
                  {"level", event.level},
                  {"priority", event.priority},
                  {"old_level", event.old_level},
                  {"old_priority", event.old_priority},
                  {"snapshot", event.snapshot}});
}

inline py::object to_kernel_time(const KernelTime& kernel) {
  return to_dict({{"name", kernel.name},
                  {"calls", kernel.calls},
                  {"seconds", kernel.seconds},
                  {"bytes", kernel.bytes},
                  {"flops", kernel.flops}});
}

// A default that is a number, a switch or an enum's name; otherwise None.
template <class T>
py::object to_default(const T& value) {
  if constexpr (std::is_enum_v<T>) {
    for (const auto& [name, named] : names_of(value)) {
      if (named == value) return py::str(name);
    }
  }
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
