#include <troupe/messages/membership.pb.h>
#include <troupe/runtime/caf/logger_guard.hpp>
#include <troupe/runtime/messaging/local_actor.hpp>
#include <troupe/runtime/messaging/router.hpp>
#include <troupe/runtime/node_core.hpp>
#include <troupe/runtime/watch/timeline.hpp>

#include <caf/actor_system.hpp>
#include <caf/event_based_actor.hpp>

namespace troupe {

struct actor_task {
  actor_context::task work;
};

}  // namespace troupe

CAF_ALLOW_UNSAFE_MESSAGE_TYPE(troupe::actor_task)

namespace troupe {

/// The CAF actor. Its handlers for the unexpected are what keep CAF's defaults, which print messages and end
/// their senders, from users.
class local_actor::shell final : public caf::event_based_actor, public endpoint_holder {
public:
  shell(caf::actor_config& config, const std::shared_ptr<troupe::local_actor>& owner)
      : event_based_actor{config}, owner_{*owner} {
    target = owner;
    set_default_handler(
        [this](caf::scheduled_actor*, caf::message_view& unmatched) { return on_unmatched(unmatched); });
    set_error_handler([](caf::error&) {});
    set_exception_handler([this](std::exception_ptr& thrown) {
      const error failure = error::from(thrown).during(owner_.label() + " failed");
      owner_.planned_outcome_ = failure;
      answer_by_ending();
      return reject(failure);
    });
  }

  caf::behavior make_behavior() override { return std::move(behavior); }
  void on_exit() override { owner_.on_exit(); }

  resume_result resume(caf::execution_unit* context, std::size_t max_messages) override {
    if (owner_.owner().home()->halted()) {
      on_exit();
      cleanup(caf::exit_reason::kill, context);
      return done;
    }
    if (owner_.pause_) {
      owner_.parked_ = true;
      return awaiting_message;
    }
    const router::turn turn{owner_.owner(), owner_};
    return event_based_actor::resume(context, max_messages);
  }

  caf::invoke_message_result consume(caf::mailbox_element& element) override {
    environment& home = *owner_.owner().home();
    if (home.recorder == nullptr) {
      return event_based_actor::consume(element);
    }
    const auto* codec = owner_.owner().codecs().find(element.content());
    std::string name = codec != nullptr ? fmt::format("{}: {}", owner_.name(), codec->name) : owner_.name();
    const time_point start = home.now();
    const caf::invoke_message_result outcome = event_based_actor::consume(element);
    if (home.recorder != nullptr) {
      home.recorder->add("actors", std::move(name), start, home.now());
    }
    return outcome;
  }

  caf::behavior behavior;

private:
  /// A reply would come before the actor's end, and a caller who then used its name would find it still
  /// there.
  void answer_by_ending() {
    if (caf::mailbox_element* call = current_mailbox_element()) {
      call->mid = caf::make_message_id();
    }
  }

  caf::result<caf::message> on_unmatched(caf::message_view& unmatched) {
    if (unmatched.content().match_elements<actor_task>()) {
      unmatched.content().get_as<actor_task>(0).work();
    } else if (unmatched.content().match_elements<troupe::message<proto::Stop>>()) {
      owner_.quit({});
      answer_by_ending();
    } else {
      const auto* codec = owner_.owner().codecs().find(unmatched.move_content_to_message());
      return reject(make_error(errc::invalid_argument, "{} does not take {}", owner_.label(),
                               codec != nullptr ? codec->name : "that message"));
    }
    return caf::message{};
  }

