#pragma once

// The side of a local_actor that CAF sees.

#include <troupe/messages/schemas/membership.pb.h>
#include <troupe/runtime/loop/interruption.hpp>
#include <troupe/runtime/messaging/envelope.hpp>
#include <troupe/runtime/messaging/local_actor.hpp>
#include <troupe/runtime/messaging/relay.hpp>
#include <troupe/runtime/messaging/router.hpp>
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

/// Marks an actor as the one that this thread is running.
class actor_turn {
public:
  explicit actor_turn(local_actor& actor) : outer_{std::exchange(innermost(), &actor)} {}
  ~actor_turn() { innermost() = outer_; }

  actor_turn(const actor_turn&) = delete;
  actor_turn& operator=(const actor_turn&) = delete;

  [[nodiscard]] static local_actor* running() noexcept { return innermost(); }

private:
  static local_actor*& innermost() noexcept {
    thread_local local_actor* actor = nullptr;
    return actor;
  }

  local_actor* outer_;
};

/// The CAF actor. Its handlers for the unexpected are what keep CAF's defaults, which print messages and end
/// their senders, from users.
class local_actor::shell final : public caf::event_based_actor, public endpoint_holder {
public:
  shell(caf::actor_config& config, const std::shared_ptr<troupe::local_actor>& owner)
      : event_based_actor{config}, owner_{*owner}, loop_{owner->owner().loop()} {
    target = owner;
    set_default_handler(
        [this](caf::scheduled_actor*, caf::message_view& unmatched) { return on_unmatched(unmatched); });
    set_error_handler([](caf::error&) {});
    set_down_handler([](caf::down_msg&) {});
    set_exception_handler([this](std::exception_ptr& thrown) {
      const detail::loop_guard guard{loop_.get()};
      // If it was told to end, that is why its blocking call has failed.
      const error failure =
          owner_.end_cause_.value_or(error::from(thrown)).during(owner_.label() + " failed");
      owner_.planned_outcome_ = failure;
      std::tie(fatal_caller_, fatal_call_) = answer_by_ending();
      return reject(failure);
    });
  }

  caf::behavior make_behavior() override { return std::move(behavior); }

  void on_exit() override {
    std::exchange(last_words, [] {})();
    const detail::loop_guard guard{loop_.get()};
    if (owner_.handle_) {
      fail_state_ = to_exit_reason(owner_.on_exit(fail_state_));
    }
  }

  /// With the loop lock, so that no new monitor comes between the news of its end and its last handle.
  bool cleanup(caf::error&& reason, caf::execution_unit* context) override {
    const detail::loop_guard guard{loop_.get()};
    const bool is_first = event_based_actor::cleanup(std::move(reason), context);
    if (fatal_caller_) {  // Its call may have come by way of another actor, and so not have ended with this
                          // one.
      troupe::bounce(std::exchange(fatal_caller_, nullptr), fatal_call_,
                     owner_.planned_outcome_.value().failure());
    }
    return is_first;
  }

  using event_based_actor::enqueue;

  void enqueue(caf::mailbox_element_ptr letter, caf::execution_unit* context) override {
    if (loop_->observer && owner_.outcome() == nullptr) {
      owner_.owner().observe(&owner_, letter->content(), nullptr);
    }
    event_based_actor::enqueue(std::move(letter), context);
  }

  resume_result resume(caf::execution_unit* context, std::size_t max_messages) override {
    if (loop_->halted()) {
      on_exit();
      cleanup(caf::exit_reason::kill, context);
      return done;
    }
    if (owner_.paused_for_ && !owner_.has_thread_) {
      owner_.parked_ = true;
      return awaiting_message;
    }
    if (!owner_.thread_) {
      return take_turn(context, max_messages);
    }
    const auto outcome = std::make_shared<resume_result>(resume_later);
    owner_.thread_(
        [=, this] {
          const interruption at_end{&owner_.finishing_};
          *outcome = take_turn(context, max_messages);
        },
        [this, keep = detail::any_actor{ctrl()}, outcome] {
          if (*outcome == resume_later) {
            schedule();
          }
        });
    return awaiting_message;
  }

