troupe_sources(troupe actors
  PUBLIC collectives/group.hpp devices/device.hpp devices/device_manager.hpp training/slice.hpp training/training.hpp
  PRIVATE
    collectives/coordinator.cpp collectives/courier.cpp collectives/elements.cpp collectives/flows.cpp
    collectives/group.cpp collectives/group_client.cpp collectives/group_engine.cpp collectives/junction.cpp
    collectives/opening.cpp collectives/pipeline.cpp collectives/registrar.cpp collectives/request.cpp
    collectives/signature.cpp collectives/track.cpp
    devices/device.cpp devices/device_actor.cpp devices/device_manager.cpp
    parameters/shard.cpp parameters/step_barrier.cpp
    training/parameter_layout.cpp training/partial_sums.cpp training/plan.cpp training/schedule.cpp training/slice.cpp
    training/trainer.cpp training/training.cpp)
