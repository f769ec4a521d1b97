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

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module Development.SABIModule)
find_package(nanobind CONFIG REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)

if(CUDA_TOOLS_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${sanitizers};-O1;-g1>")
  add_link_options(${sanitizers})
endif()

include_directories(csrc)
file(GLOB binding_sources CONFIGURE_DEPENDS csrc/bindings/*.cpp)
file(GLOB cpu_sources CONFIGURE_DEPENDS csrc/cpu/*.cpp)
file(GLOB cuda_sources CONFIGURE_DEPENDS csrc/cuda/*.cu)

nanobind_add_module(_core NOMINSIZE BACKEND_MODULE nanobind_backend ${binding_sources})
target_compile_definitions(_core PRIVATE
  CT_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")
install(TARGETS _core LIBRARY DESTINATION cuda_tools)

# Compiles sources into the namespace `name`. No multiply-add is fused unless the source says so,
# which makes all back ends round alike.
function(add_backend name)
  add_library(${name} OBJECT csrc/common/backend.cpp ${ARGN})
  target_compile_definitions(${name} PRIVATE CT_BACKEND=${name})
  target_compile_options(${name} PRIVATE
    "$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off;-fno-math-errno;-Wall;-Wextra>"
    "$<$<COMPILE_LANG_AND_ID:CXX,GNU>:-fno-tree-slp-vectorize;-Wno-maybe-uninitialized;-Wno-uninitialized>"
    "$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false;--expt-relaxed-constexpr>")
  target_link_libraries(_core PRIVATE ${name})
endfunction()

function(add_cpu_level name)
  add_backend(${name} ${cpu_sources})
  target_compile_options(${name} PRIVATE ${ARGN})
  target_compile_definitions(${name} PRIVATE CT_CPU_LEVEL)
  target_link_libraries(${name} PUBLIC OpenMP::OpenMP_CXX)
endfunction()

add_cpu_level(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2_flags -mavx2 -mfma -mf16c -mbmi -mbmi2 -mpopcnt)
  add_cpu_level(avx2 ${avx2_flags})
  add_cpu_level(avx512 ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  target_compile_definitions(_core PRIVATE CT_WITH_X86_LEVELS)
endif()

if(with_cuda)
  set(architectures ${CUDA_TOOLS_ARCHITECTURES})
  if(architectures STREQUAL "native" AND NOT CMAKE_CUDA_ARCHITECTURES_NATIVE MATCHES "^[0-9]")
    set(architectures 90)  # there is no GPU here, but the kernels should still be compiled
  elseif(NOT architectures)
    # Code for a major version runs on all its minor ones.
    if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.8)
      set(architectures 80-real 90)
    else()
      set(architectures 80-real 90-real 100-real 120)
    endif()
  endif()
  add_backend(gpu ${cuda_sources})
  set_target_properties(gpu _core PROPERTIES CUDA_ARCHITECTURES "${architectures}")
  target_compile_options(gpu PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--threads=0;-lineinfo>")
  string(REPLACE ";" " " architecture_names "${architectures}")
  target_compile_definitions(_core PRIVATE
    CT_CUDA_VERSION="${CMAKE_CUDA_COMPILER_VERSION}" CT_CUDA_ARCHITECTURES="${architecture_names}")
endif()

if(CUDA_TOOLS_EMULATION)
  foreach(source ${cuda_sources})
    cmake_path(GET source STEM stem)
    set(wrapper ${CMAKE_BINARY_DIR}/emulated_${stem}.cpp)
    file(CONFIGURE OUTPUT ${wrapper} CONTENT "#include \"${source}\"\n")
    list(APPEND emulated_sources ${wrapper})
  endforeach()
  add_backend(emulated csrc/emulation/scheduler.cpp ${emulated_sources})
  target_include_directories(emulated PRIVATE csrc/emulation)
  target_compile_options(emulated PRIVATE -O1 -fno-strict-aliasing -Wno-unknown-pragmas)
  target_compile_definitions(_core PRIVATE CT_WITH_EMULATION)
  if(with_cuda)
    # Development builds treat a register spill as an error.
    target_compile_options(gpu PRIVATE
      "$<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=--warn-on-spills,--warning-as-error>")
  endif()
endif()
