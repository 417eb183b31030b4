find_package(Boost REQUIRED COMPONENTS unit_test_framework)
find_package(rapidcheck REQUIRED)

add_library(test_support STATIC support/conformance.cpp support/main.cpp)
troupe_compile_flags(test_support)
troupe_protos(test_support ${PROJECT_SOURCE_DIR} tests/support/test.proto)
target_include_directories(test_support PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(test_support PUBLIC troupe::testing troupe_cli Boost::unit_test_framework rapidcheck hwy::hwy)
# The library is optimised. The tests are not, which more than halves their time to compile.
target_compile_options(test_support PUBLIC -O0)
target_precompile_headers(test_support PRIVATE
  ${PROJECT_SOURCE_DIR}/cmake/precompiled.hpp <boost/test/unit_test.hpp> <rapidcheck.h>)

if(TROUPE_SANITIZE)
  set(suite_seconds 3600)
else()
  set(suite_seconds 900)
endif()

# Each folder is a program and a CTest label, and each NAME_test.cpp in it a suite and a test.
foreach(folder IN ITEMS reference unit simulation network)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*_test.cpp)
  add_executable(${folder}_tests ${sources})
  troupe_compile_flags(${folder}_tests)
  target_link_libraries(${folder}_tests PRIVATE test_support)
  target_precompile_headers(${folder}_tests REUSE_FROM test_support)
  foreach(source IN LISTS sources)
    get_filename_component(suite ${source} NAME_WE)
    add_test(NAME ${folder}/${suite} COMMAND ${folder}_tests --run_test=${suite})
    set_tests_properties(${folder}/${suite} PROPERTIES LABELS ${folder} TIMEOUT ${suite_seconds})
  endforeach()
endforeach()
target_compile_definitions(unit_tests PRIVATE FUZZ_INPUTS="${CMAKE_CURRENT_SOURCE_DIR}/fuzz/inputs")

# To spawn a function with no arguments, CAF binds a reference to the empty tuple at a null pointer.
if(TROUPE_SANITIZE)
  set_source_files_properties(network/actor_thread_test.cpp network/lane_test.cpp simulation/plain_caf_test.cpp
    PROPERTIES COMPILE_OPTIONS -fno-sanitize=null)
endif()

add_subdirectory(coroutines)
add_subdirectory(fuzz)
add_subdirectory(gpu)

# Each layer links whole with only those below it.
file(CONFIGURE OUTPUT empty_program.cpp CONTENT "int main() {}\n")
foreach(layer IN ITEMS messages kernels runtime actors)
  add_executable(test_${layer}_alone ${CMAKE_CURRENT_BINARY_DIR}/empty_program.cpp)
  target_link_libraries(test_${layer}_alone PRIVATE $<LINK_LIBRARY:WHOLE_ARCHIVE,troupe_${layer}>)
endforeach()

# The command and the examples, as real processes.
troupe_program(test_member command/member.cpp)
troupe_program(test_looper command/looper.cpp)
troupe_program(test_reducer command/reducer.cpp)
troupe_program(test_saver command/saver.cpp)
troupe_program(test_interop command/interop.cpp)
troupe_protos(test_interop ${PROJECT_SOURCE_DIR} tests/command/interop.proto)
troupe_program(test_compatibility compatibility/program.cpp)
troupe_program(test_troupe_with_fake_gpus command/fake_gpus.cpp LINK troupe_main troupe::testing)
find_program(TROUPE_PYTEST NAMES pytest-3 pytest REQUIRED)
file(GLOB scripts CONFIGURE_DEPENDS command/test_*.py)
foreach(script IN LISTS scripts)
  get_filename_component(name ${script} NAME_WE)
  add_test(NAME command/${name} COMMAND ${TROUPE_PYTEST} -q -p no:cacheprovider ${script})
  set_tests_properties(command/${name} PROPERTIES LABELS command TIMEOUT 1800 RUN_SERIAL ON
    ENVIRONMENT "TEST_TROUPE_BUILD=${PROJECT_BINARY_DIR};PYTHONDONTWRITEBYTECODE=1;TEST_TROUPE_PTX=${TROUPE_CUDA_PTX}")
endforeach()
set_tests_properties(command/test_ptx PROPERTIES SKIP_REGULAR_EXPRESSION "[0-9]+ skipped")

# With the python3 that is on the PATH when they run. Without PyTorch there, those that need it are skipped.
if(TROUPE_PYTHON)
  file(GLOB scripts CONFIGURE_DEPENDS python/test_*.py)
  foreach(script IN LISTS scripts)
    get_filename_component(name ${script} NAME_WE)
    add_test(NAME python/${name} COMMAND env python3 -m pytest -q -p no:cacheprovider ${script})
    set_tests_properties(python/${name} PROPERTIES LABELS python TIMEOUT 1800 RUN_SERIAL ON SKIP_RETURN_CODE 5
      ENVIRONMENT "TEST_TROUPE_BUILD=${PROJECT_BINARY_DIR};PYTHONDONTWRITEBYTECODE=1;PYTHONPATH=${PROJECT_BINARY_DIR}/python")
  endforeach()
endif()
