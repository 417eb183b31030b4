#include <troupe/runtime/messaging/relay.hpp>

#include <caf/actor_proxy.hpp>
#include <caf/actor_system.hpp>
#include <caf/mailbox_element.hpp>
#include <caf/make_actor.hpp>

namespace troupe {
namespace {

constexpr caf::atom_value error_category = caf::atom("troupe");

class relay final : public caf::actor_proxy, public endpoint_holder {
public:
  relay(caf::actor_config& config, std::weak_ptr<environment> home, std::weak_ptr<const void> lifetime,
        relay_function forward, std::shared_ptr<endpoint> stands_for)
      : actor_proxy{config},
        home_{std::move(home)},
        lifetime_{std::move(lifetime)},
        forward_{std::move(forward)} {
    target = std::move(stands_for);
  }

  using actor_proxy::enqueue;

  void enqueue(caf::mailbox_element_ptr element, caf::execution_unit* /*context*/) override {
    const auto home = home_.lock();
    const detail::baton_guard guard{home.get()};
    if (!lifetime_.expired()) {
      const caf::message_id id = element->mid;
      forward_(id.is_response() ? id.request_id().integer_value() : 0, element->move_content_to_message());
    }
  }

  void kill_proxy(caf::execution_unit* /*context*/, caf::error /*reason*/) override {}

private:
  std::weak_ptr<environment> home_;
  std::weak_ptr<const void> lifetime_;
  relay_function forward_;
};

}  // namespace

detail::any_actor make_relay(caf::actor_system& system, const std::shared_ptr<environment>& home,
                             std::weak_ptr<const void> lifetime, relay_function forward,
                             std::shared_ptr<endpoint> target) {
  caf::actor_config config;
  return caf::make_actor<relay, detail::any_actor>(system.next_actor_id(), system.node(), &system, config,
                                                   home, std::move(lifetime), std::move(forward),
                                                   std::move(target));
}

caf::error reject(const error& failure) {
  return {static_cast<std::uint8_t>(failure.code()), error_category,
          caf::make_message(std::string{failure.what()})};
}

result<caf::message> read_reply(caf::message content) {
  if (!content.match_elements<caf::error>()) {
    return content;
  }
  const auto& failure = content.get_as<caf::error>(0);
  if (failure && failure.category() == error_category) {
    return error{static_cast<errc>(failure.code()), failure.context().get_as<std::string>(0)};
  }
  return error{errc::exception, "CAF reports " + to_string(failure)};
}

}  // namespace troupe
