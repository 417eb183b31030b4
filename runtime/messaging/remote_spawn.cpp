// Both ends of starting an actor on another node. That node's agent is in between.

#include <troupe/runtime/actor_group.hpp>
#include <troupe/runtime/membership/membership.hpp>
#include <troupe/runtime/membership/offer_table.hpp>
#include <troupe/runtime/messaging/router.hpp>
#include <troupe/runtime/node/node_core.hpp>

namespace troupe {
namespace {

/// An orphan would live on beside its successor, and take the calls of those who knew it by name.
void tie_to_supervisor(node& home, const detail::any_actor& child, std::uint64_t supervisor) {
  actor_table& actors = node_core::of(home).messaging().actors();
  const auto owner = actors.endpoint_of(detail::erase(agent_on(home, supervisor)));
  const std::uint64_t ticket =
      owner->watch([&home, child](const result<void>&) { std::ignore = detail::stop(home, child); });
  actors.endpoint_of(child)->watch([owner, ticket](const result<void>&) { owner->unwatch(ticket); });
}

}  // namespace

void detail::offer(node& home, const std::string& type, const std::type_info& state, spawn_function start) {
  node_access(home)->offers().add(
      type, state, [start = std::move(start)](node& host, message<proto::Spawn>& request) {
        const proto::Spawn& order = request.body;
        const actor_place place{order.index(), {order.ranks().begin(), order.ranks().end()}, order.group()};
        const any_actor started = start(host, order.arguments(), std::move(request.arrays),
                                        place.ranks.empty() ? std::nullopt : std::optional{place});
        if (order.supervisor() != 0) {
          tie_to_supervisor(host, started, order.supervisor());
        }
        return address_of(host, started, {});
      });
}

future<detail::any_actor> detail::spawn_on(node& home, int rank, const spawn_request& request) {
  const node_access core{home};
  const result<std::uint64_t> host = core->job().node_of_rank(rank);
  if (!host) {
    return ready_future<any_actor>(host.failure());
  }
  message<proto::Spawn> spawn{{}, request.arrays};
  spawn.body.set_type(request.type);
  spawn.body.set_arguments(request.arguments);
  spawn.body.set_supervisor(request.supervised && host.value() != home.id() ? home.id() : 0);
  if (request.place) {
    spawn.body.set_index(request.place->index);
    spawn.body.mutable_ranks()->Add(request.place->ranks.begin(), request.place->ranks.end());
    spawn.body.set_group(request.place->group);
  }
  return call_async(home, agent_on(home, host.value()), std::move(spawn))
      .waiting_for(fmt::format("rank {} to call offer<{}>", rank, request.type))
      .then([&own = core->handle(), codecs = request.codecs](const message<proto::ActorAddress>& started) {
        return handle_at(own, started.body, codecs);
      });
}

future<std::vector<detail::any_actor>> detail::spawn_group(node& home, const std::vector<int>& ranks,
                                                           spawn_request request) {
  const node_access core{home};
  request.place = {0, ranks, fmt::format("{:016x}", home.random_number())};
  // Those that have started are stopped at the first failure, and those that start later at once.
  struct attempt_state {
    std::vector<any_actor> started;
    bool has_failed = false;
  };
  const auto state = std::make_shared<attempt_state>();
  const auto stop_if_failed = [state] {
    for (; state->has_failed && !state->started.empty(); state->started.pop_back()) {
      // Unlike `stop`, this reaches a member that holds its messages until the others are there.
      state->started.back()->enqueue(
          nullptr, caf::make_message_id(),
          caf::make_message(caf::exit_msg{
              nullptr, reject({errc::cancelled, "another member of its group could not start"})}),
          nullptr);
    }
  };
  std::vector<future<any_actor>> members;
  for (const int rank : ranks) {
    members.push_back(spawn_on(home, rank, request).then([state, stop_if_failed](any_actor member) {
      state->started.push_back(member);
      stop_if_failed();
      return member;
    }));
    ++request.place->index;
  }
  return when_all(std::move(members))
      .then_result([state, stop_if_failed](result<std::vector<any_actor>> all) {
        state->has_failed = !all;
        stop_if_failed();
        return all;
      });
}

}  // namespace troupe
