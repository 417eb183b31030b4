#include <troupe/actors/collectives/coordinator.hpp>
#include <troupe/actors/collectives/group_client.hpp>
#include <troupe/actors/collectives/group_engine.hpp>
#include <troupe/actors/collectives/registrar.hpp>
#include <troupe/messages/failure.hpp>
#include <troupe/runtime/interruption.hpp>
#include <troupe/runtime/links/link_table.hpp>
#include <troupe/runtime/messaging/addresses.hpp>

#include <numeric>
#include <set>

namespace troupe {
namespace {

using detail::future_access;

/// How much longer than it should the head may take to answer.
constexpr duration head_grace = std::chrono::seconds{3};

class group_member_state {
public:
  using interface = group_member_actor;
  static constexpr const char* name = "group member";

  group_member_state(actor_context& /*self*/, std::shared_ptr<group_engine> engine)
      : engine_{std::move(engine)} {}

  interface::behavior_type make_behavior() {
    return {
        [this](const message<proto::TrackPosition>& asked) {
          return message<proto::TrackPosition>{engine_->position_on(asked.body.track())};
        },
        [this](const message<proto::BreakGroup>& notice) { engine_->fail(from_proto(notice.body.cause())); },
        [this](const message<proto::LeaveGroup>& notice) { engine_->on_left(notice.body); }};
  }

private:
  std::shared_ptr<group_engine> engine_;
};

std::vector<int> checked_ranks(const node& home, std::vector<int> ranks) {
  if (ranks.empty()) {
    ranks.resize(home.size());
    std::iota(ranks.begin(), ranks.end(), 0);
  }
  const std::set<int> distinct(ranks.begin(), ranks.end());
  if (distinct.size() != ranks.size() || *distinct.begin() < 0 || *distinct.rbegin() >= home.size()) {
    refuse("a group's ranks must differ and be from 0 to {}, unlike [{}]", home.size() - 1,
           fmt::join(ranks, ", "));
  }
  if (!distinct.contains(home.rank())) {
    refuse("only its members make a group, and rank {} is not among [{}]", home.rank(),
           fmt::join(ranks, ", "));
  }
  return ranks;
}

proto::Seat make_seat(node_core& home) {
  const collective_tuning& tuning = home.service<collective_tuning>();
  std::uint64_t host = home.self().node();
  for (const auto& [id, connection] : home.links().open_links()) {
    if (connection->shares_memory()) {
      host = std::min(host, id);
    }
  }
  proto::Seat seat;
  *seat.mutable_member() = home.self();
  seat.set_host(tuning.host != 0 ? tuning.host : host);
  seat.set_star(home.options().topology == topology::star);
  seat.set_ride_bytes(tuning.ride_bytes);
  seat.set_local_chunk_bytes(tuning.local_chunk_bytes);
  seat.set_remote_chunk_bytes(tuning.remote_chunk_bytes);
  return seat;
}

group_engine::reports reports_to(const coordinator_actor& coordinator, node& home, int rank,
                                 const std::weak_ptr<group_engine>& engine) {
  const auto stalled = [&home, coordinator, engine](const proto::Stalled& report) {
    future_access::when_ready(
        call_async(home, coordinator, message<proto::Stalled>{report}).within(head_grace),
        [engine, position = report.position()](const result<void>& heard) {
          if (const auto alive = engine.lock(); alive && heard) {
            alive->keep_waiting(position);
          } else if (alive) {
            alive->give_up(heard.failure().during("it is stuck, and so is the search for the cause"));
          }
        });
  };
  const auto gave_up = [&home, coordinator, rank](const error& cause) {
    message<proto::BreakGroup> report;
    report.body.set_rank(rank);
    *report.body.mutable_cause() = to_proto(cause);
    send(home, coordinator, std::move(report));
  };
  return {stalled, gave_up, [&home, coordinator](proto::LeaveGroup notice) {
            send(home, coordinator, message<proto::LeaveGroup>{std::move(notice)});
          }};
}

}  // namespace

struct group_client::actors {
  group_member_actor member;
  coordinator_actor coordinator;  // Null until the group has formed.
};

group_client::group_client(node_core& home, std::optional<duration> timeout)
    : home_{home.shared_from_this()},
      timeout_{timeout},
      engine_{group_engine::open(home)},
      actors_{std::make_unique<actors>(spawn<group_member_state>(home.handle(), engine_))} {}

group_client::~group_client() {
  const node_access core{home_->handle()};
  leave();
}

void group_client::leave() {
  if (std::exchange(leaving_, true)) {
    return;
  }
  engine_->when_idle([&engine = *engine_, &home = home_->handle(), member = actors_->member] {
    engine.leave({errc::invalid_state, "this group has been shrunk; use the one that shrink returned"});
    std::ignore = stop_async(home, member);
  });
}

template <class Organiser>
future<group> group_client::join(node_core& home, const Organiser& organiser, const group_options& options) {
  const auto client = std::make_shared<group_client>(home, options.timeout);
  const duration limit =
      std::min(options.timeout.value_or(home.options().timeout), duration::max() - head_grace);
  message<proto::JoinGroup> request;
  proto::Seat& seat = *request.body.mutable_seat() = make_seat(home);
  *seat.mutable_actor() = address_of(home.handle(), client->actors_->member);
  seat.set_box(client->engine_->box());
  request.body.mutable_ranks()->Add(options.ranks.begin(), options.ranks.end());
  request.body.set_name(options.name);
  request.body.set_timeout_nanoseconds(limit.count());

  const auto start = [client](const result<message<proto::GroupFormed>>& answer) {
    if (!answer) {
      throw answer.failure().during("forming a group");
    }
    const proto::GroupFormed& formed = answer.value().body;
    node& here = client->home_->handle();
    client->members_ = job_ranks_of(formed);
    client->rank_ =
        static_cast<int>(std::ranges::find(client->members_, here.rank()) - client->members_.begin());
    client->generation_ = formed.generation();
    const auto& coordinator = client->actors_->coordinator =
        handle_at<coordinator_actor>(here, from_proto(formed.coordinator()), "coordinator");
    const std::weak_ptr engine = client->engine_;
    client->engine_->start(formed, client->rank_, client->timeout_,
                           reports_to(coordinator, here, client->rank_, engine));
    future_access::when_ready(await_end_async(here, coordinator), [engine](const result<void>& outcome) {
      if (const auto alive = engine.lock()) {
        alive->fail(as_failure(outcome, "the coordinator"));
      }
    });
    return group{client};
  };
  return future_access::transform(
      call_async(home.handle(), organiser, std::move(request)).within(limit + head_grace), start);
}

future<group> group_client::form(node& home, const group_options& options) {
  if (options.timeout && *options.timeout <= duration{}) {
    refuse("a group's timeout must be above 0");
  }
  const node_access core{home};
  return join(node_core::of(home), registrar_of(home),
              {checked_ranks(home, options.ranks), options.name, options.timeout});
}

future<group> group_client::shrink() {
  const node_access core{home_->handle()};
  if (leaving_) {
    fail(errc::invalid_state, "this group has been shrunk already");
  }
  future<group> next = join(*home_, actors_->coordinator, {.timeout = timeout_});
  leave();  // So that those who still wait for this rank find out, and can follow.
  return next;
}

void group_client::submit(request& call) {
  const detail::baton_guard guard{home_->home().get()};
  engine_->submit(call);
}

void group_client::carry_out(request& call) {
  detail::check_may_block().value();
  environment& here = *home_->home();
  const detail::baton_guard guard{&here};
  // A simulation ends the wait when it crashes the node, and the caller's memory goes next.
  const auto withdraw = [this](const request* pending) {
    if (!pending->outcome) {
      engine_->give_up({errc::cancelled, "the node has crashed"});
    }
  };
  {
    const std::unique_ptr<request, decltype(withdraw)> under_way{&call, withdraw};
    engine_->submit(call);
    if (!call.outcome && !interruption::wait_until(here, [&call] { return call.outcome.has_value(); })) {
      engine_->give_up(interruption::failure());
    }
  }
  call.outcome->value();
}

}  // namespace troupe
