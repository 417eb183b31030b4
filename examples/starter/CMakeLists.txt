# A project to copy. It uses the installed Troupe, or with -DTROUPE_GIT=URL it builds its own.
cmake_minimum_required(VERSION 3.25)
project(starter CXX)

if(TROUPE_GIT)
  set(TROUPE_GIT_TAG main CACHE STRING "The branch, tag or commit of Troupe")
  include(FetchContent)
  FetchContent_Declare(troupe GIT_REPOSITORY ${TROUPE_GIT} GIT_TAG ${TROUPE_GIT_TAG})
  FetchContent_MakeAvailable(troupe)
else()
  find_package(troupe 0.1 REQUIRED)
endif()

add_executable(starter main.cpp)
target_link_libraries(starter PRIVATE troupe::troupe)

enable_testing()
find_package(Boost REQUIRED COMPONENTS unit_test_framework)
add_executable(starter_test test.cpp)
target_link_libraries(starter_test PRIVATE troupe::testing Boost::unit_test_framework)
add_test(NAME starter_test COMMAND starter_test)
