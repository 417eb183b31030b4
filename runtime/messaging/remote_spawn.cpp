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

std::string awaited_offer(int rank, const std::string& type) {
  return fmt::format("rank {} to call offer<{}>", rank, type);
}

/// The members of a group that are still starting. They end if one cannot, since they may be waiting for it.
class group_start : public std::enable_shared_from_this<group_start> {
public:
  void add(const detail::any_actor& member) {
    starting_.push_back(member);
    if (cause_) {
      give_up(*cause_);
    }
  }

  /// For members that have been made, and may still hold their messages.
  void follow(node& home) {
    for (const detail::any_actor& member : std::vector{starting_}) {
      call_async(home, caf::actor_cast<actor<takes<proto::Ping>>>(member), message<proto::Ping>{},
                 no_time_limit)
          .on_ready([self = shared_from_this(), member](const result<void>& started) {
            std::erase(self->starting_, member);
            if (!started) {
              self->give_up(started.failure());
            }
          });
    }
  }

  void give_up(const error& failure) {
    cause_ = cause_.value_or(failure);
    const caf::exit_msg order{nullptr, reject(cause_->during("its group could not start"))};
    for (const detail::any_actor& member : std::exchange(starting_, {})) {  // A `stop` would be held.
      member->enqueue(nullptr, caf::make_message_id(), caf::make_message(order), nullptr);
    }
  }

private:
  std::vector<detail::any_actor> starting_;
  std::optional<error> cause_;
};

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

future<detail::any_actor> detail::spawn_on(node& home, int rank, const spawn_request& request,
                                           time_limit limit) {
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
  return call_async(home, agent_on(home, host.value()), std::move(spawn), limit)
      .waiting_for(awaited_offer(rank, request.type))
      .then([&own = core->handle(), codecs = request.codecs](const message<proto::ActorAddress>& started) {
        return handle_at(own, started.body, codecs);
      });
}

future<std::vector<detail::any_actor>> detail::spawn_group(node& home, const std::vector<int>& ranks,
                                                           spawn_request request) {
  const node_access core{home};
  request.place = {0, ranks, fmt::format("{:016x}", home.random_number())};
  const auto start = std::make_shared<group_start>();
  std::vector<future<any_actor>> members;
  for (const int rank : ranks) {
    // The time limit is on a future apart, so that a member that starts too late is still heard of.
    const promise<any_actor> answer{home};
    answer.set_default_limit(home.options().timeout,
                             [text = "waiting for " + awaited_offer(rank, request.type)] { return text; });
    members.push_back(answer.get_future());
    spawn_on(home, rank, request, no_time_limit).on_ready([start, answer](result<any_actor> member) {
      if (member) {
        start->add(member.value());
      }
      answer.complete(std::move(member));
    });
    ++request.place->index;
  }
  return when_all(std::move(members))
      .then_result([start, &own = core->handle()](result<std::vector<any_actor>> all) {
        all ? start->follow(own) : start->give_up(all.failure());
        return all;
      });
}

}  // namespace troupe
