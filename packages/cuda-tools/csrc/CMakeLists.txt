# In a folder of its own, objects outlive the cache, which is cleared for each build environment.
include_directories(.)
file(GLOB binding_sources CONFIGURE_DEPENDS bindings/*.cpp)
file(GLOB cpu_sources CONFIGURE_DEPENDS cpu/*.cpp)
file(GLOB cuda_sources CONFIGURE_DEPENDS cuda/*.cu)

nanobind_add_module(_core NOMINSIZE BACKEND_MODULE nanobind_backend ${binding_sources})
target_compile_definitions(_core PRIVATE
  CT_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")
install(TARGETS _core LIBRARY DESTINATION cuda_tools)
if(APPLE)
  # A second OpenMP runtime would abort the process, so the module loads PyTorch's.
  set_target_properties(_core PROPERTIES INSTALL_RPATH @loader_path/../torch/lib)
  add_custom_command(TARGET _core POST_BUILD COMMAND
    install_name_tool -change ${OpenMP_CXX_LIBRARIES} @rpath/libomp.dylib $<TARGET_FILE:_core>)
endif()

# Compiles sources into the namespace `name`. No multiply-add is fused unless the source says so,
# which makes all back ends round alike.
function(add_backend name)
  add_library(${name} OBJECT common/backend.cpp ${ARGN})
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
  add_backend(emulated emulation/scheduler.cpp ${emulated_sources})
  target_include_directories(emulated PRIVATE emulation)
  target_compile_options(emulated PRIVATE -O1 -fno-strict-aliasing -Wno-unknown-pragmas)
  target_compile_definitions(_core PRIVATE CT_WITH_EMULATION)
  if(with_cuda AND architectures STREQUAL "90")
    # The kernels are tuned for sm_90, so development builds for it treat a spill as an error.
    target_compile_options(gpu PRIVATE
      "$<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=--warn-on-spills,--warning-as-error>")
  endif()
endif()
