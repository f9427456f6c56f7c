// GEMMs through cuBLASLt, which is loaded on first use so that nothing else depends on it. It is
// column-major: its A is our weight, transposed, and its B is x.

#include <cublasLt.h>
#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <map>
#include <string>

#include "base/error.h"
#include "kernels/gemm/cuda/gemm_kernels.h"

namespace tokenmill {
namespace linear {
namespace {

void* open_cublaslt() {
  const std::string name = "libcublasLt.so." + std::to_string(CUBLAS_VER_MAJOR);
  if (void* library = dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL)) return library;
  const std::string reason = dlerror();  // NOLINT(concurrency-mt-unsafe): glibc's is per thread
  const std::string built_with = TOKENMILL_CUDA_LIBRARY_DIR "/" + name;
  void* library = dlopen(built_with.c_str(), RTLD_NOW | RTLD_LOCAL);
  require<DeviceError>(library != nullptr,
                       "cuBLASLt cannot be loaded ({}): install cuBLAS for CUDA {}, as "
                       "tokenmill[cuda] does for 13, or add its folder to LD_LIBRARY_PATH",
                       reason, CUBLAS_VER_MAJOR);
  return library;
}

struct CublasLt {
  void* library = open_cublaslt();

  void* find(const char* name) const {
    void* function = dlsym(library, name);
    require<DeviceError>(function != nullptr, "the cuBLASLt that was loaded has no {}", name);
    return function;
  }

// NOLINTBEGIN(bugprone-macro-parentheses): `member` is being declared
#define TM_LT_FUNCTION(member, name) \
  decltype(&(name)) member = reinterpret_cast<decltype(&(name))>(find(#name))
  // NOLINTEND(bugprone-macro-parentheses)
  TM_LT_FUNCTION(create, cublasLtCreate);
  TM_LT_FUNCTION(destroy, cublasLtDestroy);
  TM_LT_FUNCTION(describe_status, cublasLtGetStatusString);
  TM_LT_FUNCTION(init_operation, cublasLtMatmulDescInit_internal);
  TM_LT_FUNCTION(set_operation, cublasLtMatmulDescSetAttribute);
  TM_LT_FUNCTION(init_layout, cublasLtMatrixLayoutInit_internal);
  TM_LT_FUNCTION(init_preference, cublasLtMatmulPreferenceInit_internal);
  TM_LT_FUNCTION(set_preference, cublasLtMatmulPreferenceSetAttribute);
  TM_LT_FUNCTION(heuristic, cublasLtMatmulAlgoGetHeuristic);
  TM_LT_FUNCTION(matmul, cublasLtMatmul);
#undef TM_LT_FUNCTION
};

const CublasLt& cublaslt() {
  static const CublasLt functions;
  return functions;
}

void check_lt(cublasStatus_t status, const char* what) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  fail<DeviceError>("cuBLASLt failed while {}: {}", what, cublaslt().describe_status(status));
}

cudaDataType_t lt_type(DType dtype) {
  if (dtype == DType::kBF16) return CUDA_R_16BF;
  if (dtype == DType::kF16) return CUDA_R_16F;
  return dtype == DType::kFp8 ? CUDA_R_8F_E4M3 : CUDA_R_32F;
}

// The values of `cublasLtMatmulMatrixScale_t`, which toolkits before 12.9 lack.
std::int32_t lt_scale_mode(Scaling scaling) {
  if (scaling == Scaling::kRow) return 3;
  return scaling == Scaling::kGroup ? 4 : 5;
}
constexpr auto kLtWeightScaleMode = static_cast<cublasLtMatmulDescAttributes_t>(31);
constexpr auto kLtInputScaleMode = static_cast<cublasLtMatmulDescAttributes_t>(32);

// The descriptors and the algorithm for one shape.
struct LtPlan {
  cublasLtMatmulDescOpaque_t operation{};
  cublasLtMatrixLayoutOpaque_t weight{};
  cublasLtMatrixLayoutOpaque_t x{};
  cublasLtMatrixLayoutOpaque_t out{};
  cublasLtMatmulAlgo_t algorithm{};
  bool supported = false;

  template <class Value>
  cublasStatus_t set(cublasLtMatmulDescAttributes_t attribute, const Value& value) {
    return cublaslt().set_operation(&operation, attribute, &value, sizeof(Value));
  }

