#pragma once

#include <troupe/runtime/caf/channel.hpp>
#include <troupe/runtime/environment.hpp>

#include <cstdint>
#include <memory>

namespace caf {
class actor_system;
class actor_system_config;
class execution_unit;
}  // namespace caf

namespace troupe {

/// A node's CAF actor system. It has no thread, socket or clock of its own: its actors run as tasks of the
/// environment's loop. Make and destroy it with the baton.
class caf_host final : public channel_factory {
public:
  caf_host(environment& home, std::uint64_t node_id);
  ~caf_host() override;

  [[nodiscard]] caf::actor_system& system() noexcept { return *system_; }

  /// The context to enqueue messages with.
  [[nodiscard]] caf::execution_unit& executor();

  [[nodiscard]] std::unique_ptr<channel> open(std::unique_ptr<stream> connection, bool dialled,
                                              channel_events& events) override;

private:
  std::unique_ptr<caf::actor_system_config> config_;
  std::unique_ptr<caf::actor_system> system_;
  std::int64_t channels_opened_ = 0;
};

/// Registers the one type that crosses CAF's network layer.
void register_channel_types(caf::actor_system_config& config);

}  // namespace troupe
