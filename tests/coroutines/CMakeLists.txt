# <troupe/runtime/coroutine.hpp> refuses g++ 12. There Clang compiles these tests, against the libraries of g++.
set(needs_clang OFF)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  add_test(NAME coroutines/refusal_of_gcc_12 COMMAND ${CMAKE_CXX_COMPILER} -std=c++20 -E -o /dev/null
    -I${TROUPE_INCLUDE_DIR} ${PROJECT_SOURCE_DIR}/runtime/coroutine.hpp)
  set_tests_properties(coroutines/refusal_of_gcc_12 PROPERTIES
    LABELS coroutines PASS_REGULAR_EXPRESSION "error: #error \"g\\+\\+ 12")
  if(TROUPE_SANITIZE)  # The two compilers' sanitizers do not mix.
    return()
  endif()
  find_program(TROUPE_CLANG NAMES clang++-19 clang++ REQUIRED)
  set(needs_clang ON)
endif()

add_executable(coroutine_tests coroutine_test.cpp)
troupe_compile_flags(coroutine_tests)
target_link_libraries(coroutine_tests PRIVATE test_support)
if(needs_clang)
  set_target_properties(coroutine_tests PROPERTIES
    CXX_COMPILER_LAUNCHER "${CMAKE_CURRENT_SOURCE_DIR}/replace_compiler.sh;${TROUPE_CLANG}")
endif()
add_test(NAME coroutines/coroutine_test COMMAND coroutine_tests)
set_tests_properties(coroutines/coroutine_test PROPERTIES LABELS coroutines TIMEOUT 900)
