troupe_program(hello hello.cpp)
troupe_program(allreduce allreduce.cpp)
troupe_program(federated_averaging federated_averaging.cpp LINK ZLIB::ZLIB)
troupe_program(custom_operator custom_operator.cpp)
troupe_program(logistic_regression logistic_regression.cpp)

troupe_program(cart_pole cart_pole/main.cpp)
troupe_protos(cart_pole ${CMAKE_CURRENT_SOURCE_DIR} cart_pole/messages.proto)

find_package(Boost REQUIRED COMPONENTS unit_test_framework)
troupe_program(ordering_bug ordering_bug/test.cpp LINK troupe::testing Boost::unit_test_framework)
troupe_protos(ordering_bug ${CMAKE_CURRENT_SOURCE_DIR} ordering_bug/messages.proto)
