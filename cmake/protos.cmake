# Protobuf schemas, Troupe's and its users'.

set(TROUPE_GENERATED_DIR ${PROJECT_BINARY_DIR}/generated CACHE INTERNAL "")

# troupe_protos(TARGET ROOT files...) compiles ROOT/a/b.proto to a header included as <a/b.pb.h>.
function(troupe_protos target root)
  # A folder for each target, since two may have a messages.proto. Troupe's own share one.
  set(generated ${CMAKE_CURRENT_BINARY_DIR}/${target}_protos)
  if(root STREQUAL TROUPE_INCLUDE_DIR)
    set(generated ${TROUPE_GENERATED_DIR})
  endif()
  file(MAKE_DIRECTORY ${generated})
  get_filename_component(root ${root} ABSOLUTE)
  foreach(proto IN LISTS ARGN)
    string(REGEX REPLACE "\\.proto$" ".pb" stem ${generated}/${proto})
    add_custom_command(OUTPUT ${stem}.cc ${stem}.h
      COMMAND protobuf::protoc --cpp_out=${generated} -I${root} -I${TROUPE_INCLUDE_DIR} ${root}/${proto}
      DEPENDS ${root}/${proto}
      COMMENT "Compiling ${proto}")
    target_sources(${target} PRIVATE ${stem}.cc ${stem}.h)
    set_source_files_properties(${stem}.cc TARGET_DIRECTORY ${target} PROPERTIES COMPILE_OPTIONS -w)
  endforeach()
  target_include_directories(${target} SYSTEM PUBLIC $<BUILD_INTERFACE:${generated}>)
endfunction()
