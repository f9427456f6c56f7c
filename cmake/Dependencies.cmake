# The system's packages where they exist, and a pinned release otherwise.
include(FetchContent)
find_package(Threads REQUIRED)

function(tokenmill_fetch name repository tag)
  FetchContent_Declare(${name} GIT_REPOSITORY https://github.com/${repository}.git GIT_TAG ${tag}
                       GIT_SHALLOW ON ${ARGN})
  FetchContent_MakeAvailable(${name})
  set(${name}_SOURCE_DIR ${${name}_SOURCE_DIR} PARENT_SCOPE)
endfunction()

add_library(tokenmill_dependencies INTERFACE)

function(tokenmill_use_headers name header repository tag)
  find_path(TOKENMILL_${name}_INCLUDE ${header})
  set(directory ${TOKENMILL_${name}_INCLUDE})
  if(NOT directory)
    tokenmill_fetch(${name} ${repository} ${tag} SOURCE_SUBDIR include)
    set(directory ${${name}_SOURCE_DIR}/include)
  endif()
  target_include_directories(tokenmill_dependencies SYSTEM INTERFACE ${directory})
endfunction()

tokenmill_use_headers(fmt fmt/core.h fmtlib/fmt 9.1.0)
tokenmill_use_headers(json nlohmann/json.hpp nlohmann/json v3.11.3)

# Static, because the library may need only the C++ runtime.
find_library(TOKENMILL_pcre2_LIBRARY libpcre2-8.a)
find_path(TOKENMILL_pcre2_INCLUDE pcre2.h)
if(TOKENMILL_pcre2_LIBRARY AND TOKENMILL_pcre2_INCLUDE)
  target_include_directories(tokenmill_dependencies SYSTEM INTERFACE ${TOKENMILL_pcre2_INCLUDE})
  target_link_libraries(tokenmill_dependencies INTERFACE ${TOKENMILL_pcre2_LIBRARY})
else()
  tokenmill_fetch(pcre2 PCRE2Project/pcre2 pcre2-10.47 SOURCE_SUBDIR src)
  add_subdirectory(${pcre2_SOURCE_DIR} pcre2 EXCLUDE_FROM_ALL)  # so nothing of it is installed
  set_target_properties(pcre2-8-static PROPERTIES UNITY_BUILD OFF)
  target_link_libraries(tokenmill_dependencies INTERFACE pcre2-8-static)
endif()

# For SHA-256 alone, and static for the same reason.
set(OPENSSL_USE_STATIC_LIBS ON)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)
target_link_libraries(tokenmill_dependencies INTERFACE OpenSSL::Crypto)
target_link_options(tokenmill_dependencies INTERFACE LINKER:--exclude-libs,libcrypto.a)

if(TOKENMILL_TESTS)
  find_package(GTest CONFIG QUIET)
  if(NOT TARGET GTest::gmock)
    set(INSTALL_GTEST OFF)
    tokenmill_fetch(googletest google/googletest v1.14.0)
  endif()
endif()
