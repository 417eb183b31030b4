#include <troupe/runtime/messaging/relay.hpp>
#include <troupe/runtime/messaging/router.hpp>

#include <caf/actor_proxy.hpp>
#include <caf/actor_system.hpp>
#include <caf/make_actor.hpp>
#include <caf/system_messages.hpp>

#include <deque>

namespace troupe {
namespace {

constexpr caf::atom_value error_category = caf::atom("troupe");

class relay : public caf::actor_proxy {
public:
  relay(caf::actor_config& config, router& owner)
      : actor_proxy{config}, owner_{owner}, loop_{owner.loop()}, lifetime_{owner.lifetime()} {}

  using actor_proxy::enqueue;

  void enqueue(caf::mailbox_element_ptr letter, caf::execution_unit* /*context*/) override {
    in_node([&] { take(std::move(letter)); });
  }

  void kill_proxy(caf::execution_unit* context, caf::error reason) override {
    cleanup(std::move(reason), context);
  }

protected:
  virtual void take(caf::mailbox_element_ptr letter) = 0;

  template <class Work>
  void in_node(const Work& work) const {
    const auto loop = loop_.lock();
    const detail::loop_guard guard{loop.get()};
    if (!lifetime_.expired()) {
      work();
    }
  }

  /// For the callers of `attach` and `add_backlink`, which hold the mutexes of actors.
  void in_later_task(std::function<void()> work) const {
    in_node([&] {
      owner_.loop()->loop().post(
          [this, keep = detail::any_actor{ctrl()}, work = std::move(work)] { in_node(work); });
    });
  }

  router& owner_;

private:
  std::weak_ptr<environment> loop_;
  std::weak_ptr<const void> lifetime_;
};

class function_relay final : public relay {
public:
  function_relay(caf::actor_config& config, router& owner, std::function<void(caf::mailbox_element&)> forward)
      : relay{config, owner}, forward_{std::move(forward)} {}

private:
  // After an exception, CAF's network layer would hold back all later messages.
  void take(caf::mailbox_element_ptr letter) override {
    if (const result<void> taken = detail::attempt([&] { forward_(*letter); }); !taken) {
      owner_.loop()->warn(taken.failure().during("a function given to on_ready has thrown").what());
    }
  }

  std::function<void(caf::mailbox_element&)> forward_;
};

/// A link between two nodes is one on each, between the actor there and the proxy of the other.
class remote_proxy final : public relay, public endpoint_holder {
public:
  remote_proxy(caf::actor_config& config, std::shared_ptr<endpoint> stands_for)
      : relay{config, stands_for->owner()} {
    target = std::move(stands_for);
  }

  bool add_backlink(caf::abstract_actor* other) override {
    return relay::add_backlink(other) && announce(caf::link_atom_v, *other);
  }

  bool remove_backlink(caf::abstract_actor* other) override {
    return relay::remove_backlink(other) && announce(caf::unlink_atom_v, *other);
  }

  void kill_proxy(caf::execution_unit* context, caf::error reason) override {
    in_node([&] { owner_.end(*target, from_exit_reason(reason)); });
    relay::kill_proxy(context, std::move(reason));
  }

private:
  bool announce(caf::atom_value change, const caf::abstract_actor& other) {
    in_node([&] { link_changes_.push_back(caf::make_message(change, detail::any_actor{other.ctrl()})); });
    in_later_task([this] { send_link_changes(); });
    return true;
  }

  void send_link_changes() {
    for (caf::message& change : std::exchange(link_changes_, {})) {
      owner_.route(*target,
                   caf::make_mailbox_element(nullptr, caf::make_message_id(), {}, std::move(change)));
    }
  }

  void take(caf::mailbox_element_ptr letter) override {
    if (!link_changes_.empty()) {
      send_link_changes();
    }
    if (letter->content().match_elements<caf::exit_msg>()) {
      const caf::actor_addr source = letter->content().get_as<caf::exit_msg>(0).source;
      if (owner_.network().will_report_end(source, target->address().node)) {
        return;  // The proxy there then tells its links, which would get the news twice.
      }
    }
    owner_.route(*target, std::move(letter));
  }

