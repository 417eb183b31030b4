// Readers pull: each has at most one request waiting at the holder, and one reply on its way. So a slow
// reader costs the publisher nothing but the one value that it is still being sent.

#include <troupe/messages/membership.pb.h>
#include <troupe/runtime/directory.hpp>
#include <troupe/runtime/latest.hpp>
#include <troupe/runtime/node_core.hpp>

namespace troupe {
namespace {

using holder_actor = actor<takes<proto::Latest>, takes<proto::ReadLatest, proto::Latest>>;

class holder_state {
public:
  using interface = holder_actor;
  static constexpr const char* name = "publisher";

  explicit holder_state(actor_context& self) : self_{self} {}

  interface::behavior_type make_behavior() {
    return {[this](message<proto::Latest>& value) {
              // Versions are random, so that a reader tells a restarted publisher's values from the old
              // one's.
              value.body.set_version(node_core::of(self_).home()->random_number() | 1U);
              value_ = std::move(value);
              for (const auto& reader : std::exchange(readers_, {})) {
                reader.reply(value_);
              }
            },
            [this](const message<proto::ReadLatest>& request) -> answer<proto::Latest> {
              if (value_.body.version() != 0 && value_.body.version() != request.body.after()) {
                return value_;
              }
              readers_.emplace_back(self_);
              return later<proto::Latest>;
            }};
  }

private:
  actor_context& self_;
  message<proto::Latest> value_;
  std::vector<deferred<proto::Latest>> readers_;
};

std::string directory_name(const std::string& name) {
  return "latest/" + name;
}

struct publication {
  ~publication() { std::ignore = stop(core->handle(), holder); }

  std::shared_ptr<node_core> core;
  holder_actor holder;
};

}  // namespace

std::function<void(detail::published_value)> detail::start_publishing(node& home, const std::string& name) {
  const auto shared = std::make_shared<publication>(node_core::of(home).shared_from_this(),
                                                    troupe::spawn<holder_state>(home));
  const auto refusal = std::make_shared<result<void>>();
  future_access::when_ready(give_name_async(home, shared->holder, directory_name(name)),
                            [refusal](result<void> outcome) { *refusal = std::move(outcome); });
  return [shared, refusal](published_value value) {
    message<proto::Latest> latest{{}, std::move(value.arrays)};
    latest.body.set_type(std::move(value.type));
    latest.body.set_body(std::move(value.body));
    troupe::send(shared->core->handle(), shared->holder, std::move(latest));
    const node_access core{shared->core->handle()};
    refusal->value();
  };
}

std::function<future<detail::published_value>()> detail::start_reading(node& home, const std::string& name) {
  return [core = node_core::of(home).shared_from_this(),
          holder = troupe::find<holder_actor>(home, directory_name(name)),
          seen = std::make_shared<std::atomic<std::uint64_t>>()] {
    message<proto::ReadLatest> request;
    request.body.set_after(*seen);
    return future_access::transform(
        typed_call(core->handle(), holder, std::move(request), patience::unlimited),
        [seen](result<message<proto::Latest>> outcome) {
          auto& [body, arrays] = outcome.value();
          *seen = body.version();
          return published_value{body.type(), body.body(), std::move(arrays)};
        });
  };
}

}  // namespace troupe
