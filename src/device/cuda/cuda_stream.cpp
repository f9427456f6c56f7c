#include "device/cuda/cuda_stream.h"

#include "base/error.h"

namespace tokenmill {
namespace {

struct CudaEvent final : Event {
  explicit CudaEvent(bool timed) {
    check_cuda(cudaEventCreateWithFlags(&handle, timed ? cudaEventDefault : cudaEventDisableTiming),
               "creating an event");
  }
  ~CudaEvent() override { cudaEventDestroy(handle); }

  bool reached() override {
    const cudaError_t status = cudaEventQuery(handle);
    if (status == cudaErrorNotReady) return false;
    check_cuda(status, "running queued work");
    return true;
  }
  void synchronize() override { check_cuda(cudaEventSynchronize(handle), "running queued work"); }
  double seconds_since(const Event& earlier) const override {
    float milliseconds = 0;
    check_cuda(
        cudaEventElapsedTime(&milliseconds, static_cast<const CudaEvent&>(earlier).handle, handle),
        "timing an event");
    return milliseconds / 1e3;
  }

  cudaEvent_t handle = nullptr;
};

struct CudaGraph final : Graph {
  ~CudaGraph() override {
    if (handle != nullptr) cudaGraphExecDestroy(handle);
  }
  cudaGraphExec_t handle = nullptr;
};

}  // namespace

void check_cuda(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch check would report it again
  fail<DeviceError>("CUDA failed while {}: {}", what, cudaGetErrorString(status));
}

void* find_driver_function(const char* name) {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  check_cuda(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault), name);
#else
  check_cuda(cudaGetDriverEntryPoint(name, &function, cudaEnableDefault), name);
#endif
  require<DeviceError>(function != nullptr, "the NVIDIA driver has no {}", name);
  return function;
}

std::unique_ptr<Event> make_cuda_event(bool timed) { return std::make_unique<CudaEvent>(timed); }

CudaStream::CudaStream(Device& device, bool deterministic)
    : Stream(DeviceKind::kCuda), device_(device), deterministic_(deterministic) {
  check_cuda(cudaStreamCreateWithFlags(&handle_, cudaStreamNonBlocking), "creating a stream");
}

CudaStream::~CudaStream() {
  cudaStreamSynchronize(handle_);
  attachments_.clear();
  cudaStreamDestroy(handle_);
}

void CudaStream::copy(void* destination, const void* source, std::int64_t bytes) {
  if (bytes == 0) return;
  check_cuda(cudaMemcpyAsync(destination, source, bytes, cudaMemcpyDefault, handle_), "copying");
}

void CudaStream::fill(void* destination, std::uint8_t value, std::int64_t bytes) {
  if (bytes > 0) check_cuda(cudaMemsetAsync(destination, value, bytes, handle_), "filling memory");
}

void CudaStream::record(Event& event) {
  check_cuda(cudaEventRecord(static_cast<CudaEvent&>(event).handle, handle_), "recording an event");
}

void CudaStream::wait(Event& event) {
  check_cuda(cudaStreamWaitEvent(handle_, static_cast<CudaEvent&>(event).handle),
             "ordering streams");
}

void CudaStream::synchronize() {
  check_cuda(cudaStreamSynchronize(handle_), "running queued work");
}

std::unique_ptr<Graph> CudaStream::capture(const std::function<void()>& body) {
  // Relaxed, so that attachments and other threads of the process may allocate meanwhile.
  check_cuda(cudaStreamBeginCapture(handle_, cudaStreamCaptureModeRelaxed), "starting a capture");
  cudaGraph_t recorded = nullptr;
  try {
    body();
  } catch (...) {
    if (cudaStreamEndCapture(handle_, &recorded) == cudaSuccess) cudaGraphDestroy(recorded);
    throw;
  }
  check_cuda(cudaStreamEndCapture(handle_, &recorded), "capturing a graph");
  auto graph = std::make_unique<CudaGraph>();
  const cudaError_t status = cudaGraphInstantiateWithFlags(&graph->handle, recorded, 0);
  cudaGraphDestroy(recorded);
  check_cuda(status, "instantiating a graph");
  return graph;
}

void CudaStream::replay(const Graph& graph) {
  check_cuda(cudaGraphLaunch(static_cast<const CudaGraph&>(graph).handle, handle_),
             "launching a graph");
}

}  // namespace tokenmill
