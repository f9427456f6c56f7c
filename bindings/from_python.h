#pragma once

// Python dictionaries to the engine's structs. Keys are the members' names; an absent key, or None,
// leaves the member's default.

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include "tokenmill/engine.h"

namespace tokenmill::bindings {

namespace py = pybind11;

class Fields {
 public:
  explicit Fields(py::handle dictionary) : dictionary_(dictionary) {}

  // Null if there is none.
  py::handle find(const char* key) const {
    PyObject* value = dictionary_ ? PyDict_GetItemString(dictionary_.ptr(), key) : nullptr;
    return value == Py_None ? nullptr : value;
  }

  Fields section(const char* key) const { return Fields(find(key)); }

  template <class T>
  void read(const char* key, T& member) const {
    const py::handle value = find(key);
    if (!value) return;
    try {
      member = value.cast<T>();
    } catch (const py::cast_error&) {
      refuse(key);
    }
  }

  // `names` follow the order of the enumerators.
  template <class Enum>
  void choose(const char* key, Enum& member, std::initializer_list<std::string_view> names) const {
    if (find(key)) member = static_cast<Enum>(position(key, names));
  }

 private:
  int position(const char* key, std::initializer_list<std::string_view> names) const {
    std::string name;
    read(key, name);
    int index = 0;
    for (const std::string_view candidate : names) {
      if (candidate == name) return index;
      ++index;
    }
    refuse(key);
  }

  [[noreturn]] void refuse(const char* key) const {
    throw InvalidArgument(std::string(key) + " cannot be " + std::string(py::repr(find(key))));
  }