  void point_at(const Gemm& op) {
    const auto point = [&](cublasLtMatmulDescAttributes_t attribute, const void* pointer) {
      if (pointer != nullptr) check_lt(set(attribute, pointer), "naming scales or a bias");
    };
    point(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, op.weight.scales);
    point(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, op.x.scales);
    point(CUBLASLT_MATMUL_DESC_BIAS_POINTER, op.bias.data);
  }
};

// A stream's handle, memory and plans.
class LtState {
 public:
  static constexpr std::int64_t kWorkspaceBytes = std::int64_t{32} << 20;
  static constexpr std::int64_t kScratchFloats = std::int64_t{8} << 20;

  explicit LtState(CudaStream& stream)
      : stream_(stream.handle()),
        memory_(stream.device().allocate(kWorkspaceBytes + 4 * kScratchFloats, "cuBLASLt")) {
    check_lt(lt_.create(&handle_), "starting");
  }
  LtState(const LtState&) = delete;
  LtState& operator=(const LtState&) = delete;
  ~LtState() { lt_.destroy(handle_); }

  float* scratch() const { return reinterpret_cast<float*>(memory_.data() + kWorkspaceBytes); }

  // With `gelu`, tanh-GELU is applied to the result.
  LtPlan& plan(const Gemm& op, bool gelu = false) {
    const auto number = [](auto value) { return static_cast<std::int64_t>(value); };
    const auto [entry, added] =
        plans_.try_emplace({op.x.values.rows, op.weight.values.rows, op.x.values.cols,
                            op.x.values.stride, op.weight.values.stride, op.out.values.stride,
                            number(op.x.values.dtype), number(op.out.values.dtype),
                            number(op.x.scaling), number(op.bias.present()), number(gelu)});
    if (added) entry->second.supported = describe(op, gelu, entry->second) && choose(entry->second);
    return entry->second;
  }

  void multiply(const Gemm& op, bool gelu = false) {
    LtPlan& found = plan(op, gelu);
    found.point_at(op);
    const float one = 1;
    const float kept = op.epilogue == Epilogue::kAdd ? 1 : 0;
    void* out = op.out.values.data;
    check_lt(lt_.matmul(handle_, &found.operation, &one, op.weight.values.data, &found.weight,
                        op.x.values.data, &found.x, &kept, out, &found.out, out, &found.out,
                        &found.algorithm, memory_.data(), kWorkspaceBytes, stream_),
             "multiplying");
  }

 private:
  bool describe(const Gemm& op, bool gelu, LtPlan& plan) const {
    const auto lay_out = [&](cublasLtMatrixLayoutOpaque_t& layout, const Matrix& matrix) {
      check_lt(lt_.init_layout(&layout, sizeof(layout), lt_type(matrix.dtype), matrix.cols,
                               matrix.rows, matrix.stride),
               "describing a matrix");
    };
    lay_out(plan.weight, op.weight.values);
    lay_out(plan.x, op.x.values);
    lay_out(plan.out, op.out.values);
    const char* what = "describing a GEMM";
    check_lt(
        lt_.init_operation(&plan.operation, sizeof(plan.operation), CUBLAS_COMPUTE_32F, CUDA_R_32F),
        what);
    check_lt(plan.set(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T), what);
    if (op.bias.present()) {
      check_lt(plan.set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS), what);
      check_lt(plan.set(CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, lt_type(op.bias.dtype)), what);
    }
    if (gelu) {
      const auto epilogue =
          op.bias.present() ? CUBLASLT_EPILOGUE_GELU_BIAS : CUBLASLT_EPILOGUE_GELU;
      check_lt(plan.set(CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue), what);
    }
    if (op.x.values.dtype == DType::kFp8 && op.x.scaling != Scaling::kGroup) {
      check_lt(plan.set(CUBLASLT_MATMUL_DESC_FAST_ACCUM, std::int8_t{1}), what);
    }
    plan.point_at(op);
    if (op.x.scaling == Scaling::kNone || op.x.scaling == Scaling::kTensor) return true;
    return plan.set(kLtWeightScaleMode, lt_scale_mode(op.weight.scaling)) ==
               CUBLAS_STATUS_SUCCESS &&
           plan.set(kLtInputScaleMode, lt_scale_mode(op.x.scaling)) == CUBLAS_STATUS_SUCCESS;
  }

