# Most of the time that a source file takes to compile goes into parsing the standard library.
set(foveal_standard_headers algorithm array atomic cmath filesystem fstream functional map memory mutex optional set span
                            sstream stdexcept string string_view unordered_map variant vector)
list(TRANSFORM foveal_standard_headers REPLACE ".+" "<\\0>")
if(NOT FOVEAL_PRECOMPILE_HEADERS STREQUAL "tests")
  target_precompile_headers(foveal PRIVATE ${foveal_standard_headers})
endif()

# These are compiled with other flags than the header.
file(GLOB instruction_sets src/backends/cpu/simd/*.cpp)
set_source_files_properties(${instruction_sets} PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
