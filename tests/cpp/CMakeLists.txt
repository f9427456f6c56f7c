# One program per folder. Tests of a `DeviceTest` run on the CPU and on the GPU, if there is one.
set(TOKENMILL_TEST_FLAGS -O1 CACHE STRING "Flags for the tests alone, which are slow to optimise")
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${TOKENMILL_TEST_FLAGS}>")

function(tokenmill_test_sources variable folder)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp ${folder}/*.cu)
  if(NOT TOKENMILL_WITH_CUDA)
    list(FILTER sources EXCLUDE REGEX "\\.cu$")
  endif()
  set(${variable} ${sources} PARENT_SCOPE)
endfunction()

tokenmill_test_sources(sources support)
add_library(tokenmill_test_support STATIC ${sources})
target_include_directories(tokenmill_test_support PUBLIC .)
target_link_libraries(tokenmill_test_support PUBLIC tokenmill_core GTest::gmock GTest::gtest_main)

# Half of the engine's time, which under a sanitizer is most of all. They run beside the rest.
set(apart MixTest.Each*)

file(GLOB folders CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *)
list(REMOVE_ITEM folders support)
foreach(folder IN LISTS folders)
  tokenmill_test_sources(sources ${folder})
  if(sources)
    add_executable(test_${folder} ${sources})
    target_link_libraries(test_${folder} PRIVATE tokenmill_test_support)
    add_test(NAME ${folder} COMMAND test_${folder} --gtest_brief=1 --gtest_filter=-${apart})
    set_tests_properties(${folder} PROPERTIES TIMEOUT 600)
  endif()
endforeach()

add_test(NAME engine_mix COMMAND test_engine --gtest_brief=1 --gtest_filter=${apart})
set_tests_properties(engine engine_mix PROPERTIES TIMEOUT 600 COST 100)

# Stands in for the driver's NVML.
add_library(tokenmill_fake_nvml MODULE readback/fake_nvml/fake_nvml.cpp)
target_link_options(tokenmill_fake_nvml PRIVATE -Wl,-soname,libnvidia-ml.so.1)
add_dependencies(test_readback tokenmill_fake_nvml)
target_compile_definitions(test_readback
                           PRIVATE TOKENMILL_FAKE_NVML="$<TARGET_FILE:tokenmill_fake_nvml>")
