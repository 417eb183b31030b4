#pragma once

#include <troupe/runtime/messaging/endpoint.hpp>

#include <map>
#include <memory>

namespace troupe {

class local_actor;

/// The actors of one node, and the way from handles and addresses to endpoints.
class actor_table {
public:
  actor_table(router& owner, std::uint64_t seed) : owner_{owner}, seed_{seed} {}

  /// Without a `number` it takes the next.
  detail::any_actor spawn(const detail::actor_recipe& recipe,
                          std::optional<std::uint64_t> number = std::nullopt);

  /// Null unless it lives.
  [[nodiscard]] local_actor* find(std::uint64_t number) const;

  /// A handle to the actor at `address`, wherever it is and whether or not it lives. `name` is what errors
  /// are to call it, if they have no name for it yet.
  [[nodiscard]] detail::any_actor resolve(actor_address address, std::string_view name);

  /// Throws if the handle is null or another node's.
  [[nodiscard]] std::shared_ptr<endpoint> endpoint_of(const detail::any_actor& handle);

  /// An actor of this node has ended.
  void remove(std::uint64_t number, const result<void>& outcome);

  /// Only the latest failures are remembered. Older ones count as normal ends.
  [[nodiscard]] result<void> outcome_of_ended(std::uint64_t number) const;

  enum class selection : std::uint8_t { spawned, services_too };

  /// Refuses new actors, and asks these to end. Plain CAF actors end at once.
  void stop(selection which);
  [[nodiscard]] bool has_spawned_actors() const;
  [[nodiscard]] bool closing() const noexcept { return closing_; }

  /// Actors that have threads of their own go on without them.
  void release_threads();

private:
  router& owner_;
  std::uint64_t seed_;
  std::map<std::uint64_t, std::shared_ptr<local_actor>> actors_;
  std::map<caf::actor_id, std::shared_ptr<endpoint>>
      plain_actors_;               // Those that Troupe's functions were given.
  std::uint64_t last_number_ = 4;  // Each actor's generator depends on its number, so this start must stay.
  std::map<std::uint64_t, error> recent_failures_;
  bool closing_ = false;
};

}  // namespace troupe