  py::handle dictionary_;  // borrowed
};

inline KvCacheConfig read_kv_cache_config(const Fields& from) {
  KvCacheConfig to;
  from.read("free_memory_fraction", to.free_memory_fraction);
  from.read("max_tokens", to.max_tokens);
  from.read("max_bytes", to.max_bytes);
  from.read("tokens_per_block", to.tokens_per_block);
  from.choose("dtype", to.dtype, {"auto", "fp8"});
  from.choose("recurrent_dtype", to.recurrent_dtype, {"auto", "float32", "float16", "bfloat16"});
  from.read("block_reuse", to.block_reuse);
  from.read("partial_reuse", to.partial_reuse);
  from.read("copy_on_partial_reuse", to.copy_on_partial_reuse);
  from.read("host_cache_bytes", to.host_cache_bytes);
  from.read("offload_min_priority", to.offload_min_priority);
  from.read("max_attention_window", to.max_attention_window);
  from.read("event_buffer_size", to.event_buffer_size);
  return to;
}

// Everything but the user's drafter.
inline SpeculationConfig read_speculation_config(const Fields& from) {
  SpeculationConfig to;
  from.choose("method", to.method, {"none", "ngram", "eagle3", "mtp", "draft_model", "user"});
  from.read("max_drafts", to.max_drafts);
  from.read("schedule", to.schedule);
  from.read("model", to.model);
  from.read("eagle3_layers", to.eagle3_layers);
  const Fields ngram = from.section("ngram");
  ngram.read("max_size", to.ngram.max_size);
  ngram.read("oldest", to.ngram.oldest);
  ngram.read("shared", to.ngram.shared);
  if (from.find("relaxed")) {
    const Fields relaxed = from.section("relaxed");
    RelaxedAcceptance& rule = to.relaxed.emplace();
    relaxed.read("top_k", rule.top_k);
    relaxed.read("delta", rule.delta);
    relaxed.read("open", rule.open);
    relaxed.read("close", rule.close);
  }
  return to;
}

inline LoraConfig read_lora_config(const Fields& from) {
  LoraConfig to;
  from.read("reserve", to.reserve);
  from.read("max_rank", to.max_rank);
  from.read("modules", to.modules);
  from.read("max_device_adapters", to.max_device_adapters);
  from.read("device_memory_fraction", to.device_memory_fraction);
  from.read("max_host_adapters", to.max_host_adapters);
  from.read("host_bytes", to.host_bytes);
  return to;
}

// `tensors` maps names to C-contiguous float32 arrays.
inline std::shared_ptr<AdapterWeights> read_adapter_weights(std::string config,
                                                            const py::dict& tensors) {
  auto to = std::make_shared<AdapterWeights>();
  to->config = std::move(config);
  for (const auto& [name, array] : tensors) {
    const py::buffer_info view = array.cast<py::buffer>().request();
    const auto* values = static_cast<const float*>(view.ptr);
    to->tensors[name.cast<std::string>()] = {{view.shape.begin(), view.shape.end()},
                                             {values, values + view.size}};
  }
  return to;
}

inline AdapterRef read_adapter(const Fields& from) {
  AdapterRef to;
  std::shared_ptr<AdapterWeights> weights;
  from.read("id", to.id);
  from.read("path", to.path);
  from.read("weights", weights);
  to.weights = std::move(weights);
  return to;
}

inline EngineConfig read_engine_config(const Fields& from) {
  EngineConfig to;
  from.read("model", to.model);
  from.read("config_overrides", to.config_overrides);
  from.choose("device", to.device, {"auto", "cuda", "cpu"});
  from.choose("dtype", to.dtype, {"auto", "float32", "float16", "bfloat16"});
  from.choose("load_format", to.load_format, {"auto", "dummy"});
  from.choose("quantization", to.quantization, {"none", "fp8"});
  from.read("max_batch_size", to.max_batch_size);
  from.read("max_num_tokens", to.max_num_tokens);
  from.read("max_seq_len", to.max_seq_len);
  from.read("max_input_len", to.max_input_len);
  from.read("fail_if_sequence_does_not_fit", to.fail_if_sequence_does_not_fit);
  from.read("chunked_prefill", to.chunked_prefill);
  from.read("steps_in_flight", to.steps_in_flight);
  from.read("stream_interval", to.stream_interval);
  from.read("cpu_threads", to.cpu_threads);
  from.read("deterministic", to.deterministic);
  from.read("force_async_readback", to.force_async_readback);
  from.read("iteration_stats_size", to.iteration_stats_size);
  from.read("request_stats", to.request_stats);
  from.read("profile_kernels", to.profile_kernels);
  from.read("replayed_routes", to.replayed_routes);
  to.kv_cache = read_kv_cache_config(from.section("kv_cache"));
  to.speculation = read_speculation_config(from.section("speculation"));
  to.lora = read_lora_config(from.section("lora"));

  const Fields parallel = from.section("parallel");
  parallel.read("tensor", to.parallel.tensor);
  parallel.read("pipeline", to.parallel.pipeline);
  parallel.read("experts", to.parallel.experts);
  parallel.read("gpus_per_node", to.parallel.gpus_per_node);
  parallel.read("rank_command", to.parallel.rank_command);
  parallel.read("rendezvous", to.parallel.rendezvous);

  const Fields scheduler = from.section("scheduler");
  scheduler.choose("capacity", to.scheduler.capacity,
                   {"GUARANTEED_NO_EVICT", "MAX_UTILIZATION", "STATIC_BATCH"});
  scheduler.choose("chunking", to.scheduler.chunking,
                   {"FIRST_COME_FIRST_SERVED", "EQUAL_PROGRESS", "FORCE_CHUNK"});
  scheduler.choose("queue", to.scheduler.queue, {"fcfs", "priority"});
  scheduler.read("max_queued_requests", to.scheduler.max_queued_requests);

  const Fields graphs = from.section("graphs");
  graphs.read("enabled", to.graphs.enabled);
  graphs.read("padding", to.graphs.padding);
  graphs.read("max_tokens", to.graphs.max_tokens);
  graphs.read("sizes", to.graphs.sizes);
  return to;
}

inline SamplingParams read_sampling(const Fields& from) {
  SamplingParams to;
  from.read("temperature", to.temperature);
  from.read("top_k", to.top_k);
  from.read("top_p", to.top_p);
  from.read("min_p", to.min_p);
  from.read("top_p_decay", to.top_p_decay);
  from.read("top_p_min", to.top_p_min);
  from.read("top_p_reset_token", to.top_p_reset_token);
  from.read("seed", to.seed);
  from.read("repetition_penalty", to.repetition_penalty);
  from.read("presence_penalty", to.presence_penalty);
  from.read("frequency_penalty", to.frequency_penalty);
  from.read("prompt_ignore_length", to.prompt_ignore_length);
  from.read("no_repeat_ngram_size", to.no_repeat_ngram_size);
  from.read("bad_sequences", to.bad_sequences);
  from.read("bias", to.bias);
  return to;
}

inline Retention read_retention(const Fields& from) {
  Retention to;
  std::optional<std::int64_t> milliseconds;
  from.read("priority", to.priority);
  from.read("duration", milliseconds);
  if (milliseconds) to.duration = std::chrono::milliseconds(*milliseconds);
  return to;
}

inline CacheParams read_cache_params(const Fields& from) {
  CacheParams to;
  from.read("salt", to.salt);
  to.output_retention = read_retention(from.section("output_retention"));
  if (const py::handle ranges = from.find("prompt_retention")) {
    for (const py::handle entry : ranges) {
      const Fields range(entry);
      RetentionRange& added = to.prompt_retention.emplace_back();
      range.read("begin", added.begin);
      range.read("end", added.end);
      added.retention = read_retention(range);
    }
  }
  return to;
}

// Everything but the prompt and the callbacks.
inline Request read_request_settings(const Fields& from) {
  Request to;
  to.sampling = read_sampling(from.section("sampling"));
  to.cache = read_cache_params(from.section("cache"));
  if (from.find("thinking_budget")) {
    const Fields thinking = from.section("thinking_budget");
    ThinkingBudget& budget = to.sampling.thinking_budget.emplace();
    thinking.read("tokens", budget.tokens);
    thinking.read("open", budget.open);
    thinking.read("close", budget.close);
    thinking.read("starts_open", budget.starts_open);
  }
  if (from.find("adapter")) to.adapter = read_adapter(from.section("adapter"));
  from.read("n", to.n);
  from.read("best_of", to.best_of);
  from.read("priority", to.priority);
  from.read("use_batched_logits_processor", to.use_batched_logits_processor);

  const Fields stop = from.section("stop");
  stop.read("max_tokens", to.stop.max_tokens);
  stop.read("min_tokens", to.stop.min_tokens);
  stop.read("ignore_eos", to.stop.ignore_eos);
  stop.read("end_tokens", to.stop.end_tokens);
  stop.read("stop_tokens", to.stop.stop_tokens);

  const Fields output = from.section("output");
  output.read("streaming", to.output.streaming);
  output.read("logprobs", to.output.logprobs);
  output.read("processed_logprobs", to.output.processed_logprobs);
  output.read("prompt_logprobs", to.output.prompt_logprobs);
  output.read("context_logits", to.output.context_logits);
  output.read("generation_logits", to.output.generation_logits);
  output.read("routed_experts", to.output.routed_experts);
  return to;
}

inline std::vector<Token> read_prompt(const py::list& prompt) {
  std::vector<Token> tokens;
  tokens.reserve(prompt.size());
  for (const py::handle item : prompt) {
    const long value = PyLong_AsLong(item.ptr());
    const bool failed = value == -1 && PyErr_Occurred() != nullptr;
    if (failed || value != static_cast<Token>(value) || PyBool_Check(item.ptr())) {
      PyErr_Clear();
      throw InvalidArgument(std::string(py::repr(item)) + " at position " +
                            std::to_string(tokens.size()) + " of the prompt is not a token id");
    }
    tokens.push_back(static_cast<Token>(value));
  }
  return tokens;
}

}  // namespace tokenmill::bindings
