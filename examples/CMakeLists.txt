troupe_program(hello hello.cpp)
troupe_program(allreduce allreduce.cpp)
troupe_program(federated_averaging federated_averaging.cpp LINK ZLIB::ZLIB)
troupe_program(custom_operator custom_operator.cpp)
troupe_program(logistic_regression logistic_regression.cpp)
troupe_program(push_pull push_pull.cpp)
troupe_program(caf_program caf_program.cpp)
troupe_program(next_word next_word.cpp)
troupe_vectorise(next_word.cpp)

troupe_program(counter counter/main.cpp)
troupe_protos(counter ${CMAKE_CURRENT_SOURCE_DIR} counter/messages.proto)

troupe_program(cart_pole cart_pole/main.cpp)
troupe_protos(cart_pole ${CMAKE_CURRENT_SOURCE_DIR} cart_pole/messages.proto)

find_package(Boost REQUIRED COMPONENTS unit_test_framework)
troupe_program(ordering_bug ordering_bug/test.cpp LINK troupe::testing Boost::unit_test_framework)
troupe_protos(ordering_bug ${CMAKE_CURRENT_SOURCE_DIR} ordering_bug/messages.proto)

troupe_program(pipeline pipeline/main.cpp LINK troupe::layers)
troupe_protos(pipeline ${CMAKE_CURRENT_SOURCE_DIR} pipeline/messages.proto)
troupe_program(pipeline_test pipeline/test.cpp LINK troupe::layers troupe::testing Boost::unit_test_framework)
troupe_protos(pipeline_test ${CMAKE_CURRENT_SOURCE_DIR} pipeline/messages.proto)

# libtorch is looked for in CMAKE_PREFIX_PATH, and in PyTorch's package for the python3 on the PATH. Its own CMake
# package is not used, since that of a build for CUDA demands the toolkit, and this example needs only the CPU.
execute_process(
  COMMAND python3 -c "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
  OUTPUT_VARIABLE torch_package OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_path(TROUPE_TORCH_INCLUDE torch/csrc/autograd/autograd.h HINTS ${torch_package}/include)
find_library(TROUPE_TORCH_LIBRARY torch_cpu HINTS ${torch_package}/lib)
find_library(TROUPE_C10_LIBRARY c10 HINTS ${torch_package}/lib)
if(TROUPE_TORCH_INCLUDE AND TROUPE_TORCH_LIBRARY AND TROUPE_C10_LIBRARY)
  add_executable(libtorch_cnn libtorch_cnn.cpp)
  troupe_compile_flags(libtorch_cnn)
  # After the system's headers, because libtorch brings those of another Protobuf.
  target_compile_options(libtorch_cnn PRIVATE -idirafter${TROUPE_TORCH_INCLUDE})
  target_link_libraries(libtorch_cnn PRIVATE troupe::troupe ${TROUPE_TORCH_LIBRARY} ${TROUPE_C10_LIBRARY} ZLIB::ZLIB)
endif()

# The starter is a project of its own. Here it is only compiled, for the warnings and the linter.
add_library(starter OBJECT starter/main.cpp starter/test.cpp)
troupe_compile_flags(starter)
target_link_libraries(starter PRIVATE troupe::testing Boost::unit_test_framework)
