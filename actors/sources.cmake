troupe_sources(troupe actors
  PUBLIC devices/device.hpp devices/device_manager.hpp training/slice.hpp training/training.hpp
  PRIVATE
    devices/device.cpp devices/device_actor.cpp devices/device_manager.cpp
    parameters/shard.cpp parameters/step_barrier.cpp
    training/parameter_layout.cpp training/partial_sums.cpp training/plan.cpp training/schedule.cpp training/slice.cpp
    training/trainer.cpp training/training.cpp)
