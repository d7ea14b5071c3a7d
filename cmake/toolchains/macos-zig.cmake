# macOS on arm64 from any system, with the clang, libc++ and system stubs in PyPI's ziglang.
set(CMAKE_SYSTEM_NAME Darwin)
set(CMAKE_SYSTEM_PROCESSOR arm64)
set(CMAKE_C_COMPILER python-zig cc -target aarch64-macos.14.0)
set(CMAKE_CXX_COMPILER python-zig c++ -target aarch64-macos.14.0)
set(CMAKE_INSTALL_NAME_TOOL false)  # CMake demands one, and nothing here is installed
