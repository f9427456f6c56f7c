# The shared library, its headers and the package that find_package(tokenmill) reads.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

add_library(tokenmill SHARED $<TARGET_OBJECTS:tokenmill_core>)
add_library(tokenmill::tokenmill ALIAS tokenmill)
target_link_libraries(tokenmill PRIVATE tokenmill_core)
target_compile_features(tokenmill INTERFACE cxx_std_20)
target_include_directories(tokenmill INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                               $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
set(exports ${CMAKE_CURRENT_LIST_DIR}/exports.map)
target_link_options(tokenmill PRIVATE LINKER:--version-script=${exports})
if(NOT TOKENMILL_SANITIZE)
  target_link_options(tokenmill PRIVATE LINKER:--no-undefined)
endif()
# Before 1.0, a minor version may change the layout of the public structs.
set_target_properties(
  tokenmill PROPERTIES LINKER_LANGUAGE CXX LINK_DEPENDS ${exports} VERSION ${PROJECT_VERSION}
                       SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})

# What the engine starts for each rank. It finds the library wherever the prefix is moved.
add_executable(tokenmill-rank src/ranks/main.cpp)
target_link_libraries(tokenmill-rank PRIVATE tokenmill)
file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_target_properties(tokenmill-rank PROPERTIES INSTALL_RPATH $ORIGIN/${bin_to_lib})
install(TARGETS tokenmill-rank)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/tokenmill)
write_basic_package_version_file(tokenmillConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(TARGETS tokenmill EXPORT tokenmill)
install(DIRECTORY include/tokenmill TYPE INCLUDE)
install(EXPORT tokenmill NAMESPACE tokenmill:: FILE tokenmillConfig.cmake
        DESTINATION ${package_folder})
install(FILES ${PROJECT_BINARY_DIR}/tokenmillConfigVersion.cmake DESTINATION ${package_folder})
