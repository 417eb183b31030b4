add_library(fuzz_targets STATIC targets.cpp)
troupe_compile_options(fuzz_targets)
target_include_directories(fuzz_targets PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(fuzz_targets PUBLIC troupe_cli)
target_link_libraries(unit_tests PRIVATE fuzz_targets)

if(TROUPE_SANITIZE MATCHES fuzzer)
  troupe_program(fuzzer fuzzer.cpp LINK fuzz_targets -fsanitize=fuzzer)
else()
  add_library(fuzzer OBJECT fuzzer.cpp)  # So that it is compiled and linted.
  troupe_compile_options(fuzzer)
  target_link_libraries(fuzzer PRIVATE fuzz_targets)
endif()
