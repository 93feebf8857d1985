cmake_minimum_required(VERSION 3.18)
set(CMAKE_CUDA_ARCHITECTURES 80 90)
project(with_cmake CXX CUDA)

add_library(cases SHARED small.cu targets.cu calls.cpp)
set_target_properties(cases PROPERTIES CUDA_STANDARD 17 CXX_STANDARD 17)
target_include_directories(cases PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_compile_options(cases PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--no-compress>)
install(TARGETS cases DESTINATION with_cmake)