  caf::invoke_message_result consume(caf::mailbox_element& letter) override {
    const caf::type_erased_tuple& content = letter.content();
    if (content.match_elements<caf::exit_msg>()) {
      // CAF unlinks with the mutexes of both actors, which must not be held while waiting for the loop lock.
      const detail::loop_guard guard{loop_.get()};
      return event_based_actor::consume(letter);
    }
    if (owner_.holds_ > 0 && !content.match_elements<actor_task>()) {
      return caf::invoke_message_result::skipped;
    }
    if (!is_traced_) {
      return handle(letter);
    }
    std::string name = describe(content);
    const time_point start = loop_->now();
    const caf::invoke_message_result outcome = handle(letter);
    const detail::loop_guard guard{loop_.get()};
    if (loop_->recorder != nullptr) {
      const std::string row =
          owner_.has_thread_ ? fmt::format("{} {}", owner_.name(), owner_.address().actor) : "actors";
      loop_->recorder->add(row, std::move(name), start, loop_->now());
    }
    return outcome;
  }

  void schedule() {
    intrusive_ptr_add_ref(ctrl());
    home_system().scheduler().enqueue(this);
  }

  caf::behavior behavior;
  std::function<void()> last_words = [] {};

private:
  caf::invoke_message_result handle(caf::mailbox_element& letter) {
    owner_.has_deferred_ = false;
    const caf::invoke_message_result outcome = event_based_actor::consume(letter);
    // A reply would have taken the sender.
    if (letter.sender && letter.mid.is_request() && !owner_.has_deferred_) {
      troupe::bounce(letter.sender, letter.mid,
                     {errc::invalid_state, owner_.label() + " returned `later` without making a deferred"});
    }
    return outcome;
  }

  resume_result take_turn(caf::execution_unit* context, std::size_t max_messages) {
    {
      const detail::loop_guard guard{loop_.get()};
      is_traced_ = loop_->recorder != nullptr;
    }
    const actor_turn turn{owner_};
    return event_based_actor::resume(context, max_messages);
  }

  [[nodiscard]] const detail::message_codec* codec_of(const caf::type_erased_tuple& content) const {
    const detail::loop_guard guard{loop_.get()};
    return owner_.owner().codecs().find(content);
  }

  [[nodiscard]] std::string describe(const caf::type_erased_tuple& content) const {
    const detail::message_codec* codec = codec_of(content);
    return codec != nullptr ? fmt::format("{}: {}", owner_.name(), codec->name) : owner_.name();
  }

  /// A call fails when its actor ends. A reply would come before that, and a caller who then used the actor's
  /// name would find it still there. A plain CAF actor's request needs the reply.
  std::pair<detail::any_actor, caf::message_id> answer_by_ending() {
    caf::mailbox_element* call = current_mailbox_element();
    if (call != nullptr && call->sender &&
        actor_address::from_caf(0, call->sender->id()).actor == actor_address::answers) {
      return {std::exchange(call->sender, nullptr), std::exchange(call->mid, caf::make_message_id())};
    }
    return {};
  }

  caf::result<caf::message> on_unmatched(caf::message_view& unmatched) {
    const caf::type_erased_tuple& content = unmatched.content();
    if (content.match_elements<actor_task>()) {
      content.get_as<actor_task>(0).work();
    } else if (content.match_elements<troupe::message<proto::Stop>>()) {
      owner_.quit({});
      answer_by_ending();
    } else if (content.match_elements<troupe::message<proto::Ping>>()) {
      return caf::message{};
    } else if (content.match_elements<undecodable>()) {
      return reject(content.get_as<undecodable>(0).reason);
    } else {
      const detail::message_codec* codec = codec_of(content);
      return reject(make_error(errc::invalid_argument, "{} does not take {}", owner_.label(),
                               codec != nullptr ? codec->name : "that message"));
    }
    return caf::message{};
  }

  troupe::local_actor& owner_;
  std::shared_ptr<environment> loop_;
  bool is_traced_ = false;
  detail::any_actor fatal_caller_;  // Of the call whose handler has thrown.
  caf::message_id fatal_call_;
};

}  // namespace troupe
