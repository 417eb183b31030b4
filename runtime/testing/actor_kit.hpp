#pragma once

// One actor under test. docs/testing.md is the guide.

#include <troupe/runtime/actor.hpp>
#include <troupe/runtime/testing/failure.hpp>

#include <any>
#include <deque>
#include <memory>
#include <optional>
#include <string>

namespace troupe::testing {

class simulation;

/// A job of one node on a virtual clock, where nothing runs until the test says so. Blocking calls such as
/// `call` and `future::get` also run it, and skip ahead to timers, until they have their answer.
class actor_kit {
public:
  /// The default seed is TROUPE_SEED, or else 1.
  explicit actor_kit(std::optional<std::uint64_t> seed = std::nullopt);
  ~actor_kit();

  actor_kit(const actor_kit&) = delete;
  actor_kit& operator=(const actor_kit&) = delete;

  [[nodiscard]] troupe::node& node() noexcept { return node_; }

  /// So that the kit can stand wherever a node is asked for.
  operator troupe::node&() noexcept { return node_; }

  /// Lets one actor take one turn, which handles at most one message. Returns whether any was ready.
  bool step();

  /// Steps until nothing is ready. The clock stands still.
  void settle() { advance({}); }

  /// Moves the clock on, firing timers and settling on the way.
  void advance(duration length);

  /// Throws `failure` with `cause`, the seed and the last messages.
  [[noreturn]] void fail(const std::string& cause) const;

private:
  std::shared_ptr<simulation> simulation_;
  troupe::node node_;
};

/// A call that a probe has taken. Dropping it unanswered fails the call.
template <class Request, class Reply>
struct probed_call : deferred<Reply> {
  message<Request> request;
};

template <class Interface>
class probe;

/// Stands in for an actor with this interface, and keeps the calls that it gets for the test to look at and
/// answer.
template <class... Signatures>
class probe<actor<Signatures...>> {
public:
  using interface = actor<Signatures...>;

  explicit probe(actor_kit& kit) : kit_{kit}, handle_{spawn<state>(kit, calls_)} {}

  [[nodiscard]] const interface& handle() const noexcept { return handle_; }

  /// Settles, and takes the oldest call. Throws `failure` if there is none, or it is not a `Request`.
  template <class Request>
    requires accepts<interface, Request>
  auto expect() {
    using wanted =
        probed_call<Request, typename detail::interface_parts<interface>::template reply_body<Request>>;
    const bool none = empty();
    wanted* oldest = none ? nullptr : std::any_cast<wanted>(&calls_->front().call);
    if (oldest == nullptr) {
      kit_.fail("the probe expected " + Request{}.GetTypeName() + ", and has " +
                (none ? "nothing" : calls_->front().type));
    }
    wanted taken = std::move(*oldest);
    calls_->pop_front();
    return taken;
  }

  /// Settles, and says whether every call has been taken.
  [[nodiscard]] bool empty() {
    kit_.settle();
    return calls_->empty();
  }

private:
  struct kept_call {
    std::string type;
    std::any call;
  };

  struct state {
    using interface = actor<Signatures...>;
    static constexpr const char* name = "probe";

    state(actor_context& context, std::shared_ptr<std::deque<kept_call>> kept)
        : self{context}, calls{std::move(kept)} {}

    typename interface::behavior_type make_behavior() {
      return {keeping<typename detail::signature_parts<Signatures>::request,
                      typename detail::signature_parts<Signatures>::reply>()...};
    }

    template <class Request, class Reply>
    auto keeping() {
      return [this](message<Request>& request) {
        calls->push_back(
            {request.body.GetTypeName(), probed_call<Request, Reply>{deferred<Reply>{self}, request}});
        return later<Reply>;
      };
    }

    actor_context& self;
    std::shared_ptr<std::deque<kept_call>> calls;
  };

  actor_kit& kit_;
  std::shared_ptr<std::deque<kept_call>> calls_ = std::make_shared<std::deque<kept_call>>();
  interface handle_;
};

}  // namespace troupe::testing
