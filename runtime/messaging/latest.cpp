// Readers pull: each has at most one request waiting at the holder, and one reply on its way. So a slow
// reader costs the publisher nothing but the one value that it is still being sent.

#include <troupe/messages/schemas/membership.pb.h>
#include <troupe/messages/text/fail.hpp>
#include <troupe/runtime/directory.hpp>
#include <troupe/runtime/latest.hpp>
#include <troupe/runtime/loop/environment.hpp>
#include <troupe/runtime/messaging/names.hpp>
#include <troupe/runtime/node/job_view.hpp>

#include <deque>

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
              value.body.set_version(self_.node().random_number() | 1U);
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
  publication(node& home, const std::string& given)
      : owner{home.share()},
        name{given},
        holder{spawn<holder_state>(home)},
        claim{home, directory_name(given)} {}

  /// The name is given up at once, so that a successor on this node finds it free.
  ~publication() {
    if (const node_lock lock{*owner}; !owner->has_left()) {
      claim.end({});
      std::ignore = stop_async(*owner, holder);
    }
  }

  publication(const publication&) = delete;
  publication& operator=(const publication&) = delete;

  std::shared_ptr<node> owner;
  std::string name;
  holder_actor holder;
  name_claim claim;
  result<void> refusal;
  std::function<void(result<void>)> on_claimed;
};

/// The news that a publisher on another node has ended may still be on its way to membership.
constexpr int claim_attempts = 20;
constexpr duration claim_interval = std::chrono::milliseconds{50};

void claim_name(const std::weak_ptr<publication>& weak, int attempts) {
  const auto conclude = [weak, attempts](const result<void>& outcome) {
    const auto own = weak.lock();
    if (!own) {
      return;
    }
    node& home = *own->owner;
    const bool is_taken =
        !outcome && outcome.failure().code() == errc::invalid_state && !job_view::of(home).cut_off();
    if (is_taken && attempts > 1) {
      environment_of(home).after(claim_interval, [=] { claim_name(weak, attempts - 1); });
      return;
    }
    own->refusal =
        is_taken ? make_error(errc::invalid_state, "'{}' has another publisher", own->name) : outcome;
    if (own->on_claimed) {
      own->on_claimed(own->refusal);
    } else if (is_taken) {
      home.log(log_level::warning, own->refusal.failure().what());
    }
  };
  if (const auto own = weak.lock()) {
    future_from([&] {
      return own->claim.publish(from_proto(address_of(*own->owner, own->holder)));
    }).on_ready(conclude);
  }
}

/// One subscriber. Its one request serves whichever future waits when the answer comes, or else the next.
class reading : public std::enable_shared_from_this<reading> {
public:
  reading(node& home, const std::string& name)
      : home_{home.share()}, holder_{find<holder_actor>(home, directory_name(name))} {}

  future<detail::published_value> next() {
    const node_lock lock{*home_};
    const auto waiter = waiters_.emplace_back(
        std::make_shared<detail::future_state<detail::published_value>>(detail::loop_of(*home_)));
    waiter->await(std::nullopt, [] { return "waiting for a published value"; });
    serve();
    return future{waiter};
  }

private:
  void serve() {
    std::erase_if(waiters_, [](const auto& waiter) { return waiter->ready(); });  // Cancelled or timed out.
    if (answer_ && !waiters_.empty()) {
      const auto waiter = std::move(waiters_.front());
      waiters_.pop_front();
      waiter->complete(*std::exchange(answer_, std::nullopt));
    }
    if (!waiters_.empty() && !std::exchange(asking_, true)) {
      call_async(*home_, holder_, request_, no_time_limit)
          .on_ready([self = shared_from_this()](result<message<proto::Latest>> outcome) {
            self->take(std::move(outcome));
          });
    }
  }

  void take(result<message<proto::Latest>> outcome) {
    asking_ = false;
    answer_ = detail::attempt([&] {
      auto& [body, arrays] = outcome.value();
      request_.body.set_after(body.version());
      return detail::published_value{body.type(), body.body(), std::move(arrays)};
    });
    serve();
  }

  std::shared_ptr<node> home_;
  holder_actor holder_;
  message<proto::ReadLatest> request_;
  bool asking_ = false;
  std::optional<result<detail::published_value>> answer_;
  std::deque<std::shared_ptr<detail::future_state<detail::published_value>>> waiters_;
};

}  // namespace

std::function<void(detail::published_value)> detail::start_publishing(
    node& home, const std::string& name, std::function<void(result<void>)> on_claimed) {
  const node_lock lock{home};
  const auto shared = std::make_shared<publication>(home, name);
  shared->on_claimed = std::move(on_claimed);
  claim_name(shared, claim_attempts);
  return [shared](published_value value) {
    message<proto::Latest> latest{{}, std::move(value.arrays)};
    latest.body.set_type(std::move(value.type));
    latest.body.set_body(std::move(value.body));
    troupe::send(*shared->owner, shared->holder, std::move(latest));
    const node_lock reading{*shared->owner};
    shared->refusal.value();
  };
}

std::function<future<detail::published_value>()> detail::start_reading(node& home, const std::string& name) {
  return std::bind_front(&reading::next, std::make_shared<reading>(home, name));
}

}  // namespace troupe
