#include <troupe/runtime/caf/logger_guard.hpp>
#include <troupe/runtime/messaging/actor_shell.hpp>

#include <caf/actor_registry.hpp>

namespace troupe {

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
  local_actor* running = actor_turn::running();
  return running != nullptr && &running->owner() == &owner ? running : nullptr;
}

actor_context* detail::running_actor() noexcept {
  return actor_turn::running();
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
    caf_actor().last_words = std::move(parts.last_words);
    caf_actor().behavior = std::move(parts.behavior);
    thread_ = has_thread_ ? owner().loop()->dedicate_thread(recipe.between_messages) : nullptr;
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

}  // namespace troupe
