troupe_sources(troupe kernels
  PUBLIC
    backward.hpp device_backend.hpp device_registry.hpp device_set.hpp operation.hpp operator_descriptor.hpp
    operator_registry.hpp operator_schema.hpp reduce_op.hpp
  PRIVATE
    attribute.cpp backward.cpp device_registry.cpp device_set.cpp exact_sum.cpp operation.cpp operator_descriptor.cpp
    operator_registry.cpp operator_schema.cpp sum_tree.cpp workspace.cpp
    cpu/cast.cpp cpu/cpu_backend.cpp cpu/reduce.cpp cpu/thread_pool.cpp cpu/update.cpp
    gpu/arithmetic.cpp gpu/backend.cpp gpu/batch.cpp gpu/ferry.cpp gpu/known_answers.cpp gpu/mirror.cpp gpu/pools.cpp
    operators/arithmetic.cpp operators/find_non_finite.cpp operators/optimizer_kernels.cpp operators/optimizers.cpp
    operators/square_sums.cpp)

# The layers are a library of their own, so that only programs that use them link oneDNN.
add_library(troupe_layers STATIC)
add_library(troupe::layers ALIAS troupe_layers)
troupe_compile_options(troupe_layers)
target_link_libraries(troupe_layers PUBLIC troupe PRIVATE oneDNN::dnnl $<LINK_ONLY:OpenMP::OpenMP_CXX>)
troupe_sources(troupe_layers kernels
  PUBLIC layers.hpp
  PRIVATE layers/activations.cpp layers/fully_connected.cpp layers/losses.cpp)

troupe_vectorise(
  kernels/cpu/cast.cpp kernels/cpu/reduce.cpp kernels/cpu/update.cpp kernels/operators/arithmetic.cpp
  kernels/operators/square_sums.cpp kernels/layers/activations.cpp kernels/layers/fully_connected.cpp)
# SSE4 serves the CPUs that SSSE3 would, nearly all of them, and each target costs compile time.
target_compile_definitions(troupe PRIVATE HWY_DISABLED_TARGETS=HWY_SSSE3)
