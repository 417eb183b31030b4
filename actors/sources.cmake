troupe_sources(troupe actors
  PUBLIC
    checkpoints/options.hpp collectives/group.hpp devices/device.hpp devices/device_manager.hpp parameters/options.hpp
    parameters/parameter_client.hpp training/slice.hpp training/training.hpp
  PRIVATE
    checkpoints/folder.cpp checkpoints/keeper.cpp checkpoints/manifest.cpp checkpoints/safetensors.cpp
    checkpoints/shard_file.cpp checkpoints/stored_tensors.cpp
    collectives/coordinator.cpp collectives/courier.cpp collectives/elements.cpp collectives/flows.cpp
    collectives/gpu_batches.cpp collectives/gpu_staging.cpp
    collectives/group.cpp collectives/group_client.cpp collectives/group_engine.cpp collectives/junction.cpp
    collectives/opening.cpp collectives/pipeline.cpp collectives/registrar.cpp collectives/request.cpp
    collectives/signature.cpp collectives/track.cpp
    devices/device.cpp devices/device_actor.cpp devices/device_manager.cpp devices/gpu_reducer.cpp
    devices/operator_list.cpp devices/porter.cpp
    parameters/attendance.cpp
    parameters/catalog.cpp parameters/catalog_builder.cpp parameters/client_session.cpp parameters/exchange.cpp
    parameters/optimizer.cpp parameters/options.cpp parameters/parameter_client.cpp parameters/request_builder.cpp
    parameters/round_table.cpp parameters/row_store.cpp parameters/shard.cpp parameters/shard_engine.cpp
    parameters/shard_finder.cpp parameters/shard_set.cpp parameters/shard_store.cpp parameters/shard_transfer.cpp
    parameters/shard_work.cpp parameters/tallies.cpp parameters/update_plan.cpp
    recovery/custodian.cpp recovery/image.cpp recovery/placement.cpp recovery/restorer.cpp recovery/service_guard.cpp
    recovery/vault.cpp
    training/archive.cpp training/direction.cpp training/direction_members.cpp training/director.cpp
    training/enrolment.cpp training/roll.cpp training/step_meter.cpp
    training/partial_sums.cpp training/plan.cpp training/schedule.cpp training/slice.cpp training/step_saver.cpp
    training/trainer.cpp training/training.cpp training/training_state.cpp)

troupe_sources(troupe_testing actors PUBLIC devices/fake_gpu.hpp PRIVATE devices/fake_gpu.cpp)
troupe_sources(troupe_testing kernels PRIVATE gpu/fake_driver.cpp gpu/host_grid.cpp)
# The kernels move elements of any type as words.
set_source_files_properties(kernels/gpu/host_grid.cpp PROPERTIES
  COMPILE_OPTIONS "-O1;-fno-strict-aliasing" SKIP_PRECOMPILE_HEADERS ON)
