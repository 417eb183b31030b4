# What the libraries link. All are system packages, whose Debian names are in `dev` and in install.cmake.

set(CMAKE_FIND_PACKAGE_TARGETS_GLOBAL ON)
find_package(Threads REQUIRED)
find_package(Protobuf REQUIRED)
find_package(OpenSSL 3 REQUIRED)
find_package(fmt REQUIRED)
find_package(hwy 1 REQUIRED)
find_package(absl REQUIRED)

function(troupe_import target library header)
  if(TARGET ${target})
    return()
  endif()
  find_library(TROUPE_${library}_LIBRARY ${library} REQUIRED)
  find_path(TROUPE_${library}_INCLUDE ${header} REQUIRED)
  add_library(${target} UNKNOWN IMPORTED GLOBAL)
  set_target_properties(${target} PROPERTIES
    IMPORTED_LOCATION ${TROUPE_${library}_LIBRARY}
    INTERFACE_INCLUDE_DIRECTORIES ${TROUPE_${library}_INCLUDE})
endfunction()

# CAF 0.17 and xxHash ship no CMake package. Those of oneDNN and prometheus-cpp demand parts that we do not use.
troupe_import(CAF::core caf_core caf/actor_system.hpp)
troupe_import(CAF::io caf_io caf/io/middleman.hpp)
troupe_import(xxHash::xxhash xxhash xxhash.h)
troupe_import(prometheus::core prometheus-cpp-core prometheus/text_serializer.h)
troupe_import(oneDNN::dnnl dnnl oneapi/dnnl/dnnl.h)
find_package(OpenMP REQUIRED COMPONENTS CXX)
