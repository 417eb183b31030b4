#include <troupe/actors/collectives/coordinator.hpp>
#include <troupe/actors/collectives/registrar.hpp>
#include <troupe/actors/collectives/signature.hpp>
#include <troupe/runtime/membership/membership.hpp>
#include <troupe/runtime/messaging/addresses.hpp>

#include <list>
#include <set>

namespace troupe {
namespace {

class registrar_state {
public:
  using interface = registrar_actor;
  static constexpr const char* name = "registrar";

  explicit registrar_state(actor_context& self) : self_{self} {}

  interface::behavior_type make_behavior() {
    return {[this](const message<proto::JoinGroup>& request) {
      join(request.body, respond_later<proto::GroupFormed>(self_));
      return later<proto::GroupFormed>;
    }};
  }

private:
  struct forming {
    std::string name;
    muster called;
    std::function<void()> cancel_timer;
  };
  using position = std::list<forming>::iterator;

  void join(const proto::JoinGroup& request, const responder<proto::GroupFormed>& respond) {
    const std::vector<int> ranks(request.ranks().begin(), request.ranks().end());
    for (const int rank : ranks) {
      const result<std::uint64_t> host = node_core::of(self_).node_of_rank(rank);
      if (!host) {
        respond(host.failure());
        return;
      }
      watch(rank, host.value());
    }
    auto group = std::ranges::find_if(groups_, [&](const forming& other) {
      return other.name == request.name() && other.called.expected() == ranks &&
             other.called.awaits(request.seat().member().rank());
    });
    if (group == groups_.end()) {
      group = open(request.name(), ranks, duration{request.timeout_nanoseconds()});
    }
    group->called.add(request.seat(), respond);
    if (group->called.is_complete()) {
      found_group(self_, group->called, 0);
      close(group);
    }
  }

  position open(const std::string& group_name, const std::vector<int>& ranks, duration limit) {
    const auto group = groups_.insert(groups_.end(), {group_name, muster{ranks}});
    group->cancel_timer = self_.after(limit, [this, group, limit] {
      group->called.dismiss(
          make_error(errc::timed_out, "{} did not ask for the same ranks and name within {:g} s",
                     name_ranks(group->called.missing()), std::chrono::duration<double>{limit}.count()));
      close(group);
    });
    return group;
  }

  void close(position group) {
    group->cancel_timer();
    groups_.erase(group);
  }

  void watch(int rank, std::uint64_t host) {
    if (!watched_.insert(host).second) {
      return;
    }
    const auto gone = [this, rank](const error& cause) {
      for (auto group = groups_.begin(); group != groups_.end();) {
        if (const auto current = group++; current->called.expects(rank)) {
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
};

}  // namespace

registrar_actor registrar_of(node& home) {
  return handle_at<registrar_actor>(home, {node_core::of(home).head(), router::registrar_number},
                                    registrar_state::name);
}

void spawn_registrar(node& head) {
  node_core::of(head).messaging().spawn(detail::recipe_for<registrar_state>(), router::registrar_number);
}

}  // namespace troupe
