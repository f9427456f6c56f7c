find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -c "import pybind11; print(pybind11.get_include())"
                OUTPUT_VARIABLE pybind11_include OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(NOT pybind11_include)
  message(FATAL_ERROR "${Python_EXECUTABLE} has no pybind11: install it there, or name another "
                      "interpreter with -DPython_EXECUTABLE")
endif()

# Only module.cpp includes pybind11, whose headers take nearly all of the compile time.
Python_add_library(_core MODULE WITH_SOABI module.cpp json_cursor.cpp unique_items.cpp)
target_include_directories(_core SYSTEM PRIVATE ${pybind11_include})
target_compile_options(_core PRIVATE -O1)
target_link_libraries(_core PRIVATE tokenmill_core ${CMAKE_DL_LIBS})
# The CUDA runtime inside must not meet the one that torch loads.
target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL)

if(SKBUILD)
  # dlopen then finds the libraries of the cuda extra, which pip puts beside the package.
  set_target_properties(_core PROPERTIES INSTALL_RPATH
                                         "$ORIGIN/../nvidia/cu13/lib;$ORIGIN/../nvidia/nccl/lib")
  target_link_options(_core PRIVATE LINKER:--enable-new-dtags)  # after LD_LIBRARY_PATH
  install(TARGETS _core LIBRARY DESTINATION tokenmill COMPONENT python)
else()
  set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY
                                         ${PROJECT_SOURCE_DIR}/python/tokenmill)
endif()
