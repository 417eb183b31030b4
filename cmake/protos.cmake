# Protobuf schemas, Troupe's and its users'.

set(TROUPE_GENERATED_DIR ${PROJECT_BINARY_DIR}/generated CACHE INTERNAL "")
file(MAKE_DIRECTORY ${TROUPE_GENERATED_DIR})

# troupe_protos(TARGET ROOT files...) compiles ROOT/a/b.proto to a header included as <a/b.pb.h>.
function(troupe_protos target root)
  foreach(proto IN LISTS ARGN)
    string(REGEX REPLACE "\\.proto$" ".pb" stem ${TROUPE_GENERATED_DIR}/${proto})
    add_custom_command(OUTPUT ${stem}.cc ${stem}.h
      COMMAND protobuf::protoc --cpp_out=${TROUPE_GENERATED_DIR} -I${root} -I${TROUPE_INCLUDE_DIR} ${root}/${proto}
      DEPENDS ${root}/${proto}
      COMMENT "Compiling ${proto}")
    target_sources(${target} PRIVATE ${stem}.cc ${stem}.h)
    set_source_files_properties(${stem}.cc TARGET_DIRECTORY ${target} PROPERTIES COMPILE_OPTIONS -w)
  endforeach()
  target_include_directories(${target} SYSTEM PUBLIC $<BUILD_INTERFACE:${TROUPE_GENERATED_DIR}>)
endfunction()
