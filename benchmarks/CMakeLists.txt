troupe_program(bench_calls calls.cpp)
troupe_protos(bench_calls ${PROJECT_SOURCE_DIR} benchmarks/calls.proto)
troupe_program(bench_simulation simulation.cpp LINK troupe::testing)
add_custom_target(benchmarks DEPENDS bench_calls bench_simulation)
