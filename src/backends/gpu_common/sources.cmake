# CUDA and Metal each embed these among their own.
file(GLOB shared_kernels CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/kernels/*.h)
foreach(name problem/constants problem/shared_code problem/fp8 problem/integer_rows problem/integer_codes variant/constants)
  list(APPEND shared_kernels ${PROJECT_SOURCE_DIR}/src/${name}.h)
endforeach()

target_sources(foveal PRIVATE
  src/backends/gpu_common/block_states.cpp
  src/backends/gpu_common/blocks.cpp
  src/backends/gpu_common/fault_log.cpp
  src/backends/gpu_common/fault_message.cpp
  src/backends/gpu_common/prefix_plan.cpp
  src/backends/gpu_common/target.cpp
  src/backends/gpu_common/token_plan.cpp
  src/backends/gpu_common/tokens.cpp)
