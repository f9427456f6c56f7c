# The system's packages where they exist, and a pinned release otherwise. Only headers are used.
include(FetchContent)
find_package(Threads REQUIRED)

function(tokenmill_fetch name repository tag)
  FetchContent_Declare(${name} GIT_REPOSITORY https://github.com/${repository}.git GIT_TAG ${tag}
                       GIT_SHALLOW ON ${ARGN})
  FetchContent_MakeAvailable(${name})
  set(${name}_SOURCE_DIR ${${name}_SOURCE_DIR} PARENT_SCOPE)
endfunction()

add_library(tokenmill_headers INTERFACE)

function(tokenmill_use_headers name header repository tag)
  find_path(TOKENMILL_${name}_INCLUDE ${header})
  set(directory ${TOKENMILL_${name}_INCLUDE})
  if(NOT directory)
    tokenmill_fetch(${name} ${repository} ${tag} SOURCE_SUBDIR include)
    set(directory ${${name}_SOURCE_DIR}/include)
  endif()
  target_include_directories(tokenmill_headers SYSTEM INTERFACE ${directory})
endfunction()

tokenmill_use_headers(fmt fmt/core.h fmtlib/fmt 9.1.0)
tokenmill_use_headers(json nlohmann/json.hpp nlohmann/json v3.11.3)

if(TOKENMILL_TESTS)
  find_package(GTest CONFIG QUIET)
  if(NOT TARGET GTest::gmock)
    set(INSTALL_GTEST OFF)
    tokenmill_fetch(googletest google/googletest v1.14.0)
  endif()
endif()
