# The package `troupe`. pip installs it; in a build folder it can be imported from python/ there.

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)
file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR} ${TROUPE_INCLUDE_DIR}/troupe/python SYMBOLIC)

file(GLOB sources CONFIGURE_DEPENDS native/*.cpp)
nanobind_add_module(troupe_python NB_SUPPRESS_WARNINGS NOMINSIZE STABLE_ABI ${sources})
troupe_protos(troupe_python ${TROUPE_INCLUDE_DIR} troupe/python/native/calls.proto)
troupe_compile_flags(troupe_python)
troupe_vectorise(native/bags.cpp)
target_link_libraries(troupe_python PRIVATE troupe::layers troupe::testing)
target_compile_definitions(troupe_python PRIVATE TROUPE_VERSION="${PROJECT_VERSION}")
# Nothing of Troupe's is exported, so nothing clashes with what other modules bring.
target_link_options(troupe_python PRIVATE LINKER:--exclude-libs,ALL)
set(package ${CMAKE_CURRENT_BINARY_DIR}/troupe)
set_target_properties(troupe_python PROPERTIES OUTPUT_NAME _native LIBRARY_OUTPUT_DIRECTORY ${package})

# What protoc makes of a user's schema with a handle in it imports troupe.messages.actor_address_pb2.
set(schema ${TROUPE_INCLUDE_DIR}/troupe/messages/actor_address.proto)
set(address_files ${package}/messages/actor_address_pb2.py ${package}/messages/actor_address.proto)
add_custom_command(OUTPUT ${address_files} DEPENDS ${schema}
  COMMAND protobuf::protoc --proto_path=${TROUPE_INCLUDE_DIR} --python_out=${CMAKE_CURRENT_BINARY_DIR} ${schema}
  COMMAND ${CMAKE_COMMAND} -E copy ${schema} ${package}/messages)
target_sources(troupe_python PRIVATE ${address_files})

if(SKBUILD)
  install(FILES ${address_files} DESTINATION troupe/messages COMPONENT python)
  # Where pip puts cuBLAS.
  set_target_properties(troupe_python troupe_command PROPERTIES INSTALL_RPATH "$ORIGIN/../nvidia/cu13/lib")
  install(TARGETS troupe_python LIBRARY DESTINATION troupe COMPONENT python)
  install(TARGETS troupe_command RUNTIME DESTINATION troupe_command COMPONENT python)
else()
  file(MAKE_DIRECTORY ${package})
  file(GLOB entries CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/troupe troupe/*.py* troupe/py.typed troupe/torch)
  foreach(entry IN LISTS entries)
    file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/troupe/${entry} ${package}/${entry} SYMBOLIC)
  endforeach()
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/troupe_pytest ${package}_pytest SYMBOLIC)
  # What pip makes of the entry points in pyproject.toml.
  file(WRITE ${package}-${PROJECT_VERSION}.dist-info/METADATA "Name: troupe\nVersion: ${PROJECT_VERSION}\n")
  file(WRITE ${package}-${PROJECT_VERSION}.dist-info/entry_points.txt
    "[torch.distributed.backends]\ntroupe = troupe.torch._backend:register\n[pytest11]\ntroupe = troupe_pytest\n")
endif()
