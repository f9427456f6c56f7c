# Where cuBLASLt is looked for if the system's loader does not find it.
if(TOKENMILL_WITH_CUDA)
  set_property(SOURCE kernels/cuda/linear/library_gemm.cpp APPEND PROPERTY COMPILE_DEFINITIONS
               TOKENMILL_CUDA_LIBRARY_DIR="${CUDAToolkit_LIBRARY_DIR}")
endif()