  std::vector<caf::message> link_changes_;
};

class stand_in final : public relay, public endpoint_holder {
public:
  stand_in(caf::actor_config& config, std::shared_ptr<endpoint> stands_for)
      : relay{config, stands_for->owner()} {
    target = std::move(stands_for);
  }

  void attach(caf::attachable_ptr observer) override {
    relay::attach(std::move(observer));
    follow_target();
  }

  bool add_backlink(caf::abstract_actor* other) override {
    follow_target();
    return relay::add_backlink(other);
  }

private:
  void take(caf::mailbox_element_ptr letter) override { owner_.route(*target, std::move(letter)); }

  void follow_target() {
    in_later_task([this] {
      if (!std::exchange(follows_target_, true)) {
        target->watch([self = caf::weak_actor_ptr{ctrl()}](const result<void>& outcome) {
          if (const auto alive = self.lock()) {
            static_cast<stand_in*>(alive->get())->kill_proxy(nullptr, to_exit_reason(outcome));
          }
        });
      }
    });
  }

  bool follows_target_ = false;
};

template <class Relay, class... Arguments>
detail::any_actor make(caf::actor_system& system, const caf::node_id& node, caf::actor_id id,
                       Arguments&&... arguments) {
  caf::actor_config config;
  return caf::make_actor<Relay, detail::any_actor>(id, node, &system, config,
                                                   std::forward<Arguments>(arguments)...);
}

}  // namespace

detail::any_actor make_relay(router& owner, caf::actor_id id,
                             std::function<void(caf::mailbox_element&)> forward) {
  caf::actor_system& system = owner.caf().system();
  return make<function_relay>(system, system.node(), id, owner, std::move(forward));
}

detail::any_actor make_remote_proxy(std::shared_ptr<endpoint> target, const caf::node_id& node) {
  caf::actor_system& system = target->owner().caf().system();
  const caf::actor_id id = target->address().caf_id();
  return make<remote_proxy>(system, node, id, std::move(target));
}

detail::any_actor make_stand_in(std::shared_ptr<endpoint> target) {
  caf::actor_system& system = target->owner().caf().system();
  return make<stand_in>(system, system.node(), system.next_actor_id(), std::move(target));
}

caf::error reject(const error& failure) {
  return {static_cast<std::uint8_t>(failure.code()), error_category,
          caf::make_message(std::string{failure.what()})};
}

error from_caf(const caf::error& failure) {
  if (failure && failure.category() == error_category && failure.context().match_elements<std::string>()) {
    return {static_cast<errc>(failure.code()), failure.context().get_as<std::string>(0)};
  }
  if (failure == caf::sec::request_receiver_down) {
    return {errc::lost_peer, "the actor has ended"};
  }
  const bool is_late = failure == caf::sec::request_timeout;
  std::string text = to_string(failure);
  if (failure && failure.category() == caf::atom("system")) {
    text = to_string(static_cast<caf::sec>(failure.code()));
  } else if (failure && failure.category() == caf::atom("exit")) {
    text = to_string(static_cast<caf::exit_reason>(failure.code()));
  }
  return {is_late ? errc::timed_out : errc::exception, "CAF reports " + text};
}

caf::error to_exit_reason(const result<void>& outcome) {
  return outcome ? caf::error{} : reject(outcome.failure());
}

result<void> from_exit_reason(const caf::error& reason) {
  return reason ? from_caf(reason) : result<void>{};
}

void bounce(const detail::any_actor& sender, caf::message_id id, const error& failure) {
  if (sender && id.is_request()) {
    sender->enqueue(nullptr, id.response_id(), caf::make_message(reject(failure)), nullptr);
  }
}

}  // namespace troupe
