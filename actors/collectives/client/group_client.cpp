#include <troupe/actors/collectives/client/coordinator_link.hpp>
#include <troupe/actors/collectives/client/group_client.hpp>
#include <troupe/actors/collectives/transport/group_engine.hpp>
#include <troupe/messages/schemas/failure.hpp>
#include <troupe/runtime/links/data_plane.hpp>
#include <troupe/runtime/loop/interruption.hpp>
#include <troupe/runtime/node/job_view.hpp>

#include <numeric>

namespace troupe {
namespace {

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
        [this](const message<proto::QueuePosition>& asked) {
          return message<proto::QueuePosition>{engine_->position_on(asked.body.queue())};
        },
        [this](const message<proto::BreakGroup>& notice) { engine_->fail(from_proto(notice.body.cause())); },
        [this](const message<proto::LeaveGroup>& notice) { engine_->on_left(notice.body); }};
  }

private:
  std::shared_ptr<group_engine> engine_;
};

/// Fills in the ranks and the position.
group_options completed(const node& home, group_options options) {
  std::vector<int>& ranks = options.ranks;
  if (ranks.empty()) {
    ranks.resize(home.size());
    std::iota(ranks.begin(), ranks.end(), 0);
  }
  if (std::ssize(ranks) > max_group_size) {
    refuse("a group can have up to {} members, not {}", max_group_size, ranks.size());
  }
  if (options.timeout && *options.timeout <= duration{}) {
    refuse("a group's timeout must be above 0");
  }
  if (std::ranges::min(ranks) < 0 || (std::ranges::max(ranks) >= home.size() && !options.position)) {
    refuse("a group's ranks must be from 0 to {}, unlike [{}]", home.size() - 1, fmt::join(ranks, ", "));
  }
  const auto own = std::ranges::find(ranks, home.rank());
  if (own == ranks.end()) {
    refuse("only its members make a group, and rank {} is not among [{}]", home.rank(),
           fmt::join(ranks, ", "));
  }
  if (!options.position && std::ranges::count(ranks, home.rank()) > 1) {
    refuse("a group's ranks must differ, unlike [{}], or its option 'position' must say which this member is",
           fmt::join(ranks, ", "));
  }
  const int position = options.position.emplace(options.position.value_or(own - ranks.begin()));
  if (position < 0 || position >= std::ssize(ranks) || ranks[position] != home.rank()) {
    refuse("position {} in [{}] is not this node's, which is rank {}", position, fmt::join(ranks, ", "),
           home.rank());
  }
  return options;
}

proto::Participant describe_self(node& home) {
  const collective_tuning& tuning = tuning_of(home);
  std::uint64_t host = home.id();
  for (const auto& [id, connection] : data_plane::of(home).member_links()) {
    if (connection->shares_memory()) {
      host = std::min(host, id);
    }
  }
  proto::Participant participant;
  *participant.mutable_member() = job_view::of(home).self();
  participant.set_host(tuning.host != 0 ? tuning.host : host);
  participant.set_star(home.options().topology == topology::star);
  participant.set_ride_bytes(tuning.ride_bytes);
  participant.set_local_chunk_bytes(tuning.local_chunk_bytes);
  participant.set_remote_chunk_bytes(tuning.remote_chunk_bytes);
  return participant;
}

group_engine::reports reports_to(const std::shared_ptr<coordinator_link>& coordinator, int rank,
                                 const std::weak_ptr<group_engine>& engine) {
  const auto stalled = [coordinator, engine](const proto::Stalled& report) {
    coordinator->call(message<proto::Stalled>{report})
        .within(head_grace)
        .on_ready([engine, position = report.position()](const result<void>& heard) {
          if (const auto alive = engine.lock(); alive && heard) {
            alive->keep_waiting(position);
          } else if (alive) {
            alive->give_up(heard.failure().during("it is stuck, and so is the search for the cause"));
          }
        });
  };
  const auto gave_up = [coordinator, rank](const error& cause) {
    message<proto::BreakGroup> report;
    report.body.set_rank(rank);
    *report.body.mutable_cause() = to_proto(cause);
    std::ignore = coordinator->call(std::move(report), no_time_limit);
  };
  return {stalled, gave_up, [coordinator](proto::LeaveGroup notice) {
            std::ignore = coordinator->call(message<proto::LeaveGroup>{std::move(notice)}, no_time_limit);
          }};
}

}  // namespace

