#include <troupe/messages/schemas/membership.pb.h>
#include <troupe/runtime/caf/logger_guard.hpp>
#include <troupe/runtime/loop/interruption.hpp>
#include <troupe/runtime/messaging/envelope.hpp>
#include <troupe/runtime/messaging/local_actor.hpp>
#include <troupe/runtime/messaging/relay.hpp>
#include <troupe/runtime/messaging/router.hpp>
#include <troupe/runtime/watch/timeline.hpp>

#include <caf/actor_registry.hpp>
#include <caf/actor_system.hpp>
#include <caf/event_based_actor.hpp>

namespace troupe {

struct actor_task {
  actor_context::task work;
};

}  // namespace troupe

CAF_ALLOW_UNSAFE_MESSAGE_TYPE(troupe::actor_task)

namespace troupe {
namespace {

thread_local local_actor* running = nullptr;

/// Marks an actor as the one that this thread is running.
class actor_turn {
public:
  explicit actor_turn(local_actor& actor) : outer_{std::exchange(running, &actor)} {}
  ~actor_turn() { running = outer_; }

  actor_turn(const actor_turn&) = delete;
  actor_turn& operator=(const actor_turn&) = delete;

private:
  local_actor* outer_;
};

}  // namespace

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

local_actor::local_actor(router& owner, actor_address address, const detail::actor_recipe& recipe,
                         std::uint64_t seed)
    : endpoint{owner, address, recipe.name, owner.self().rank()},
      place_{
          recipe.place
              ? *recipe.place
              : actor_place{0, {owner.self().rank()}, fmt::format("{:x}/{}", address.node, address.actor)}},
      is_built_in_{!recipe.codecs.empty() &&
                   std::ranges::all_of(recipe.codecs, &detail::message_codec::is_built_in)},
      has_thread_{recipe.own_thread},
      seed_{seed} {}

local_actor* local_actor::running_on(const router& owner) noexcept {
  return running != nullptr && &running->owner() == &owner ? running : nullptr;
}

actor_context* detail::running_actor() noexcept {
  return running;
}

template <class Work>
auto local_actor::from_anywhere(Work work) {
  return [loop = std::weak_ptr{owner().loop()}, self = weak(), work = std::move(work)](auto&&... arguments) {
    const auto alive = loop.lock();
    const detail::loop_guard guard{alive.get()};
    if (const auto actor = self.lock()) {
      work(*actor, std::forward<decltype(arguments)>(arguments)...);
    }
  };
}

local_actor::shell& local_actor::caf_actor() const {
  return *static_cast<shell*>(handle_->get());
}

detail::any_actor local_actor::start(const detail::actor_recipe& recipe) {
  const logger_guard spawns;
  caf::actor_system& system = owner().caf().system();
  caf::actor_config config{&owner().caf().executor()};
  config.flags |= caf::abstract_actor::is_hidden_flag;
  handle_ = caf::make_actor<shell, detail::any_actor>(address().caf_id(), system.node(), &system, config,
                                                      weak().lock());
  system.registry().put(handle_->id(), handle_);
  caf_actor().launch(config.host, /*lazy=*/false, /*hide=*/true);
  try {
    const actor_turn turn{*this};
    node().log(log_level::debug, "started");
    detail::actor_parts parts = recipe.make(*this);
    state_ = std::move(parts.state);
    caf_actor().behavior = std::move(parts.behavior);
    thread_ = has_thread_ ? owner().loop()->dedicate_thread() : nullptr;
  } catch (...) {  // With no behavior, the CAF actor ends when it first runs, and takes no message.
    planned_outcome_ = error::from().during("starting " + label());
    finishing_ = true;
    resume();
    throw error{planned_outcome_->failure()};
  }
  return handle_;
}

void local_actor::deliver(caf::mailbox_element_ptr& letter) {
  handle_->enqueue(std::move(letter), &owner().caf().executor());
}

void local_actor::post(task work) {
  if (handle_) {
    handle_->enqueue(
        caf::make_mailbox_element(nullptr, caf::make_message_id(), {}, actor_task{std::move(work)}),
        &owner().caf().executor());
  }
}

std::function<void(actor_context::task)> local_actor::mailbox() {
  return from_anywhere([](local_actor& actor, task work) { actor.post(std::move(work)); });
}

node& local_actor::node() {
  return owner().public_node();
}

std::mt19937_64& local_actor::random() {
  return random_ ? *random_ : random_.emplace(seed_);
}

void local_actor::hold_until(future<void> done) {
  done.then(*this, [this] { --holds_; });
  ++holds_;
}

bool local_actor::is_idle() const {
  return holds_ == 0 && caf_actor().mailbox().blocked();
}

bool local_actor::has_more_to_handle() const {
  if (!handle_ || !state_ || holds_ > 0) {
    return false;
  }
  auto& mailbox = caf_actor().mailbox();
  return !mailbox.closed() && !mailbox.empty();
}

std::function<void()> local_actor::start_timer(duration delay, task work, event_loop::timer_kind kind) {
  const detail::loop_guard guard{owner().loop().get()};
  const std::uint64_t ticket = ++last_ticket_;
  if (handle_) {
    const auto fire = [this, ticket, work = std::move(work)] {
      // It may have been cancelled while it waited in the mailbox.
      if (const detail::loop_guard firing{owner().loop().get()}; timers_.erase(ticket) == 0) {
        return;
      }
      work();
    };
    timers_[ticket] = owner().loop()->after(delay, [this, fire] { post(fire); }, kind);
  }
  return from_anywhere([ticket](local_actor& actor) {
    if (const auto entry = actor.timers_.extract(ticket)) {
      actor.owner().loop()->loop().cancel(entry.mapped());
    }
  });
}

std::function<void()> local_actor::at_end(task work) {
  const detail::loop_guard guard{owner().loop().get()};
  last_tasks_.emplace_hint(last_tasks_.end(), ++last_ticket_, std::move(work));
  return from_anywhere([ticket = last_ticket_](local_actor& actor) { actor.last_tasks_.erase(ticket); });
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
  if (has_thread_ && !outcome) {
    end_cause_ = outcome.failure();
  }
  finishing_ = true;
  resume();
  post([this, outcome = std::move(outcome)] { quit(outcome); });
}

void local_actor::pause_for(const std::shared_ptr<endpoint>& congested) {
  if (paused_for_ || finishing_ || has_thread_) {
    return;
  }
  paused_for_ = congested;
  owner().flow().await_room(congested).on_ready(from_anywhere(
      [](local_actor& actor, const result<void>& room) { room ? actor.resume() : actor.finish(room); }));
}

void local_actor::resume() {
  paused_for_.reset();
  if (std::exchange(parked_, false)) {
    caf_actor().schedule();
  }
}

void local_actor::run_last_tasks() {
  while (!last_tasks_.empty()) {
    last_tasks_.extract(std::prev(last_tasks_.end())).mapped()();
  }
}

result<void> local_actor::on_exit(const caf::error& reason) {
  finishing_ = true;
  resume();
  release_thread();
  const detail::any_actor keep = std::exchange(handle_, nullptr);
  for (const auto& [ticket, timer] : std::exchange(timers_, {})) {
    owner().loop()->loop().cancel(timer);
  }
  result<void> outcome = planned_outcome_ ? *planned_outcome_
                         : reason         ? from_caf(reason).during(label() + " failed")
                                          : result<void>{};
  planned_outcome_ = outcome;

  // The failures of Troupe's own actors reach their clients, and that of a constructor its caller.
  const bool has_failed = !outcome && !owner().actors().closing() && !owner().loop()->halted();
  const bool may_go_unseen = has_failed && !is_built_in_ && state_ != nullptr;
  const actor_turn turn{*this};
  node().log(may_go_unseen                                               ? log_level::warning
             : has_failed && outcome.failure().code() != errc::lost_peer ? log_level::info
                                                                         : log_level::debug,
             outcome ? "ended" : outcome.failure().what());
  owner().end(*this, outcome);
  run_last_tasks();
  state_.reset();
  run_last_tasks();
  return outcome;
}

struct detail::open_call::state {
  ~state() { fail(); }

  // In a later task: if an exception is unwinding the handler, its text should reach the caller first.
  void fail() {
    if (const auto alive = loop.lock(); alive && reply_to && id.is_request()) {
      const loop_guard guard{alive.get()};
      alive->loop().post([to = std::move(reply_to), request = id, actor = actor] {
        const result<void>* outcome = actor->outcome();
        bounce(to, request,
               outcome != nullptr
                   ? as_failure(*outcome, actor->label())
                   : error{errc::invalid_state, actor->label() + " dropped the call without an answer"});
      });
    }
  }

  std::weak_ptr<environment> loop;
  std::shared_ptr<const endpoint> actor;
  any_actor reply_to;
  caf::message_id id;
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
