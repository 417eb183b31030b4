#pragma once

#include <troupe/runtime/loop/environment.hpp>

#include <cstdint>
#include <memory>

namespace caf {
class actor_system;
class actor_system_config;
class error;
class execution_unit;
class node_id;
}  // namespace caf

namespace troupe {

/// A node's CAF actor system. It has no thread, socket or clock of its own: its actors run as tasks of the
/// environment's loop. Make and destroy it with the loop lock.
class caf_host {
public:
  caf_host(environment& home, std::uint64_t node_id);
  ~caf_host();

  [[nodiscard]] caf::actor_system& system() noexcept { return *system_; }

  /// The context to enqueue messages with.
  [[nodiscard]] caf::execution_unit& executor();

  /// For registering types.
  [[nodiscard]] caf::actor_system_config& config() noexcept { return *config_; }

  /// Ends the actors that users have spawned through CAF's own functions.
  void end_plain_actors(const caf::error& reason);

private:
  std::unique_ptr<caf::actor_system_config> config_;
  std::unique_ptr<caf::actor_system> system_;
};

[[nodiscard]] caf::node_id to_caf_node(std::uint64_t node);

/// 0 if it is the id of no Troupe node.
[[nodiscard]] std::uint64_t from_caf_node(const caf::node_id& node);

}  // namespace troupe
