#include "device/pinning.h"

#include <dlfcn.h>

#include "base/log.h"

namespace tokenmill {
namespace {

// The few parts of NVML's binary interface that are used. Its library comes with the driver, and
// its header may be absent.
constexpr int kNvmlSuccess = 0;
constexpr int kNvmlNotSupported = 3;
constexpr int kNvmlFunctionNotFound = 13;
constexpr unsigned kNvmlFeatureEnabled = 1;
constexpr unsigned kNvmlProtectedPcie = 1;

struct NvmlConfidentialSettings {
  unsigned version = 1U << 24 | sizeof(NvmlConfidentialSettings);
  unsigned environment = 0;
  unsigned feature = 0;
  unsigned developer_tools_mode = 0;
  unsigned multi_gpu_mode = 0;
};

struct NvmlConfidentialState {
  unsigned environment = 0;
  unsigned feature = 0;
  unsigned developer_tools_mode = 0;
};

template <class... Args>
int call_nvml(void* library, const char* name, Args... args) {
  const auto function = reinterpret_cast<int (*)(Args...)>(dlsym(library, name));
  return function != nullptr ? function(args...) : kNvmlFunctionNotFound;
}

// Sets `on` and gives NVML's status.
int ask_nvml(void* library, bool& on) {
  NvmlConfidentialSettings settings;
  int status = call_nvml(library, "nvmlSystemGetConfComputeSettings", &settings);
  // Encrypted NVLink alone leaves copies to the host as they are.
  on = settings.feature == kNvmlFeatureEnabled || settings.multi_gpu_mode == kNvmlProtectedPcie;
  if (status == kNvmlNotSupported || status == kNvmlFunctionNotFound) {  // an older driver
    NvmlConfidentialState state;
    status = call_nvml(library, "nvmlSystemGetConfComputeState", &state);
    on = state.feature == kNvmlFeatureEnabled;
  }
  return status;
}

}  // namespace

bool confidential_compute_is_on(const char* library) {
  // Never unloaded: other parts of the process may hold NVML's threads and handlers.
  void* nvml = dlopen(library, RTLD_NOW | RTLD_LOCAL);
  if (nvml == nullptr) {
    log_line(Severity::kInfo, "assuming that confidential compute is off: cannot load {}", library);
    return false;
  }
  bool on = false;
  int status = call_nvml(nvml, "nvmlInit_v2");
  if (status == kNvmlSuccess) {
    status = ask_nvml(nvml, on);
    call_nvml(nvml, "nvmlShutdown");
  }
  if (status != kNvmlSuccess) {
    const bool unknown_here = status == kNvmlNotSupported || status == kNvmlFunctionNotFound;
    log_line(unknown_here ? Severity::kDebug : Severity::kWarning,
             "assuming that confidential compute is off: NVML gave error {}. If it is on, set "
             "TOKENMILL_NO_PINNED_MEMORY=1",
             status);
    return false;
  }
  if (on) log_line(Severity::kInfo, "confidential compute is on: no host memory will be pinned");
  return on;
}

bool should_pin_host_memory() {
  if (environment_flag("TOKENMILL_NO_PINNED_MEMORY")) return false;
  static const bool confidential = confidential_compute_is_on("libnvidia-ml.so.1");
  return !confidential;
}

}  // namespace tokenmill
