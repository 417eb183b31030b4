add_library(gpu_test_cases OBJECT
  actor_test.cpp arithmetic_test.cpp cards_test.cpp clients_test.cpp grid_test.cpp main.cpp nccl_test.cpp
  staging_test.cpp trust_test.cpp)
troupe_compile_flags(gpu_test_cases)
target_link_libraries(gpu_test_cases PUBLIC test_support)
target_precompile_headers(gpu_test_cases REUSE_FROM test_support)

add_executable(gpu_tests)
target_link_libraries(gpu_tests PRIVATE gpu_test_cases)

# The same, with the kernels' bodies under the sanitizers in every build. CUDA does not start under them.
set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
add_executable(gpu_tests_sanitized ${PROJECT_SOURCE_DIR}/kernels/testing/host_grid.cpp)
troupe_compile_flags(gpu_tests_sanitized)
target_compile_options(gpu_tests_sanitized PRIVATE ${sanitizers} -g1)
target_link_options(gpu_tests_sanitized PRIVATE ${sanitizers})
target_link_libraries(gpu_tests_sanitized PRIVATE gpu_test_cases)

set(conformance --run_test=arithmetic_test,clients_test --)
add_test(NAME gpu/conformance_on_cpu COMMAND gpu_tests ${conformance} cpu)
add_test(NAME gpu/conformance_on_fake_gpu COMMAND gpu_tests_sanitized ${conformance} fake)
add_test(NAME gpu/conformance_on_gpu COMMAND gpu_tests ${conformance} gpu)
foreach(suite IN ITEMS actor_test cards_test grid_test nccl_test staging_test trust_test)
  add_test(NAME gpu/${suite} COMMAND gpu_tests_sanitized --run_test=${suite})
endforeach()
get_property(all DIRECTORY PROPERTY TESTS)
set_tests_properties(${all} PROPERTIES LABELS gpu TIMEOUT 900 SKIP_RETURN_CODE 77)
