find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module OPTIONAL_COMPONENTS Development.SABIModule)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

# nanobind would optimise for size, but these files take much of a small call's time.
nanobind_add_module(_core STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS arguments.cpp arrays.cpp attention.cpp
                    block_states.cpp compute.cpp functions.cpp inspect.cpp intercept.cpp module.cpp mps.cpp reach.cpp
                    rope_tables.cpp serving.cpp small_sdpa.cpp torch_tensors.cpp workspace.cpp)
target_include_directories(_core PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(_core PRIVATE foveal)

if(SKBUILD)
  install(TARGETS _core LIBRARY DESTINATION foveal)
else()
  # A plain CMake build works in place, with PYTHONPATH=python.
  set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_SOURCE_DIR}/python/foveal)

  # The tests' way to compile CUDA kernels without a GPU. It is built along with _core.
  nanobind_add_module(_cuda_compiler STABLE_ABI NB_SUPPRESS_WARNINGS ${PROJECT_SOURCE_DIR}/tests/harness/cuda_compiler.cpp)
  target_include_directories(_cuda_compiler PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(_cuda_compiler PRIVATE foveal)
  set_target_properties(_cuda_compiler PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_SOURCE_DIR}/tests/harness)
  add_dependencies(_core _cuda_compiler)
endif()
