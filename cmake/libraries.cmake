# The libraries. Each layer links only those below it. The headers at the top of a folder are its API.

troupe_library(troupe_messages messages PUBLIC *.hpp PRIVATE */*.cpp)
file(GLOB schemas CONFIGURE_DEPENDS RELATIVE ${TROUPE_INCLUDE_DIR}
  ${TROUPE_INCLUDE_DIR}/troupe/messages/*.proto ${TROUPE_INCLUDE_DIR}/troupe/messages/schemas/*.proto)
troupe_protos(troupe_messages ${TROUPE_INCLUDE_DIR} ${schemas})
target_link_libraries(troupe_messages
  PUBLIC protobuf::libprotobuf Threads::Threads
  PRIVATE hwy::hwy $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)

troupe_library(troupe_kernels kernels
  PUBLIC backward.hpp device_*.hpp operat*.hpp reduce_op.hpp
  PRIVATE arithmetic/*.cpp cpu/*.cpp gpu/*.cpp operators/*.cpp programs/*.cpp)
target_link_libraries(troupe_kernels PUBLIC troupe_messages PRIVATE absl::flat_hash_map hwy::hwy)

troupe_library(troupe_runtime runtime PUBLIC *.hpp loop/future_state.hpp PRIVATE */*.cpp)
target_link_libraries(troupe_runtime
  PUBLIC troupe_messages CAF::core
  PRIVATE CAF::io OpenSSL::SSL $<BUILD_INTERFACE:nlohmann_json::nlohmann_json> prometheus::core xxHash::xxhash)

troupe_library(troupe_actors actors
  PUBLIC checkpoints/*.hpp collectives/*.hpp devices/device*.hpp parameters/*.hpp training/*.hpp
  PRIVATE checkpoints/*/*.cpp collectives/*/*.cpp devices/actor/*.cpp devices/cards/*.cpp devices/client/*.cpp
    parameters/*/*.cpp recovery/*.cpp training/*/*.cpp)
target_link_libraries(troupe_actors
  PUBLIC troupe_kernels troupe_runtime
  PRIVATE absl::flat_hash_map $<BUILD_INTERFACE:nlohmann_json::nlohmann_json> xxHash::xxhash)

# What users link: all of the above, and the start of a node, which tells the runtime of the actors on a job's head.
troupe_library(troupe assembly PRIVATE *.cpp)
add_library(troupe::troupe ALIAS troupe)
target_link_libraries(troupe PUBLIC troupe_actors)

# Apart, so that only programs that use the layers of networks link oneDNN.
troupe_library(troupe_layers kernels PUBLIC layers.hpp PRIVATE layers/*.cpp)
add_library(troupe::layers ALIAS troupe_layers)
target_link_libraries(troupe_layers PUBLIC troupe PRIVATE oneDNN::dnnl $<LINK_ONLY:OpenMP::OpenMP_CXX>)

troupe_library(troupe_testing runtime PUBLIC testing/*.hpp PRIVATE testing/*/*.cpp)
troupe_library(troupe_testing kernels PRIVATE testing/*.cpp)
troupe_library(troupe_testing actors PUBLIC devices/fake_gpu.hpp PRIVATE devices/testing/*.cpp)
add_library(troupe::testing ALIAS troupe_testing)
target_link_libraries(troupe_testing PUBLIC troupe)

troupe_vectorise(
  messages/arrays/copy_bytes.cpp actors/parameters/tables/row_batch.cpp
  kernels/cpu/cast.cpp kernels/cpu/reduce.cpp kernels/cpu/update.cpp kernels/operators/arithmetic.cpp
  kernels/operators/square_sums.cpp kernels/layers/activations.cpp kernels/layers/fully_connected.cpp)
foreach(target IN ITEMS troupe_messages troupe_kernels)
  # SSE4 serves the CPUs that SSSE3 would, nearly all of them, and each target costs compile time.
  target_compile_definitions(${target} PRIVATE HWY_DISABLED_TARGETS=HWY_SSSE3)
endforeach()
# The kernels move elements of any type as words.
set_source_files_properties(kernels/testing/host_grid.cpp PROPERTIES
  COMPILE_OPTIONS "-O1;-fno-strict-aliasing" SKIP_PRECOMPILE_HEADERS ON)
