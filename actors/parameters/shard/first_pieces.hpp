#pragma once

#include <troupe/actors/parameters/shard/shard_engine.hpp>

namespace troupe {

/// Starts the shard of a run that has no checkpoint. Its pieces come from the trainer that the order names, a
/// few at a time, and then from the order's warm start.
[[nodiscard]] future<std::shared_ptr<shard_engine>> start_from_trainer(actor_context& self,
                                                                       const proto::Resume& order);

}  // namespace troupe
