# Every source file, but those of the instruction sets and of other systems' threads
file(GLOB_RECURSE cpu_sources CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} ${CMAKE_CURRENT_LIST_DIR}/*.cpp)
list(FILTER cpu_sources EXCLUDE REGEX "/simd/|/threads/team_")
target_sources(foveal PRIVATE ${cpu_sources}
  src/backends/cpu/threads/team_$<IF:$<PLATFORM_ID:Darwin>,dispatch,openmp>.cpp)

# Only these files get an instruction set's flags. Fused multiply-adds are written out, so that a row is rounded the
# same way in every variant of a loop. Unaligned inner loops cost a few percent when two threads share a core. The kernels
# run with traps off, and GCC vectorises a loop with branches only if it knows.
function(foveal_add_isa name)
  target_sources(foveal PRIVATE src/backends/cpu/simd/${name}.cpp)
  set_property(SOURCE src/backends/cpu/simd/${name}.cpp APPEND PROPERTY COMPILE_OPTIONS
               -ffp-contract=off -fno-trapping-math -falign-loops=64 ${ARGN})
endfunction()

set(foveal_processor ${CMAKE_SYSTEM_PROCESSOR})
if(APPLE AND CMAKE_OSX_ARCHITECTURES)
  set(foveal_processor "${CMAKE_OSX_ARCHITECTURES}")
endif()

foveal_add_isa(portable)
if(foveal_processor MATCHES "^(x86_64|AMD64|amd64)$")
  set(foveal_avx512 -mavx512f -mavx512dq -mavx512bw -mavx512vl -mfma -mf16c)
  foveal_add_isa(avx2 -mavx2 -mfma -mf16c)
  foveal_add_isa(avx2_int -mavx2 -mfma -mf16c)
  foveal_add_isa(avx2_vnni -mavx2 -mfma -mf16c -mavxvnni)
  foveal_add_isa(avx512 ${foveal_avx512})
  foveal_add_isa(avx512_8bit ${foveal_avx512} -mavx512vnni)
  foveal_add_isa(avx512_bf16 ${foveal_avx512} -mavx512bf16)
  foveal_add_isa(avx512_vbmi ${foveal_avx512} -mavx512bf16 -mavx512vbmi)
  foveal_add_isa(avx512_vnni ${foveal_avx512} -mavx512bf16 -mavx512vbmi -mavx512vnni)
  foveal_add_isa(amx ${foveal_avx512} -mavx512bf16)
  foveal_add_isa(amx_8bit ${foveal_avx512} -mavx512bf16)
  set_property(SOURCE src/backends/cpu/isa/isa.cpp APPEND PROPERTY COMPILE_DEFINITIONS FOVEAL_CPU_X86)
elseif(foveal_processor MATCHES "^(aarch64|arm64)$")
  foveal_add_isa(neon)
  # Apple's compilers assume the dot products.
  foveal_add_isa(neon_dot $<$<NOT:$<PLATFORM_ID:Darwin>>:-march=armv8.2-a+dotprod>)
  set_property(SOURCE src/backends/cpu/isa/isa.cpp APPEND PROPERTY COMPILE_DEFINITIONS FOVEAL_CPU_NEON)
endif()

if(FOVEAL_TESTS AND (foveal_avx512 OR foveal_processor STREQUAL aarch64) AND CMAKE_SYSTEM_NAME STREQUAL Linux)
  # The linker could give a function that these files export to a caller on a processor that cannot run it.
  add_test(NAME Cpu.WideInstructionSetsExportNoCode COMMAND_EXPAND_LISTS
           COMMAND ${CMAKE_NM} --defined-only "$<FILTER:$<TARGET_OBJECTS:foveal>,INCLUDE,simd/(a[mv]x|neon_dot)>")
  set_tests_properties(Cpu.WideInstructionSetsExportNoCode PROPERTIES FAIL_REGULAR_EXPRESSION " [TW] _Z")
endif()
