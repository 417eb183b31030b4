// What is beneath a `deferred`.

#include <troupe/runtime/messaging/actor_shell.hpp>

#include <exception>

namespace troupe {

struct detail::open_call::state {
  ~state() { fail(); }

  // In a later task: if an exception is unwinding the handler, its text should reach the caller first.
  void fail() {
    const auto alive = loop.lock();
    if (!alive || !reply_to || !id.is_request()) {
      return;
    }
    const loop_guard guard{alive.get()};
    if (local_actor* ending = ending_on_own_thread(); ending != nullptr && !has_waited) {
      // The loop does not wait for that thread. The mailbox keeps the call until the outcome is known.
      ending->post([kept = std::make_shared<state>(loop, actor, std::move(reply_to), id, true)] {});
      return;
    }
    alive->loop().post([to = std::move(reply_to), request = id, actor = actor] {
      const result<void>* outcome = actor->outcome();
      bounce(to, request,
             outcome != nullptr
                 ? as_failure(*outcome, actor->label())
                 : error{errc::invalid_state, actor->label() + " dropped the call without an answer"});
    });
  }

  /// The call's actor, if this is its own thread, and it has quit or is throwing.
  [[nodiscard]] local_actor* ending_on_own_thread() const {
    local_actor* running = actor_turn::running();
    if (running != actor.get() || !running->has_thread_ || !running->handle_) {
      return nullptr;
    }
    const bool has_quit = running->caf_actor().getf(caf::abstract_actor::is_shutting_down_flag);
    return has_quit || std::uncaught_exceptions() > 0 ? running : nullptr;
  }

  std::weak_ptr<environment> loop;
  std::shared_ptr<const endpoint> actor;
  any_actor reply_to;
  caf::message_id id;
  bool has_waited = false;
};

detail::open_call::open_call(actor_context& self) {
  auto& actor = static_cast<local_actor&>(self);
  caf::mailbox_element* letter =
      actor.state_ && actor.handle_ ? actor.caf_actor().current_mailbox_element() : nullptr;
  if (letter == nullptr || letter->content().match_elements<actor_task>()) {
    fail(errc::invalid_state, "a deferred can be made only in the handler of a message");
  }
  actor.has_deferred_ = true;
  state_ =
      std::make_shared<state>(actor.owner().loop(), actor.shared_from_this(), letter->sender, letter->mid);
}

void detail::open_call::answer(caf::message content) const {
  if (state_ && state_->actor->outcome() != nullptr) {
    state_->fail();
    return;
  }
  const any_actor to = state_ ? std::exchange(state_->reply_to, nullptr) : nullptr;
  // As in CAF, the result of a message that is no request goes back as a message, unless it is empty.
  if (to && (state_->id.is_request() || !content.empty())) {
    to->enqueue(nullptr, state_->id.response_id(), std::move(content), nullptr);
  }
}

}  // namespace troupe
