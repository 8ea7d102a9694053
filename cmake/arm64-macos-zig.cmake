# Cross-compiles for Apple silicon with zig, which brings clang, libc++ and the system's C headers. Nothing can be run.
# ZIG is the command, as a list: "zig", or "python;-m;ziglang".
set(CMAKE_SYSTEM_NAME Darwin)
set(CMAKE_SYSTEM_PROCESSOR arm64)
set(ZIG zig CACHE STRING "The command that runs zig")
set(CMAKE_TRY_COMPILE_PLATFORM_VARIABLES ZIG)
set(CMAKE_CXX_COMPILER ${ZIG} c++ -target aarch64-macos.14.0)
# To link anything, zig first builds its own libc++.
set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
list(JOIN ZIG " " zig_command)
set(CMAKE_CXX_CREATE_STATIC_LIBRARY "${zig_command} ar --format=darwin rcs <TARGET> <OBJECTS>")
# CMake insists on this tool, which only installing would run.
set(CMAKE_INSTALL_NAME_TOOL install_name_tool CACHE FILEPATH "")
