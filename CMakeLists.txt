cmake_minimum_required(VERSION 3.20)
project(kilnjit LANGUAGES C CXX)

option(KILNJIT_WERROR "Treat compiler warnings as errors" OFF)
option(KILNJIT_SANITIZE "Build with AddressSanitizer and UBSan" OFF)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)

# The core is not given Python's include folder, so it cannot come to depend on Python.h.
file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS native/core/*.cpp)
add_library(kilnjit-core OBJECT ${core_sources})
target_include_directories(kilnjit-core PUBLIC native src/kilnjit/include)
target_compile_features(kilnjit-core PUBLIC cxx_std_20)
target_compile_options(kilnjit-core PUBLIC -Wall -Wextra -Wshadow -fno-plt $<$<BOOL:${KILNJIT_WERROR}>:-Werror>)
target_link_libraries(kilnjit-core PUBLIC ${CMAKE_DL_LIBS})
if(KILNJIT_SANITIZE)
  target_compile_options(kilnjit-core PUBLIC -fsanitize=address,undefined -fno-sanitize-recover=all -O1 -g)
  target_link_options(kilnjit-core PUBLIC -fsanitize=address,undefined)
endif()

file(GLOB python_sources CONFIGURE_DEPENDS native/python/*.cpp)
python_add_library(_core MODULE WITH_SOABI ${python_sources})
target_link_libraries(_core PRIVATE kilnjit-core)

# A call's loops run over a few axes or arguments. Vectorised, they only fill the instruction cache.
set(call_sources ${core_sources} ${python_sources})
list(FILTER call_sources EXCLUDE REGEX "/(checking|inspection)\\.cpp$")
set_source_files_properties(${call_sources} PROPERTIES COMPILE_OPTIONS -fno-tree-vectorize)

# A warm call crosses most of the files, so they are optimised as one.
include(CheckIPOSupported)
check_ipo_supported(RESULT has_lto)
set_target_properties(kilnjit-core _core PROPERTIES
  CXX_VISIBILITY_PRESET hidden
  INTERPROCEDURAL_OPTIMIZATION ${has_lto}
  POSITION_INDEPENDENT_CODE ON
)

# These run in and beside compilers, so they are never sanitized.
add_library(kilnjit-observer MODULE native/tools/observer.c)
target_link_libraries(kilnjit-observer PRIVATE ${CMAKE_DL_LIBS})
add_executable(kilnjit-launcher native/tools/launcher.c)
file(GLOB pruner_sources CONFIGURE_DEPENDS native/pruner/*.cpp)
add_executable(kilnjit-pruner ${pruner_sources})
target_include_directories(kilnjit-pruner PRIVATE native)
target_compile_features(kilnjit-pruner PRIVATE cxx_std_20)
set_target_properties(kilnjit-pruner PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
foreach(tool kilnjit-observer kilnjit-launcher kilnjit-pruner)
  target_compile_options(${tool} PRIVATE -Wall -Wextra -Wshadow $<$<BOOL:${KILNJIT_WERROR}>:-Werror>)
endforeach()

install(TARGETS _core kilnjit-observer kilnjit-launcher kilnjit-pruner DESTINATION kilnjit)
