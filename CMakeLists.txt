cmake_minimum_required(VERSION 3.24)

file(STRINGS python/foveal/__init__.py foveal_version REGEX "^__version__ = ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" foveal_version "${foveal_version}")
project(foveal VERSION ${foveal_version} LANGUAGES CXX)

option(FOVEAL_PYTHON "Build the Python extension" OFF)
option(FOVEAL_INSTALL "Install the C++ library and its CMake package" ${PROJECT_IS_TOP_LEVEL})
option(FOVEAL_TESTS "Build the C++ tests" OFF)
option(FOVEAL_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(FOVEAL_PRECOMPILE_HEADERS "Precompile the standard library's and GoogleTest's headers" OFF)
set(FOVEAL_UNITY_GROUPS "" CACHE FILEPATH "A list of the groups of source files to compile as one")

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES AND PROJECT_IS_TOP_LEVEL)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(foveal_warnings -Wall -Wextra -Wno-missing-field-initializers)

if(FOVEAL_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=address,undefined)
endif()

add_library(foveal STATIC
  src/base/log.cpp
  src/base/settings.cpp
  src/base/tensor.cpp
  src/base/text.cpp
  src/variant/bounds.cpp
  src/variant/cache.cpp
  src/variant/derivative.cpp
  src/variant/emit.cpp
  src/variant/functions.cpp
  src/variant/graph.cpp
  src/variant/lower.cpp
  src/variant/outline.cpp
  src/variant/presets.cpp
  src/variant/ranges.cpp
  src/variant/tables.cpp
  src/problem/block_layout.cpp
  src/problem/overlap.cpp
  src/problem/sequence.cpp
  src/runtime/device.cpp
  src/runtime/disk_cache.cpp
  src/runtime/launch_shape.cpp
  src/runtime/private_folder.cpp
  src/runtime/source.cpp
  src/ops/attention.cpp
  src/ops/attention_call.cpp
  src/ops/backward.cpp
  src/ops/block_states.cpp
  src/ops/blocks.cpp
  src/ops/cache.cpp
  src/ops/checks.cpp
  src/ops/compute.cpp
  src/ops/merge.cpp
  src/ops/paged_attention.cpp
  src/ops/paged_cache.cpp
  src/ops/plain_attention.cpp
  src/ops/rope.cpp
  src/ops/rope_tables.cpp
  src/ops/route.cpp
  src/ops/runtime.cpp
  src/ops/token_call.cpp)
add_library(foveal::foveal ALIAS foveal)
target_compile_features(foveal PUBLIC cxx_std_20)
target_compile_options(foveal PRIVATE ${foveal_warnings})
target_include_directories(foveal PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> PRIVATE src)
find_package(Threads REQUIRED)
target_link_libraries(foveal PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

include(cmake/embed_files.cmake)
include(src/backends/cpu/sources.cmake)
include(src/backends/gpu_common/sources.cmake)
include(src/backends/cuda/sources.cmake)
include(src/backends/metal/sources.cmake)
include(src/metal_sim/sources.cmake)

if(FOVEAL_PRECOMPILE_HEADERS)
  include(cmake/precompile.cmake)
endif()
if(FOVEAL_INSTALL)
  include(cmake/install.cmake)
endif()
if(FOVEAL_PYTHON)
  add_subdirectory(python/bindings)
endif()
if(FOVEAL_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
if(FOVEAL_UNITY_GROUPS)
  include(cmake/unity.cmake)
endif()
