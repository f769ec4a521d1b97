# Defines cuda_tools::headers: the element arithmetic that cuda-tools' own kernels use.
if(NOT TARGET cuda_tools::headers)
  add_library(cuda_tools::headers INTERFACE IMPORTED)
  set_target_properties(cuda_tools::headers PROPERTIES
    INTERFACE_INCLUDE_DIRECTORIES "${CMAKE_CURRENT_LIST_DIR}/../include"
    INTERFACE_COMPILE_FEATURES cxx_std_17)
endif()
