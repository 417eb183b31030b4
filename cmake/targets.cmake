# Helpers for the CMakeLists.txt of each folder.

# In the cache, so that a project that adds this one can call troupe_protos.
set(TROUPE_INCLUDE_DIR ${PROJECT_BINARY_DIR}/include CACHE INTERNAL "")
file(MAKE_DIRECTORY ${TROUPE_INCLUDE_DIR}/troupe)
include(${CMAKE_CURRENT_LIST_DIR}/protos.cmake)

function(troupe_compile_flags target)
  target_link_libraries(${target} PRIVATE fmt::fmt)
  # File-local names differ only within a folder, so CMAKE_UNITY_BUILD may join no more than that.
  set_target_properties(${target} PROPERTIES UNITY_BUILD_MODE GROUP)
  # The compiler may not fuse a multiplication with an addition: results would differ between CPUs.
  target_compile_options(${target} PRIVATE
    -ffp-contract=off -fno-math-errno -fPIC -fno-semantic-interposition
    -Wall -Wextra -Wshadow -Wconversion -Wno-sign-conversion -Wno-missing-field-initializers
    $<$<BOOL:${TROUPE_WARNINGS_AS_ERRORS}>:-Werror>)
  if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
    target_compile_options(${target} PRIVATE -O2)
  endif()
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
    # g++ 12 reports overlapping copies in plain std::string concatenation (GCC bug 105329).
    target_compile_options(${target} PRIVATE -Wno-restrict)
  endif()
  if(TROUPE_SANITIZE)
    target_compile_options(${target} PUBLIC
      -fsanitize=${TROUPE_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
    target_link_options(${target} PUBLIC -fsanitize=${TROUPE_SANITIZE})
  endif()
endfunction()

# One precompiled header serves every target. It halves the time of a build.
file(CONFIGURE OUTPUT ${TROUPE_GENERATED_DIR}/precompiled.cpp CONTENT "")
add_library(troupe_precompiled OBJECT ${TROUPE_GENERATED_DIR}/precompiled.cpp)
troupe_compile_flags(troupe_precompiled)
target_compile_features(troupe_precompiled PRIVATE cxx_std_20)
target_link_libraries(troupe_precompiled PRIVATE protobuf::libprotobuf CAF::core Threads::Threads)
target_precompile_headers(troupe_precompiled PRIVATE ${CMAKE_CURRENT_LIST_DIR}/precompiled.hpp)

function(troupe_compile_options target)
  troupe_compile_flags(${target})
  target_precompile_headers(${target} REUSE_FROM troupe_precompiled)
endfunction()

# troupe_vectorise(sources...) leaves their loops to the compiler's vectoriser. Neither option changes a value.
# g++ 12 can crash on a precompiled header that was made at another level of optimisation.
function(troupe_vectorise)
  set_source_files_properties(${ARGN} PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math" SKIP_PRECOMPILE_HEADERS ON)
endfunction()

# troupe_library(TARGET FOLDER [PUBLIC patterns...] [PRIVATE patterns...]) makes a static library if there is none of that
# name, and adds the files that match in FOLDER. The PUBLIC headers are installed.
function(troupe_library target folder)
  cmake_parse_arguments(PARSE_ARGV 2 ARG "" "" "PUBLIC;PRIVATE")
  if(NOT TARGET ${target})
    add_library(${target} STATIC)
    troupe_compile_options(${target})
    target_compile_features(${target} PUBLIC cxx_std_20)
  endif()
  # Headers sit beside their sources. A link in the build tree lets them be included as <troupe/FOLDER/...>.
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/${folder} ${TROUPE_INCLUDE_DIR}/troupe/${folder} SYMBOLIC)
  list(TRANSFORM ARG_PRIVATE PREPEND ${PROJECT_SOURCE_DIR}/${folder}/)
  file(GLOB sources CONFIGURE_DEPENDS ${ARG_PRIVATE})
  target_sources(${target} PRIVATE ${sources})
  foreach(source IN LISTS sources)
    cmake_path(GET source PARENT_PATH parent)
    file(RELATIVE_PATH parent ${PROJECT_SOURCE_DIR} ${parent})
    string(MAKE_C_IDENTIFIER ${parent} group)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
  if(ARG_PUBLIC)
    list(TRANSFORM ARG_PUBLIC PREPEND ${TROUPE_INCLUDE_DIR}/troupe/${folder}/)
    file(GLOB headers CONFIGURE_DEPENDS ${ARG_PUBLIC})
    target_sources(${target} PUBLIC FILE_SET HEADERS BASE_DIRS ${TROUPE_INCLUDE_DIR} FILES ${headers})
  endif()
endfunction()

# troupe_program(NAME sources... [LINK libraries...])
function(troupe_program name)
  cmake_parse_arguments(PARSE_ARGV 1 ARG "" "" "LINK")
  add_executable(${name} ${ARG_UNPARSED_ARGUMENTS})
  troupe_compile_options(${name})
  target_link_libraries(${name} PRIVATE troupe::troupe ${ARG_LINK})
endfunction()
