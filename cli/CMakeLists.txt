file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR} ${TROUPE_INCLUDE_DIR}/troupe/cli SYMBOLIC)

# The default network is an ordinary model file, compiled in as a string.
file(READ train/default_model.txtpb default_model)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS train/default_model.txtpb)
file(CONFIGURE OUTPUT ${TROUPE_GENERATED_DIR}/troupe/cli/train/default_model.inc
  CONTENT "R\"model(${default_model})model\"" @ONLY)

# Everything but the flags, so that tests can link it.
add_library(troupe_cli STATIC
  certs.cpp checkpoint.cpp listings.cpp run.cpp status.cpp
  data/array_file.cpp data/array_source.cpp data/data_files.cpp data/dataset.cpp data/weights_file.cpp
  launch/child_processes.cpp launch/head_redial.cpp launch/job_output.cpp launch/launcher.cpp launch/launcher_node.cpp launch/orphans.cpp
  train/job_plan.cpp train/job_progress.cpp train/join.cpp train/lead.cpp train/model_file.cpp
  train/model_syntax.cpp train/monitor.cpp train/progress_display.cpp train/train.cpp
  train/worker.cpp)
troupe_compile_options(troupe_cli)
troupe_protos(troupe_cli ${TROUPE_INCLUDE_DIR} troupe/cli/train/train.proto)
target_link_libraries(troupe_cli
  PUBLIC troupe::layers nlohmann_json::nlohmann_json
  PRIVATE OpenSSL::Crypto ZLIB::ZLIB libzip::zip)
troupe_vectorise(train/worker.cpp)  # For the scaling of pixels.

# A test links this with fake GPUs.
add_library(troupe_main OBJECT main.cpp)
troupe_compile_options(troupe_main)
target_link_libraries(troupe_main PUBLIC troupe_cli PRIVATE CLI11::CLI11)
target_compile_definitions(troupe_main PRIVATE TROUPE_VERSION="${PROJECT_VERSION}")

add_executable(troupe_command)
target_link_libraries(troupe_command PRIVATE troupe_main)
set_target_properties(troupe_command PROPERTIES OUTPUT_NAME troupe)
