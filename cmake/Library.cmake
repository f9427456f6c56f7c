# tokenmill_core is the whole engine as a static archive, for the tests, the benchmarks and the
# Python module.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}
     src/*.cpp kernels/*.cpp kernels/*.cu)
list(REMOVE_ITEM sources src/ranks/main.cpp)
if(NOT TOKENMILL_WITH_CUDA)
  list(FILTER sources EXCLUDE REGEX "/cuda/")
elseif(TOKENMILL_JOIN_CUDA)
  tokenmill_join_cuda(sources)
endif()

add_library(tokenmill_core STATIC ${sources})
target_include_directories(tokenmill_core PUBLIC include src .)
target_link_libraries(tokenmill_core PUBLIC tokenmill_dependencies Threads::Threads ${CMAKE_DL_LIBS})
set_property(SOURCE src/engine/engine.cpp APPEND PROPERTY COMPILE_DEFINITIONS
             TOKENMILL_VERSION="${PROJECT_VERSION}")
set_property(SOURCE src/base/format.cpp PROPERTY SKIP_UNITY_BUILD_INCLUSION ON)
if(TOKENMILL_WITH_CUDA)
  list(FILTER sources INCLUDE REGEX "\\.cu$")
  set_property(SOURCE ${sources} PROPERTY SKIP_UNITY_BUILD_INCLUSION ON)
  target_compile_definitions(tokenmill_core PUBLIC TOKENMILL_CUDA)
  set_property(SOURCE src/device/cuda/cuda_device.cpp APPEND PROPERTY COMPILE_DEFINITIONS
               ${TOKENMILL_CUDA_DEFINITIONS})
  # Where cuBLASLt and NCCL are looked for if the system's loader does not find them.
  set_property(SOURCE kernels/gemm/cuda/library_gemm.cpp src/parallel/cuda/nccl_communicator.cpp
               APPEND PROPERTY COMPILE_DEFINITIONS
               TOKENMILL_CUDA_LIBRARY_DIR="${CUDAToolkit_LIBRARY_DIR}")
  target_link_libraries(tokenmill_core PUBLIC CUDA::cudart_static)
endif()
# Watching the GEMMs reread their operands would take most of the engine tests' time. They touch only
# constant weights and a step's activations, which the ops around them are watched on.
if(TOKENMILL_SANITIZE STREQUAL "thread")
  set_source_files_properties(kernels/gemm/cpu/gemm.cpp kernels/q4/cpu/gemm.cpp PROPERTIES
                              COMPILE_OPTIONS -fno-sanitize=thread SKIP_UNITY_BUILD_INCLUSION ON)
endif()
