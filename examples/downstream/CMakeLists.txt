cmake_minimum_required(VERSION 3.26)
project(coded_search LANGUAGES CXX)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(cuda_tools 0.1 CONFIG REQUIRED)

nanobind_add_module(_scores scores.cpp)
target_link_libraries(_scores PRIVATE cuda_tools::headers)
install(TARGETS _scores LIBRARY DESTINATION coded_search)
