#include <troupe/assembly/start_node.hpp>
#include <troupe/runtime/testing/actor_kit.hpp>
#include <troupe/runtime/testing/cluster.hpp>
#include <troupe/runtime/testing/simulator/simulation.hpp>

namespace troupe::testing {

actor_kit::actor_kit(std::optional<std::uint64_t> seed)
    : simulation_{std::make_shared<simulation>(seed, duration{}, cluster_options{}.max_events)},
      node_{start_node(simulation_->start_process(0), {})} {
  settle();
}

actor_kit::~actor_kit() {
  simulation_->shut_down();
}

bool actor_kit::step() {
  detail::check_may_block().value();
  return simulation_->world.step();
}

void actor_kit::advance(duration length) {
  const time_point now = simulation_->world.now();
  const time_point horizon = now + std::min(length, time_point::max() - now - duration{1});
  while (step() || simulation_->world.skip_ahead(horizon)) {
    simulation_->count_step();
  }
}

void actor_kit::fail(const std::string& cause) const {
  throw failure{cause + simulation_->report()};
}

}  // namespace troupe::testing
