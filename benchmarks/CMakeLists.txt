troupe_program(bench_calls calls.cpp)
troupe_protos(bench_calls ${PROJECT_SOURCE_DIR} benchmarks/calls.proto)
troupe_program(bench_simulation simulation.cpp LINK troupe::testing)
troupe_program(bench_collectives collectives.cpp)
troupe_vectorise(collectives.cpp)  # Its filling and checking, like the peers'.
troupe_program(bench_stalls stalls.cpp)
troupe_program(bench_meter meter.cpp)
troupe_program(bench_service service.cpp)
troupe_program(bench_updates updates.cpp)
troupe_program(bench_recovery recovery.cpp)
troupe_program(bench_growth growth.cpp)
troupe_program(bench_gpu gpu.cpp LINK troupe::testing)
troupe_program(bench_tensors tensors.cpp LINK troupe::testing)
troupe_program(bench_caf peers/caf_calls.cpp LINK CAF::io)
troupe_program(bench_socket peers/bare_socket.cpp)
add_custom_target(benchmarks DEPENDS
  bench_caf bench_calls bench_collectives bench_gpu bench_recovery bench_service bench_simulation bench_socket
  bench_growth bench_meter bench_stalls bench_tensors bench_updates)

# Only on request: FindMPI fails, even if quiet, where Debian has mpirun without its headers.
option(TROUPE_BUILD_PEERS "Build the benchmarks of Open MPI and Gloo, for this very CPU" OFF)
if(NOT TROUPE_BUILD_PEERS)
  return()
endif()

function(troupe_peer name source)
  add_executable(${name} ${source})
  target_compile_features(${name} PRIVATE cxx_std_20)
  target_compile_options(${name} PRIVATE -O3 -march=native -Wall -Wextra $<$<BOOL:${TROUPE_WARNINGS_AS_ERRORS}>:-Werror>)
  target_link_libraries(${name} PRIVATE ${ARGN})
  add_dependencies(benchmarks ${name})
endfunction()

set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI REQUIRED COMPONENTS CXX)
find_library(GLOO_LIBRARY gloo REQUIRED)
troupe_peer(bench_mpi peers/mpi_collectives.cpp MPI::MPI_CXX)
troupe_peer(bench_mpi_step peers/mpi_step.cpp MPI::MPI_CXX troupe::troupe fmt::fmt)
troupe_peer(bench_gloo peers/gloo_collectives.cpp ${GLOO_LIBRARY} Threads::Threads)
