cmake_minimum_required(VERSION 3.26)
project(cuda_tools LANGUAGES CXX)

set(CUDA_TOOLS_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF, or AUTO for wherever nvcc is found")
set(CUDA_TOOLS_ARCHITECTURES "" CACHE STRING "CUDA architectures; by default sm_80 to the newest, and PTX")
option(CUDA_TOOLS_EMULATION "Also build the CUDA kernels for the host, for tests" OFF)
option(CUDA_TOOLS_SANITIZE "Build with AddressSanitizer and UBSan" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)

if(CUDA_TOOLS_CUDA STREQUAL "AUTO")
  include(CheckLanguage)
  check_language(CUDA)
  set(with_cuda ${CMAKE_CUDA_COMPILER})
else()
  set(with_cuda ${CUDA_TOOLS_CUDA})
endif()
if(with_cuda)
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  enable_language(CUDA)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.1)
    message(FATAL_ERROR "The CUDA kernels need nvcc 12.1 or newer. Set CUDA_TOOLS_CUDA=OFF to go without.")
  endif()
endif()

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module Development.SABIModule)
find_package(nanobind CONFIG REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)

if(CUDA_TOOLS_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${sanitizers};-O1;-g1>")
  add_link_options(${sanitizers})
endif()

add_subdirectory(csrc)

# For other projects. scikit-build-core imports the package that holds these to find them, so it is
# an empty one: cuda_tools itself would let a broken module block its own rebuild.
include(CMakePackageConfigHelpers)
write_basic_package_version_file(cuda_tools-config-version.cmake
  VERSION ${SKBUILD_PROJECT_VERSION} COMPATIBILITY SameMinorVersion ARCH_INDEPENDENT)
file(CONFIGURE OUTPUT __init__.py CONTENT "")
install(FILES ${CMAKE_BINARY_DIR}/__init__.py DESTINATION cuda_tools_cmake)
install(FILES cmake/cuda_tools-config.cmake ${CMAKE_BINARY_DIR}/cuda_tools-config-version.cmake
  DESTINATION cuda_tools_cmake/cmake)
foreach(header lanes floats random views codec4 codec8 rules)
  install(FILES csrc/common/${header}.h DESTINATION cuda_tools_cmake/include/cuda_tools)
endforeach()
