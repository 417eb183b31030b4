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

include(cmake/libraries.cmake)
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
