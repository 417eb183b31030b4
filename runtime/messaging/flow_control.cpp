#include <troupe/runtime/membership/membership.hpp>
#include <troupe/runtime/messaging/flow_control.hpp>
#include <troupe/runtime/messaging/local_actor.hpp>
#include <troupe/runtime/messaging/router.hpp>

namespace troupe {
namespace {

using backlog_state = proto::BacklogState;

/// A cycle is certain as soon as it is seen, so the first look comes early.
constexpr duration first_check = std::chrono::milliseconds{10};

double mebibytes(std::size_t bytes) {
  return static_cast<double>(bytes) / (1U << 20U);
}

}  // namespace

flow_control::flow_control(router& owner, const node_options& options)
    : owner_{owner}, limits_{options.backlog_calls, options.backlog_bytes}, timeout_{options.timeout} {
  if (limits_.calls == 0 || limits_.bytes == 0) {
    refuse("the node options 'backlog_calls' and 'backlog_bytes' must be above 0");
  }
}

flow_control::~flow_control() = default;

std::string flow_control::describe(endpoint& receiver) const {
  const backlog::amount& load = receiver.unanswered().load();
  return fmt::format(
      "{} has left {} calls of {:.4g} MiB unanswered, with the node options backlog_calls at {} and "
      "backlog_bytes at {:.4g} MiB",
      receiver.label(), load.calls, mebibytes(load.bytes), limits_.calls, mebibytes(limits_.bytes));
}

std::string flow_control::describe(const congestion& jam) const {
  return jam.is_deadlock
             ? fmt::format("deadlock: {}. It is idle, and its sender may not go past {} times those",
                           describe(*jam.receiver), backlog::max_stretch)
             : describe(*jam.receiver);
}

result<void> flow_control::check_overflow(endpoint& receiver) const {
  if (receiver.unanswered().overflows(limits_)) {
    return make_error(errc::out_of_memory, "{}; send fewer from one handler", describe(receiver));
  }
  return {};
}

future<void> flow_control::await_room(const std::shared_ptr<endpoint>& receiver) {
  auto jam = std::ranges::find(congestions_, receiver, &congestion::receiver);
  if (jam == congestions_.end()) {
    jam = congestions_.insert(jam,
                              std::make_shared<congestion>(congestion{receiver, {}, owner_.loop()->now()}));
    check_in(**jam, first_check);
  }
  return (*jam)->senders.emplace_back(owner_.public_node()).get_future();
}

void flow_control::on_answer(endpoint& receiver) {
  const auto found =
      std::ranges::find(congestions_, &receiver, [](const auto& jam) { return jam->receiver.get(); });
  if (found == congestions_.end()) {
    return;
  }
  congestion& jam = **found;
  jam.last_answer = owner_.loop()->now();
  jam.is_deadlock = false;
  is_full(receiver) ? check_in(jam, first_check) : release(jam, {});
}

void flow_control::check_in(congestion& jam, duration delay, event_loop::timer_kind kind) {
  if (jam.timer) {
    owner_.loop()->loop().cancel(*jam.timer);
  }
  const auto own = *std::ranges::find(congestions_, jam.receiver, &congestion::receiver);
  jam.timer = owner_.loop()->after(delay, [this, own] { check(own); }, kind);
}

void flow_control::check(const std::shared_ptr<congestion>& jam) {
  const duration silence = owner_.loop()->now() - jam->last_answer;
  if (silence >= timeout_) {
    release(*jam, error{errc::timed_out, describe(*jam)});
    return;
  }
  check_in(*jam, timeout_ - silence, event_loop::timer_kind::backstop);
  ask(*jam->receiver, {})
      .on_ready([this, held = std::weak_ptr{jam}, asked_after = jam->last_answer](const auto& state) {
        if (const auto alive = held.lock();
            alive && !alive->senders.empty() && alive->last_answer == asked_after) {
          on_inspected(*alive, state ? state.value() : backlog_state::BUSY);
        }
      });
}

void flow_control::on_inspected(congestion& jam, backlog_state::Kind state) {
  backlog& unanswered = jam.receiver->unanswered();
  const duration patience_left = unanswered.patience() - (owner_.loop()->now() - jam.last_answer);
  if (state == backlog_state::BUSY) {
    check_in(jam, unanswered.patience());
  } else if (state == backlog_state::IDLE && patience_left > duration{}) {
    check_in(jam, patience_left);
  } else if (unanswered.stretch() || state == backlog_state::CYCLE || unanswered.load().calls == 1) {
    owner_.public_node().log(log_level::info,
                             describe(*jam.receiver) + ". It waits for more, so its sender goes on");
    release(jam, {});
  } else {
    jam.is_deadlock = true;
    owner_.loop()->warn(describe(jam));
  }
}

void flow_control::release(congestion& jam, const result<void>& outcome) {
  const std::vector<promise<>> senders = std::exchange(jam.senders, {});
  owner_.loop()->loop().cancel(jam.timer.value());
  std::erase_if(congestions_, [&](const auto& other) { return other.get() == &jam; });
  for (const promise<>& sender : senders) {
    sender.complete(outcome);
  }
}

future<backlog_state::Kind> flow_control::ask(const endpoint& receiver, proto::InspectBacklog request) {
  const std::optional<actor_address> address = receiver.receiver();
  if (!address) {
    return ready_future<backlog_state::Kind>(backlog_state::BUSY);
  }
  *request.mutable_actor() = to_proto(*address);
  node& home = owner_.public_node();
  return call_async(home, agent_on(home, address->node), message<proto::InspectBacklog>{std::move(request)},
                    no_time_limit)
      .then([](const message<backlog_state>& state) { return state.body.kind(); });
}

future<backlog_state::Kind> flow_control::inspect(proto::InspectBacklog request) {
  const actor_address address = from_proto(request.actor());
  const local_actor* actor = owner_.actors().find(address.actor);
  if (actor == nullptr || actor->paused_for() == nullptr) {
    // There is no telling with a plain CAF actor.
    const bool is_idle =
        request.paused().empty() && (actor != nullptr ? actor->is_idle() : address.is_plain());
    return ready_future<backlog_state::Kind>(is_idle ? backlog_state::IDLE : backlog_state::BUSY);
  }
  if (std::ranges::any_of(request.paused(),
                          [&](const auto& earlier) { return from_proto(earlier) == address; })) {
    return ready_future<backlog_state::Kind>(backlog_state::CYCLE);
  }
  *request.add_paused() = request.actor();
  return ask(*actor->paused_for(), std::move(request)).then([](backlog_state::Kind next) {
    return next == backlog_state::CYCLE ? next : backlog_state::BUSY;
  });
}

void flow_control::list_waits(std::vector<std::string>& lines) const {
  for (const auto& jam : congestions_) {
    lines.push_back("room to send: " + describe(*jam));
  }
}

}  // namespace troupe