  troupe::local_actor& owner_;
};

local_actor::local_actor(router& owner, actor_address address, std::string name, std::uint64_t seed)
    : endpoint{owner, address,
               owner.self().rank() < 0 ? name : fmt::format("{} on rank {}", name, owner.self().rank())},
      name_{std::move(name)},
      seed_{seed} {}

local_actor::shell& local_actor::caf_actor() const {
  return *static_cast<shell*>(handle_->get());
}

detail::any_actor local_actor::start(const detail::actor_recipe& recipe) {
  const logger_guard spawns;
  handle_ =
      caf::actor_cast<detail::any_actor>(owner().caf().system().spawn<shell, caf::hidden>(weak().lock()));
  try {
    const router::turn turn{owner(), *this};
    node().log(log_level::debug, "started");
    detail::actor_parts parts = recipe.make(*this);
    state_ = std::move(parts.state);
    caf_actor().behavior = std::move(parts.behavior);
  } catch (...) {  // With no behavior, the CAF actor ends when it first runs, and takes no message.
    planned_outcome_ = error::from().during("starting " + label());
    finishing_ = true;
    resume();
    throw error{planned_outcome_->failure()};
  }
  return handle_;
}

void local_actor::enqueue(detail::any_actor reply_to, std::uint64_t call, caf::message content) {
  if (handle_) {
    handle_->enqueue(call != 0 ? std::move(reply_to) : nullptr, caf::make_message_id(call),
                     std::move(content), &owner().caf().executor());
  }
}

void local_actor::deliver(std::uint64_t call, caf::message content) {
  owner().observe(label(), owner().self().rank(), content);
  enqueue(owner().reply_relay(), call, std::move(content));
}

void local_actor::post(task work) {
  enqueue(nullptr, 0, caf::make_message(actor_task{std::move(work)}));
}

std::function<void(actor_context::task)> local_actor::mailbox() {
  return [home = std::weak_ptr{owner().home()}, self = weak()](task work) {
    const auto alive = home.lock();
    const detail::baton_guard guard{alive.get()};
    if (const auto actor = self.lock()) {
      actor->post(std::move(work));
    }
  };
}

node& local_actor::node() {
  return owner().public_node();
}

std::mt19937_64& local_actor::random() {
  return random_ ? *random_ : random_.emplace(seed_);
}

std::function<void()> local_actor::start_timer(duration delay, task work, event_loop::timer_kind kind) {
  const std::uint64_t id = ++timers_started_;
  auto forget = [self = weak(), id] {
    const auto actor = self.lock();
    const auto entry = actor ? actor->timers_.extract(id) : decltype(timers_)::node_type{};
    if (entry) {
      actor->owner().home()->loop().cancel(entry.mapped());
    }
    return static_cast<bool>(entry);
  };
  if (handle_) {
    timers_[id] = owner().home()->after(
        delay,
        [this, forget, work = std::move(work)] {
          post([forget, work] {
            if (forget()) {  // Otherwise it was cancelled while it waited in the mailbox.
              work();
            }
          });
        },
        kind);
  }
  return forget;
}

void local_actor::quit(result<void> outcome) {
  if (!state_) {  // It is still being constructed.
    finish(std::move(outcome));
    return;
  }
  if (!planned_outcome_) {
    planned_outcome_ = outcome ? outcome : outcome.failure().during(label() + " failed");
    caf_actor().quit();
  }
}

void local_actor::finish(result<void> outcome) {
  finishing_ = true;
  resume();
  post([this, outcome = std::move(outcome)] { quit(outcome); });
}

// Two actors that flood each other would both be paused for good. So a pause also ends after a while, which
// doubles for as long as the congestion lasts: the backlog behind a stuck receiver grows only with the
// logarithm of time.
void local_actor::pause_for(endpoint& congested) {
  if (pause_ || finishing_) {
    return;
  }
  next_pause_ = std::clamp<duration>(next_pause_ * 2, std::chrono::milliseconds{10}, std::chrono::hours{1});
  pause_ = owner().home()->after(next_pause_, [this] { resume(); });
  congested.load.on_room.emplace_back([self = weak()] {
    if (const auto actor = self.lock()) {
      actor->next_pause_ = {};
      actor->resume();
    }
  });
}

void local_actor::resume() {
  if (const auto timer = std::exchange(pause_, std::nullopt)) {
    owner().home()->loop().cancel(*timer);
  }
  if (std::exchange(parked_, false)) {
    intrusive_ptr_add_ref(handle_.get());
    owner().caf().executor().exec_later(&caf_actor());
  }
}

void local_actor::on_exit() {
  if (!handle_) {
    return;
  }
  finishing_ = true;
  resume();
  const detail::any_actor keep = std::exchange(handle_, nullptr);
  for (const auto& [id, timer] : std::exchange(timers_, {})) {
    owner().home()->loop().cancel(timer);
  }
  const result<void> outcome = planned_outcome_.value_or(result<void>{});
  const bool has_failed = !outcome && outcome.failure().code() != errc::lost_peer;
  node_core::of(node()).log(has_failed ? log_level::info : log_level::debug,
                            outcome ? "ended" : outcome.failure().what(), name_);
  owner().end(*this, outcome);
  state_.reset();
}

struct detail::open_call::state {
  ~state() {
    // In a later task: if an exception is unwinding the handler, its text should reach the caller first.
    if (const auto alive = home.lock(); alive && reply_to) {
      const baton_guard guard{alive.get()};
      alive->loop().post([to = std::move(reply_to), reply = id, actor = actor] {
        const auto sender = actor.lock();
        const std::string text =
            (sender ? sender->label() : "the actor") + " dropped the call without an answer";
        to->enqueue(nullptr, reply, caf::make_message(reject({errc::invalid_state, text})), nullptr);
      });
    }
  }

  std::weak_ptr<environment> home;
  std::weak_ptr<local_actor> actor;
  any_actor reply_to;
  caf::message_id id;
};

detail::open_call::open_call(actor_context& self) {
  auto& actor = static_cast<local_actor&>(self);
  caf::mailbox_element* element =
      actor.state_ && actor.handle_ ? actor.caf_actor().current_mailbox_element() : nullptr;
  if (element == nullptr || element->content().match_elements<actor_task>()) {
    fail(errc::invalid_state, "a deferred can be made only in the handler of a message");
  }
  state_ = std::make_shared<state>(actor.owner().home(), actor.weak(), element->sender,
                                   element->mid.response_id());
}

void detail::open_call::answer(caf::message content) const {
  if (const any_actor to = state_ ? std::exchange(state_->reply_to, nullptr) : nullptr) {
    to->enqueue(nullptr, state_->id, std::move(content), nullptr);
  }
}

}  // namespace troupe
