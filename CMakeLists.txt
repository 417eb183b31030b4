cmake_minimum_required(VERSION 3.25)
project(troupe VERSION 0.1.0 LANGUAGES C CXX DESCRIPTION "Actors for distributed training")

option(TROUPE_BUILD_TESTS "Build the tests, examples and benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(TROUPE_PYTHON "Build the Python package, which needs nanobind" OFF)
option(TROUPE_WARNINGS_AS_ERRORS "Fail the build on a compiler warning" OFF)
set(TROUPE_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

include(cmake/dependencies.cmake)
find_package(CLI11 2 REQUIRED)
find_package(nlohmann_json 3 REQUIRED)
find_package(ZLIB REQUIRED)
troupe_import(libzip::zip zip zip.h)  # Its CMake package demands its tools.
find_path(TROUPE_DLPACK_INCLUDE dlpack/dlpack.h REQUIRED)
include(cmake/targets.cmake)

add_library(troupe STATIC)
add_library(troupe::troupe ALIAS troupe)
troupe_compile_options(troupe)
target_compile_features(troupe PUBLIC cxx_std_20)
target_link_libraries(troupe
  PUBLIC protobuf::libprotobuf CAF::core Threads::Threads
  PRIVATE absl::flat_hash_map CAF::io hwy::hwy OpenSSL::SSL $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>
    prometheus::core xxHash::xxhash)

foreach(layer IN ITEMS messages kernels runtime actors)
  troupe_add_layer(${layer})
endforeach()
include(cmake/cuda.cmake)
add_subdirectory(cli)
if(TROUPE_PYTHON)
  add_subdirectory(python)
endif()

if(PROJECT_IS_TOP_LEVEL AND NOT SKBUILD)
  include(cmake/install.cmake)
endif()

if(TROUPE_BUILD_TESTS)
  enable_testing()
  add_subdirectory(examples)
  add_subdirectory(benchmarks)
  add_subdirectory(tests)
endif()
