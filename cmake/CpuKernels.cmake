# Where cuBLASLt and NCCL are looked for if the system's loader does not find them.
if(TOKENMILL_WITH_CUDA)
  set_property(SOURCE kernels/cuda/linear/library_gemm.cpp src/parallel/cuda/nccl_communicator.cpp
               APPEND PROPERTY COMPILE_DEFINITIONS
               TOKENMILL_CUDA_LIBRARY_DIR="${CUDAToolkit_LIBRARY_DIR}")
endif()
