#pragma once

#include <troupe/runtime/testing/cluster.hpp>
#include <troupe/runtime/testing/simulator/world.hpp>

namespace troupe::testing {

/// Turns the counts in `options.faults` into a script, with choices from the world's seed. `spares_rank_0` is
/// read when a fault strikes.
void plan_faults(cluster& target, world& chance, const cluster_options& options, const bool& spares_rank_0);

}  // namespace troupe::testing