  bool choose(LtPlan& plan) const {
    cublasLtMatmulPreferenceOpaque_t preference{};
    const char* what = "choosing an algorithm";
    check_lt(lt_.init_preference(&preference, sizeof(preference)), what);
    const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
      check_lt(lt_.set_preference(&preference, attribute, &value, sizeof(value)), what);
    };
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, std::uint64_t{kWorkspaceBytes});
    // Partial sums stay in FP32.
    prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
           std::uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
    for (const auto attribute :
         {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
          CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
      prefer(attribute, std::uint32_t{16});
    }
    cublasLtMatmulHeuristicResult_t best{};
    int found = 0;
    const cublasStatus_t status =
        lt_.heuristic(handle_, &plan.operation, &plan.weight, &plan.x, &plan.out, &plan.out,
                      &preference, 1, &best, &found);
    plan.algorithm = best.algo;
    return status == CUBLAS_STATUS_SUCCESS && found > 0;
  }

  const CublasLt& lt_ = cublaslt();
  cudaStream_t stream_;
  Buffer memory_;
  cublasLtHandle_t handle_ = nullptr;
  std::map<std::array<std::int64_t, 11>, LtPlan> plans_;
};

// For GPUs whose cuBLASLt takes one scale per matrix: multiplies without scales into FP32, some
// rows at a time, and scales in a second pass.
bool try_scaling_afterwards(const Gemm& op, LtState& state, CudaStream& stream) {
  const std::int64_t rows = op.x.values.rows;
  const std::int64_t outputs = op.weight.values.rows;
  const std::int64_t step = LtState::kScratchFloats / outputs;
  if (step == 0) return false;
  const auto unscaled = [&](std::int64_t first) {
    const std::int64_t count = std::min(step, rows - first);
    return Gemm{.x = {op.x.values.row_range(first, count)},
                .weight = {op.weight.values},
                .out = {{state.scratch(), DType::kF32, count, outputs}}};
  };
  for (std::int64_t first = 0; first < rows; first += step) {
    if (!state.plan(unscaled(first)).supported) return false;
  }
  for (std::int64_t first = 0; first < rows; first += step) {
    const Gemm product = unscaled(first);
    state.multiply(product);
    Gemm part = op;
    part.out.values = op.out.values.row_range(first, product.x.values.rows);
    part.x.scales += scale_index(op.x, first, 0);
    run_scale_sums(part, product.out.values, stream);
  }
  return true;
}

bool is_aligned_for_lt(const void* pointer) {
  return reinterpret_cast<std::uintptr_t>(pointer) % 16 == 0;
}

}  // namespace

bool try_library_gemm(const Gemm& op, CudaStream& stream) {
  auto& state = stream.attachment<LtState>();
  const std::int64_t rows = op.x.values.rows;
  const std::int64_t outputs = op.weight.values.rows;
  if (op.x.values.dtype == DType::kFp8) {
    if (outputs * size_of(op.out.values.dtype) % 16 != 0) return false;
    if (op.bias.present() && op.bias.dtype == DType::kF32) return false;
  }
  if (op.x.scaling == Scaling::kGroup &&
      (rows % 4 != 0 || outputs % kScaleBlock != 0 || op.x.values.cols % kScaleBlock != 0)) {
    return false;
  }
  const bool row_scales = op.x.scaling == Scaling::kRow || op.weight.scaling == Scaling::kRow;
  if (row_scales && !stream.gpu().wgmma) return try_scaling_afterwards(op, state, stream);

  // Row scales are on both operands or on neither.
  Gemm matched = op;
  Operand& other = op.x.scaling == Scaling::kRow ? matched.weight : matched.x;
  const float* single = row_scales && other.scaling == Scaling::kTensor ? other.scales : nullptr;
  if (single != nullptr) {
    if (other.values.rows > LtState::kScratchFloats) return false;
    other = {other.values, Scaling::kRow, state.scratch()};
  }
  if (!is_aligned_for_lt(matched.x.scales) || !is_aligned_for_lt(matched.weight.scales) ||
      !state.plan(matched).supported) {
    return false;
  }
  if (single != nullptr) run_broadcast(single, other.scales, other.values.rows, stream);
  state.multiply(matched);
  return true;
}

bool try_library_gemm(const GemmAndActivation& op, CudaStream& stream) {
  const Gemm& gemm = op.gemm;
  auto& state = stream.attachment<LtState>();
  if (gemm.activation.kind != Activation::kGeluTanh || gemm.activation.limit > 0 ||
      gemm.x.values.dtype != gemm.out.values.dtype || !state.plan(gemm, true).supported) {
    return false;
  }
  state.multiply(gemm, true);
  return true;
}

}  // namespace linear

void require_gemm_library() { linear::cublaslt(); }

}  // namespace tokenmill