collective_tuning& tuning_of(node& home) {
  static const node_local<collective_tuning> tuning;
  return tuning.on(home);
}

group_client::group_client(node& home, std::optional<duration> timeout)
    : home_{home.share()},
      timeout_{timeout},
      engine_{group_engine::open(home)},
      coordinator_{std::make_shared<coordinator_link>(home, spawn<group_member_state>(home, engine_))} {}

group_client::~group_client() {
  const node_lock lock{*home_};
  leave({errc::invalid_state, "this group has been destroyed"});
}

void group_client::leave(const error& reason) {
  if (std::exchange(leaving_, true)) {
    return;
  }
  engine_->when_idle([&engine = *engine_, coordinator = coordinator_, reason] {
    engine.leave(reason);
    coordinator->stop_member();
  });
}

template <class Ask>
future<group> group_client::join(node& home, const Ask& ask, const group_options& options, int position) {
  const auto client = std::make_shared<group_client>(home, options.timeout);
  const duration limit =
      std::min(options.timeout.value_or(home.options().timeout), duration::max() - head_grace);
  message<proto::JoinGroup> request;
  proto::Participant& participant = *request.body.mutable_participant() = describe_self(home);
  *participant.mutable_actor() = address_of(home, client->coordinator_->member());
  participant.set_box(client->engine_->box());
  request.body.mutable_ranks()->Add(options.ranks.begin(), options.ranks.end());
  request.body.set_position(position);
  request.body.set_name(options.name);
  request.body.set_timeout_nanoseconds(limit.count());

  const auto start = [client](const result<message<proto::GroupFormed>>& answer) {
    if (!answer) {
      throw answer.failure().during("forming a group");
    }
    const proto::GroupFormed& formed = answer.value().body;
    node& here = *client->home_;
    client->members_ = job_ranks_of(formed);
    const auto own = std::ranges::find_if(formed.participants(), [&](const proto::Participant& one) {
      return one.member().node() == here.id() && one.box() == client->engine_->box();
    });
    client->rank_ = static_cast<int>(own - formed.participants().begin());
    client->generation_ = formed.generation();
    client->coordinator_->enter(formed);
    const std::weak_ptr engine = client->engine_;
    client->engine_->start(formed, client->rank_, client->timeout_,
                           reports_to(client->coordinator_, client->rank_, engine));
    client->coordinator_->await_end().on_ready([engine](const result<void>& outcome) {
      if (const auto alive = engine.lock()) {
        alive->fail(outcome ? error{errc::lost_peer, "the coordinator has ended"} : outcome.failure());
      }
    });
    return group{client};
  };
  return ask(std::move(request)).within(limit + head_grace).then_result(start);
}

future<group> group_client::form(node& home, const group_options& options) {
  const group_options whole = completed(home, options);
  const node_lock lock{home};
  const auto ask = [&own = *home.share()](const message<proto::JoinGroup>& request) {
    return across_heads(own, [&own, request] { return call_async(own, registrar_of(own), request); });
  };
  return join(home, ask, whole, whole.position.value());
}

future<group> group_client::shrink() {
  const node_lock lock{*home_};
  const error left{errc::invalid_state,
                   "this rank has called shrink, and can go on only in a group that it has returned"};
  if (leaving_) {
    return ready_future<group>(left);
  }
  const auto ask = [this](message<proto::JoinGroup> request) {
    return coordinator_->call(std::move(request));
  };
  future<group> next = join(*home_, ask, {.timeout = timeout_}, rank_);
  leave(left);  // So that those who still wait for this rank find out, and can follow.
  return next;
}

void group_client::submit(request& call) {
  const node_lock lock{*home_};
  engine_->submit(call);
}

void group_client::carry_out(request& call) {
  detail::check_may_block().value();
  environment& here = environment_of(*home_);
  const node_lock lock{*home_};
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
