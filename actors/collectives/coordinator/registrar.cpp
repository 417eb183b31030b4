#include <troupe/actors/collectives/algorithms/signature.hpp>
#include <troupe/actors/collectives/coordinator/coordinator.hpp>
#include <troupe/actors/collectives/coordinator/registrar.hpp>
#include <troupe/messages/text/fail.hpp>
#include <troupe/messages/text/spelling.hpp>
#include <troupe/runtime/membership/services.hpp>
#include <troupe/runtime/node/job_view.hpp>

#include <list>
#include <map>
#include <set>

namespace troupe {
namespace {

constexpr duration reminder_delay = std::chrono::seconds{5};

class registrar_state {
public:
  using interface = registrar_actor;
  static constexpr const char* name = "registrar";

  explicit registrar_state(actor_context& self) : self_{self} {}

  interface::behavior_type make_behavior() {
    return {[this](const message<proto::JoinGroup>& request) {
              join(request.body, respond_later<proto::GroupFormed>(self_));
              return later<proto::GroupFormed>;
            },
            [this](const message<proto::GroupFormed>& group) {
              const proto::ActorAddress& first = group.body.coordinator();
              proto::ActorAddress& next = revived_[{first.node(), first.actor()}];
              next = next.node() != 0 ? next : start_coordinator(self_, group.body).coordinator();
              return message<proto::ActorAddress>{next};
            }};
  }

private:
  struct forming {
    std::string name;
    pending_group called;
    std::function<void()> cancel_timer;
    std::function<void()> cancel_reminder;
  };
  using position = std::list<forming>::iterator;

  void join(const proto::JoinGroup& request, const responder<proto::GroupFormed>& respond) {
    const std::vector<int> ranks(request.ranks().begin(), request.ranks().end());
    for (const int rank : ranks) {
      const result<std::uint64_t> host = job_view::of(self_).node_of_rank(rank);
      if (!host) {
        respond(host.failure());
        return;
      }
      watch(rank, host.value());
    }
    auto group = std::ranges::find_if(groups_, [&](const forming& other) {
      return other.name == request.name() && other.called.job_ranks() == ranks &&
             other.called.awaits(request.position());
    });
    if (group == groups_.end()) {
      group = open(request.name(), ranks, duration{request.timeout_nanoseconds()});
    }
    group->called.add(request.position(), request.participant(), respond);
    if (group->called.is_complete()) {
      found_group(self_, group->called, 0);
      close(group);
    }
  }

  position open(const std::string& group_name, const std::vector<int>& ranks, duration limit) {
    const auto group = groups_.insert(groups_.end(), {group_name, pending_group{ranks}});
    group->cancel_timer = self_.after(limit, [this, group, limit] {
      group->called.dismiss(make_error(
          errc::timed_out, "{} did not ask for the same ranks and name within {:g} s",
          name_ranks(group->called.missing_ranks()), std::chrono::duration<double>{limit}.count()));
      close(group);
    });
    group->cancel_reminder = self_.heartbeat(reminder_delay, [this, group] {
      self_.node().log(
          log_level::warning,
          fmt::format("a group is still waiting for {} to ask for the ranks [{}] and the name '{}'",
                      name_ranks(group->called.missing_ranks()), fmt::join(group->called.job_ranks(), ", "),
                      group->name));
    });
    return group;
  }

  void close(position group) {
    group->cancel_timer();
    group->cancel_reminder();
    groups_.erase(group);
  }

  void watch(int rank, std::uint64_t host) {
    if (!watched_.insert(host).second) {
      return;
    }
    const auto gone = [this, rank](const error& cause) {
      for (auto group = groups_.begin(); group != groups_.end();) {
        if (const auto current = group++; std::ranges::count(current->called.job_ranks(), rank) > 0) {
          current->called.dismiss(cause);
          close(current);
        }
      }
    };
    watch_node(self_, host, gone);
  }

  actor_context& self_;
  std::list<forming> groups_;  // Earliest first.
  std::set<std::uint64_t> watched_;
  std::map<std::pair<std::uint64_t, std::uint64_t>, proto::ActorAddress>
      revived_;  // By the first coordinator.
};

}  // namespace

registrar_actor registrar_of(node& home) {
  return service_on<registrar_actor>(home, job_view::of(home).head(), registrar_state::name);
}

void spawn_registrar(node& head) {
  start_service<registrar_state>(head);
}

}  // namespace troupe
