#include <troupe/runtime/messaging/actor_table.hpp>
#include <troupe/runtime/messaging/local_actor.hpp>
#include <troupe/runtime/messaging/relay.hpp>
#include <troupe/runtime/messaging/router.hpp>

#include <caf/actor_registry.hpp>
#include <caf/actor_system.hpp>

#include <random>

namespace troupe {
namespace {

constexpr std::size_t remembered_failures = 1024;

std::uint64_t actor_seed(std::uint64_t seed, int rank, std::uint64_t number) {
  std::seed_seq parts{seed, seed >> 32U, static_cast<std::uint64_t>(rank), number, number >> 32U};
  std::array<std::uint32_t, 2> halves{};
  parts.generate(halves.begin(), halves.end());
  return (std::uint64_t{halves[0]} << 32U) | halves[1];
}

/// An actor of this node that `spawn` has not started, or one that has ended.
class plain_actor final : public endpoint {
public:
  plain_actor(router& owner, actor_address address, std::string name, detail::any_actor handle)
      : endpoint{owner, address, std::move(name), owner.self().rank()}, handle_{std::move(handle)} {}

  void deliver(caf::mailbox_element_ptr& letter) override { handle_->enqueue(std::move(letter), nullptr); }

private:
  detail::any_actor handle_;
};

}  // namespace

detail::any_actor actor_table::spawn(const detail::actor_recipe& recipe,
                                     std::optional<std::uint64_t> number) {
  if (closing_) {
    fail(errc::lost_peer, "{} is leaving the job", to_string(owner_.self()));
  }
  owner_.codecs().learn(recipe.codecs);
  const actor_address address{owner_.self().node(), number ? *number : ++last_number_};
  const auto actor = actors_[address.actor] = std::make_shared<local_actor>(
      owner_, address, recipe, actor_seed(seed_, owner_.self().rank(), address.actor));
  return actor->start(recipe);
}

local_actor* actor_table::find(std::uint64_t number) const {
  const auto found = actors_.find(number);
  return found != actors_.end() ? found->second.get() : nullptr;
}

detail::any_actor actor_table::resolve(actor_address address, std::string_view name) {
  if (address.node != owner_.self().node()) {
    detail::any_actor proxy = owner_.network().proxy_for(address);
    endpoint_of(proxy)->name_if_nameless(name);
    return proxy;
  }
  if (detail::any_actor alive = owner_.caf().system().registry().get(address.caf_id())) {
    return alive;
  }
  const auto ended = std::make_shared<plain_actor>(owner_, address, std::string{name}, nullptr);
  owner_.end(*ended, outcome_of_ended(address.actor));
  return make_stand_in(ended);
}

std::shared_ptr<endpoint> actor_table::endpoint_of(const detail::any_actor& handle) {
  if (!handle) {
    refuse("the actor handle is empty");
  }
  const auto* holder = dynamic_cast<const endpoint_holder*>(handle->get());
  if (handle->home_system != &owner_.caf().system() ||
      (holder != nullptr && &holder->target->owner() != &owner_)) {
    refuse(
        "the handle of {} belongs to another node; pass its address_of, or give the actor a name and find it",
        holder != nullptr ? holder->target->label() : "a CAF actor");
  }
  if (holder != nullptr) {
    return holder->target;
  }
  const caf::actor_id id = handle->id();
  if (const auto known = plain_actors_.find(id); known != plain_actors_.end()) {
    return known->second;
  }
  auto made = plain_actors_[id] = std::make_shared<plain_actor>(
      owner_, actor_address::from_caf(owner_.self().node(), id), "a CAF actor", handle);
  handle->home_system->registry().put(id, handle);
  handle->get()->attach_functor(
      [this, id, loop = owner_.loop(), lifetime = owner_.lifetime()](const caf::error& reason) {
        const detail::loop_guard guard{loop.get()};
        if (!lifetime.expired()) {
          owner_.end(*plain_actors_.extract(id).mapped(), from_exit_reason(reason));
        }
      });
  return made;
}

void actor_table::remove(std::uint64_t number, const result<void>& outcome) {
  if (actors_.erase(number) > 0 && !outcome) {
    recent_failures_.emplace(number, outcome.failure());
    if (recent_failures_.size() > remembered_failures) {
      recent_failures_.erase(recent_failures_.begin());
    }
  }
}

result<void> actor_table::outcome_of_ended(std::uint64_t number) const {
  const auto failed = recent_failures_.find(number);
  return failed == recent_failures_.end() ? result<void>{} : failed->second;
}

void actor_table::stop(selection which) {
  closing_ = true;
  const error reason{errc::lost_peer, "its node has left the job"};
  for (const auto& [number, actor] : actors_) {
    if (which == selection::services_too || number < actor_address::first_service) {
      actor->finish(reason);
    }
  }
  owner_.caf().end_plain_actors(reject(reason));
}

bool actor_table::has_spawned_actors() const {
  return !actors_.empty() && actors_.begin()->first < actor_address::first_service;
}

void actor_table::release_threads() {
  for (const auto& [number, actor] : actors_) {
    actor->release_thread();
  }
}

}  // namespace troupe
