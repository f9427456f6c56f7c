// tokenmill._core: the engine for Python. Every call into the engine releases the GIL, because the
// engine's thread takes it to run logits processors and drafters.

#include <cxxabi.h>
#include <pybind11/pybind11.h>
#include <unistd.h>

#include <cstring>
#include <memory>
#include <utility>

#include "engine/validation.h"
#include "from_python.h"
#include "grammar.h"
#include "models/model_sizes.h"
#include "models/registry.h"
#include "models/spec_file/option_rows.h"
#include "tensors.h"
#include "to_python.h"
#include "tokenmill/engine.h"
#include "tokenmill/image_encoder.h"
#include "word_cache.h"

namespace tokenmill::bindings {
namespace {

// An interpreter that is exiting ends any other thread that asks for the GIL, by unwinding it.
// Destructors would then touch Python without the GIL, so the thread rests here until the process
// ends. `call` itself must own no Python object.
template <class Call>
auto unless_exiting(Call call) {
  try {
    return call();
  } catch (const abi::__forced_unwind&) {
    for (;;) pause();
  }
}

py::object call_python(const py::object& function, const py::tuple& arguments) {
  PyObject* result =
      unless_exiting([&] { return PyObject_CallObject(function.ptr(), arguments.ptr()); });
  if (result == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

template <class Call>
void without_gil(Call call) {
  std::exception_ptr error;
  PyThreadState* state = PyEval_SaveThread();
  try {
    call();
  } catch (...) {
    error = std::current_exception();
  }
  unless_exiting([&] { PyEval_RestoreThread(state); });
  if (error) std::rethrow_exception(error);
}

std::string describe(const py::error_already_set& error) {
  return std::string(py::str(error.type().attr("__name__"))) + ": " +
         std::string(py::str(error.value()));
}

// Python edits copies of the logits, so an array that it keeps stays valid.
void run_processor(const py::object& process, std::span<const LogitsView> views, bool batched) {
  const auto gil = unless_exiting([] { return py::gil_scoped_acquire(); });
  try {
    const py::list rows = to_list(views, [](const LogitsView& view) {
      return py::make_tuple(view.request, to_tokens(view.tokens), to_buffer(view.logits),
                            view.choice);
    });
    call_python(process, py::make_tuple(rows, batched));
    for (std::size_t i = 0; i < views.size(); ++i) {
      const py::object edited = rows[i].cast<py::tuple>()[2];
      std::memcpy(views[i].logits.data(), PyByteArray_AsString(edited.ptr()),
                  views[i].logits.size_bytes());
    }
  } catch (const py::error_already_set& error) {
    throw Error(describe(error));
  }
}

bool ask_may_end_thinking(const py::object& ask, const LogitsView& view,
                          std::span<const Token> news) {
  const auto gil = unless_exiting([] { return py::gil_scoped_acquire(); });
  try {
    return call_python(ask, py::make_tuple(view.request, view.choice, to_tokens(news)))
        .cast<bool>();
  } catch (const py::error_already_set& error) {
    throw Error(describe(error));
  }
}

std::vector<Token> ask_beam_endings(const py::object& ask, RequestId request,
                                    std::span<const Token> output) {
  const auto gil = unless_exiting([] { return py::gil_scoped_acquire(); });
  try {
    const py::buffer endings = call_python(ask, py::make_tuple(request, to_tokens(output)));
    const py::buffer_info view = endings.request();
    const auto* first = static_cast<const Token*>(view.ptr);
    return {first, first + view.size * view.itemsize / sizeof(Token)};
  } catch (const py::error_already_set& error) {
    throw Error(describe(error));
  }
}

void run_drafter(const py::object& draft, std::span<DraftView> views) {
  const auto gil = unless_exiting([] { return py::gil_scoped_acquire(); });
  try {
    const py::list rows = to_list(views, [](const DraftView& view) {
      return py::make_tuple(view.request, view.choice, to_tokens(view.tokens), view.max_drafts);
    });
    const py::list drafts = call_python(draft, py::make_tuple(rows));
    for (std::size_t i = 0; i < views.size(); ++i) {
      views[i].drafts = drafts[i].cast<std::vector<Token>>();
    }
  } catch (const py::error_already_set& error) {
    throw Error(describe(error));
  }
}

class PythonEngine {
 public:
  PythonEngine(const py::dict& settings, py::object process, py::object draft,
               py::object may_end_thinking, py::object beam_endings)
      : process_(std::move(process)),
        draft_(std::move(draft)),
        may_end_thinking_(std::move(may_end_thinking)),
        beam_endings_(std::move(beam_endings)) {
    auto config = read_fields<EngineConfig>(settings, "the config");
    if (settings["batched_logits_processor"].cast<bool>()) {
      config.batched_logits_processor = [this](std::span<const LogitsView> views) {
        run_processor(process_, views, true);
      };
    }
    if (config.speculation.method == DraftMethod::kUser) {
      config.speculation.drafter = [this](std::span<DraftView> views) {
        run_drafter(draft_, views);
      };
    }
    without_gil([&] { engine_ = std::make_unique<Engine>(config); });
  }
  PythonEngine(const PythonEngine&) = delete;
  PythonEngine& operator=(const PythonEngine&) = delete;

  ~PythonEngine() {
    if (forked()) {  // There is no thread to join, and the device is the parent's.
      [[maybe_unused]] const Engine* abandoned = engine_.release();
      return;
    }
    PyThreadState* state = PyEval_SaveThread();
    engine_.reset();
    unless_exiting([&] { PyEval_RestoreThread(state); });
  }

  py::object info() const { return to_info(engine().info()); }

  // The ids go into a list of the caller's, where a KeyboardInterrupt on return cannot lose them.
  void submit(const py::list& prompts, const py::list& settings, py::list& ids) {
    std::vector<Request> requests;
    requests.reserve(prompts.size());
    py::object shared_by;  // Neighbours usually have the same settings, which are read once.
    Request shared;
    for (std::size_t i = 0; i < prompts.size(); ++i) {
      try {
        if (const py::object entry = settings[i]; !entry.is(shared_by)) {
          shared = read_request(entry);
          shared_by = entry;
        }
        requests.emplace_back(shared).prompt = read_prompt(prompts[i].cast<py::list>());
      } catch (const InvalidArgument& error) {
        throw InvalidArgument("request " + std::to_string(i) + ": " + error.what());
      }
    }
    std::vector<RequestId> accepted;
    without_gil([&] { accepted = engine().submit(std::move(requests)); });
    for (const RequestId id : accepted) ids.append(id);
  }

  py::list await_responses() {
    std::vector<Response> responses;
    without_gil([&] { responses = engine().await_responses(); });
    return to_list(responses, to_response);
  }

  void cancel(const std::vector<RequestId>& requests, std::optional<int> choice) {
    without_gil([&] {
      for (const RequestId request : requests) engine().cancel(request, choice);
    });
  }

  void load_adapter(const py::dict& settings) {
    const auto adapter = read_fields<AdapterRef>(settings, "an adapter");
    without_gil([&] { engine().load_adapter(adapter); });
  }

  py::tuple inspect_adapter(const py::dict& settings) const {
    const auto adapter = read_fields<AdapterRef>(settings, "an adapter");
    AdapterSummary summary;
    without_gil([&] { summary = engine().inspect_adapter(adapter); });
    return py::make_tuple(py::bytes(summary.path), summary.vocab_size);
  }

  void unload_adapter(AdapterId id) {
    without_gil([&] { engine().unload_adapter(id); });
  }

  py::list adapters() const {
    std::vector<AdapterStatus> known;
    without_gil([&] { known = engine().adapters(); });
    return to_list(known, to_adapter_status);
  }

  void update_weights(const std::vector<std::pair<std::string, py::object>>& named, bool more) {
    std::optional<BorrowedTensors> borrowed;
    try {
      borrowed.emplace(named);
    } catch (const std::exception&) {  // the engine does not learn which tensors stay old
      call<&Engine::abandon_update>();
      throw;
    }
    without_gil([&] { engine().update_weights(borrowed->tensors(), more); });
  }

  void sleep(bool kv_cache, const std::string& weights) {
    using enum WeightsInSleep;
    const std::map<std::string, WeightsInSleep> names{
        {"stay", kStay}, {"host", kHost}, {"discard", kDiscard}};
    require(names.contains(weights), "weights cannot be {}; use stay, host or discard", weights);
    without_gil([&] { engine().sleep({kv_cache, names.at(weights)}); });
  }

  void wake_up(bool kv_cache, bool weights) {
    without_gil([&] { engine().wake_up({kv_cache, weights}); });
  }

  void pause(bool cancel, bool hold) {
    without_gil([&] { engine().pause({cancel, hold}); });
  }

  py::dict readiness() const {
    using namespace py::literals;
    Readiness now;
    without_gil([&] { now = engine().readiness(); });
    return py::dict("kv_cache_asleep"_a = now.kv_cache_asleep,
                    "weights_asleep"_a = now.weights_asleep, "updating"_a = now.updating,
                    "paused"_a = now.paused, "missing_tensors"_a = now.missing_tensors,
                    "first_missing"_a = now.first_missing,
                    "weights_version"_a = now.weights_version, "ready"_a = now.ready());
  }

  py::object statistics() const {
    Statistics totals;
    without_gil([&] { totals = engine().statistics(); });
    return to_statistics(totals);
  }

  py::list take_iteration_stats(int milliseconds) {
    std::vector<IterationStats> steps;
    without_gil([&] { steps = engine().take_iteration_stats(Timeout(milliseconds)); });
    return to_list(steps, to_iteration_stats);
  }

  py::list take_kv_cache_events(int milliseconds) {
    std::vector<KvCacheEvent> events;
    without_gil([&] { events = engine().take_kv_cache_events(Timeout(milliseconds)); });
    return to_list(events, to_event);
  }

  py::list take_kernel_times() {
    std::vector<KernelTime> times;
    without_gil([&] { times = engine().take_kernel_times(); });
    return to_list(times, to_kernel_time);
  }

  template <void (Engine::*kMethod)()>
  void call() {
    without_gil([&] { (engine().*kMethod)(); });
  }

  bool shutdown(int milliseconds) {
    bool stopped = true;
    if (!forked()) without_gil([&] { stopped = engine_->shutdown(Timeout(milliseconds)); });
    return stopped;
  }

 private:
  bool forked() const { return getpid() != process_id_; }

  Engine& engine() const {
    if (forked()) {
      throw EngineStopped("an LLM does not survive fork(): create it in the process that uses it");
    }
    return *engine_;
  }

  Request read_request(const py::object& settings) {
    auto request = read_fields<Request>(settings, "a request");
    if (settings["logits_processor"].cast<bool>()) {
      request.logits_processor = [this](const LogitsView& view) {
        run_processor(process_, {&view, 1}, false);
      };
    }
    if (settings["may_end_thinking"].cast<bool>()) {
      request.may_end_thinking = [this](const LogitsView& view, std::span<const Token> news) {
        return ask_may_end_thinking(may_end_thinking_, view, news);
      };
    }
    if (request.beam_search && settings["beam_endings"].cast<bool>()) {
      request.beam_endings = [this](RequestId id, std::span<const Token> output) {
        return ask_beam_endings(beam_endings_, id, output);
      };
    }
    std::shared_ptr<Grammar> grammar;
    read_into(grammar, settings["make_constraint"], "the grammar");
    if (grammar) request.make_constraint = [grammar] { return grammar->clone(); };
    return request;
  }

  // The only Python objects that the engine reaches, so it never needs the GIL to drop a request.
  py::object process_;
  py::object draft_;
  py::object may_end_thinking_;
  py::object beam_endings_;
  pid_t process_id_ = getpid();
  std::unique_ptr<Engine> engine_;
};

void set_python_error(const char* module, const char* type, const Error& error) {
  PyErr_SetObject(py::module_::import(module).attr(type).ptr(), to_text(error.what()).ptr());
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): pybind11 fixes the signature.
void translate_error(std::exception_ptr thrown) {
  try {
    if (thrown) std::rethrow_exception(thrown);
  } catch (const InvalidArgument& error) {
    set_python_error("builtins", "ValueError", error);
  } catch (const CheckpointError& error) {
    set_python_error("tokenmill.errors", "CheckpointError", error);
  } catch (const OutOfMemory& error) {
    set_python_error("tokenmill.errors", "OutOfMemoryError", error);
  } catch (const QueueFull& error) {
    set_python_error("tokenmill.errors", "QueueFullError", error);
  } catch (const DeviceError& error) {
    set_python_error("tokenmill.errors", "DeviceError", error);
  } catch (const EngineNotReady& error) {
    set_python_error("tokenmill.errors", "EngineNotReadyError", error);
  } catch (const EngineStopped& error) {
    set_python_error("tokenmill.errors", "EngineStoppedError", error);
  } catch (const Error& error) {
    set_python_error("tokenmill.errors", "Error", error);
  }
}

void define_parallel(py::module_& module) {
  py::class_<Rendezvous, std::shared_ptr<Rendezvous>>(module, "Rendezvous", py::module_local())
      .def(py::init<const std::string&>())
      .def("ticket", &Rendezvous::ticket)
      .def("cancel", &Rendezvous::cancel);
  const auto checker = [](void (*check)(const EngineConfig&)) {
    return [check](const py::dict& settings) {
      auto config = read_fields<EngineConfig>(settings, "the config");
      if (config.speculation.method == DraftMethod::kUser) config.speculation.drafter = [](auto) {};
      without_gil([&] { check(config); });
    };
  };
  module.def("check_settings", checker(static_cast<void (*)(const EngineConfig&)>(validate)));
  module.def("check_config", checker(check_config));
  module.def("check_model", checker(check_model));
  module.def("model_sizes", [](const py::dict& settings) {
    const ModelSizes sizes = read_model_sizes(read_fields<EngineConfig>(settings, "the config"));
    return py::make_tuple(sizes.vocab_size, sizes.experts, sizes.experts_per_token);
  });
  module.def("encoder_info", [](const py::dict& settings) {
    return to_encoder_info(encoder_info(read_fields<EngineConfig>(settings, "the config")));
  });
  module.def("serve_rank", [](const std::string& ticket, int rank, std::optional<int> gpu) {
    without_gil([&] { serve_rank(ticket, rank, gpu); });
  });
  module.def("serve_launched_rank", [] { without_gil(serve_launched_rank); });
  module.def("gpu_ids", gpu_ids);
  module.def("cpu_cores", cpu_cores);
}

void define_image_encoder(py::module_& module) {
  py::class_<ImageEncoder>(module, "ImageEncoder", py::module_local())
      .def(py::init([](const py::dict& settings) {
        const auto config = read_fields<EngineConfig>(settings, "the config");
        std::unique_ptr<ImageEncoder> encoder;
        without_gil([&] { encoder = std::make_unique<ImageEncoder>(config); });
        return encoder;
      }))
      .def("info", [](const ImageEncoder& encoder) { return to_tower_info(encoder.info()); })
      .def("encode", [](ImageEncoder& encoder, const SegmentContent& image) {
        std::vector<float> features;
        without_gil([&] { features = encoder.encode(image); });
        return to_buffer(features);
      });
}

void define_module(py::module_& module) {
  py::register_local_exception_translator(translate_error);
  module.attr("VERSION") = version();
  py::dict rows;
  const EngineConfig config;
  const Request request;
  add_rows(rows, "", &config);
  add_rows(rows, "", &request);
  module.attr("ROWS") = rows;
  module.attr("FAMILIES") = to_list(model_families(), [](const ModelFamily& family) {
    return py::make_tuple(family.model_type, family.architecture, family.models);
  });
  module.attr("TOWERS") = std::vector<std::pair<const char*, const char*>>{
#define TOWER(type, function, name) {type, name},
#include "models/towers/registry.inc"
#undef TOWER
  };
  module.def("spec_file_options", [] {
    require_complete_spec_file_options();
    return to_list(spec_file_options(), [](const OptionRow& row) {
      return py::make_tuple(row.table, row.name, row.type, row.meaning, row.tables);
    });
  });
  module.attr("RUNNING") = static_cast<int>(FinishReason::kNone);
  module.attr("END_TOKEN") = static_cast<int>(FinishReason::kEndToken);
  module.attr("STOP_TOKEN") = static_cast<int>(FinishReason::kStopToken);
  module.attr("STOP_SEQUENCE") = static_cast<int>(FinishReason::kStopSequence);
  module.attr("LENGTH") = static_cast<int>(FinishReason::kLength);
  module.attr("CANCELLED") = static_cast<int>(FinishReason::kCancelled);
  module.def("set_log_level", [](int level) { set_log_level(static_cast<LogLevel>(level)); });
  define_parallel(module);
  define_image_encoder(module);
  py::class_<Spellings, std::shared_ptr<Spellings>>(module, "Spellings", py::module_local())
      .def(py::init<std::vector<std::string>>());
  py::class_<WordCache>(module, "WordCache", py::module_local())
      .def(py::init<>())
      .def("add", &WordCache::add)
      .def("look_up", &WordCache::look_up);
  py::class_<Grammar, std::shared_ptr<Grammar>>(module, "Grammar", py::module_local())
      .def(py::init([](const py::int_& library, const py::int_& matcher) {
        return std::make_shared<Grammar>(PyLong_AsVoidPtr(library.ptr()),
                                         PyLong_AsVoidPtr(matcher.ptr()));
      }))
      .def("keep_unique",
           [](Grammar& grammar, const py::list& described, std::shared_ptr<Spellings> spellings) {
             auto places = std::make_shared<std::vector<JsonPlace>>();
             for (const py::handle one : described) {
               using Keys = decltype(JsonPlace::by_key);
               const auto [items, keys, by_key, other_key, by_index, later_index] =
                   one.cast<std::tuple<bool, bool, Keys, int, std::vector<int>, int>>();
               places->push_back({items, keys, by_key, other_key, by_index, later_index});
             }
             grammar.keep_unique(UniqueItems(std::move(places), std::move(spellings)));
           });
  py::class_<AdapterWeights, std::shared_ptr<AdapterWeights>>(module, "AdapterWeights",
                                                              py::module_local())
      .def(py::init(&read_adapter_weights));
  py::class_<SegmentContent, std::shared_ptr<SegmentContent>>(module, "SegmentContent",
                                                              py::module_local())
      .def(py::init(&read_segment_content), py::arg("kind"), py::arg("values"),
           py::arg("grid") = py::make_tuple(1, 0, 0), py::arg("frame_step") = 1.0,
           py::arg("digest") = py::bytes())
      .def_static("of_pixels", &read_pixels, py::arg("pictures"), py::arg("scale"),
                  py::arg("shift"), py::arg("grid"), py::arg("frame_step") = 1.0,
                  py::arg("digest") = py::bytes());
  py::class_<PythonEngine>(module, "Engine", py::module_local())
      .def(py::init<const py::dict&, py::object, py::object, py::object, py::object>())
      .def("info", &PythonEngine::info)
      .def("submit", &PythonEngine::submit)
      .def("await_responses", &PythonEngine::await_responses)
      .def("cancel", &PythonEngine::cancel)
      .def("load_adapter", &PythonEngine::load_adapter)
      .def("inspect_adapter", &PythonEngine::inspect_adapter)
      .def("unload_adapter", &PythonEngine::unload_adapter)
      .def("adapters", &PythonEngine::adapters)
      .def("statistics", &PythonEngine::statistics)
      .def("take_iteration_stats", &PythonEngine::take_iteration_stats)
      .def("take_kv_cache_events", &PythonEngine::take_kv_cache_events)
      .def("take_kernel_times", &PythonEngine::take_kernel_times)
      .def("update_weights", &PythonEngine::update_weights)
      .def("abandon_update", &PythonEngine::call<&Engine::abandon_update>)
      .def("sleep", &PythonEngine::sleep)
      .def("wake_up", &PythonEngine::wake_up)
      .def("reset_prefix_cache", &PythonEngine::call<&Engine::reset_prefix_cache>)
      .def("pause", &PythonEngine::pause)
      .def("resume", &PythonEngine::call<&Engine::resume>)
      .def("readiness", &PythonEngine::readiness)
      .def("audit", &PythonEngine::call<&Engine::audit>)
      .def("shutdown", &PythonEngine::shutdown);
}

}  // namespace
}  // namespace tokenmill::bindings

PYBIND11_MODULE(_core, module) { tokenmill::bindings::define_module(module); }
