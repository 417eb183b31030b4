#include <troupe/runtime/messaging/names.hpp>
#include <troupe/runtime/messaging/router.hpp>
#include <troupe/runtime/node/node_core.hpp>
#include <troupe/runtime/supervision.hpp>

#include <algorithm>

namespace troupe {
namespace {

/// Keeps one named actor running. It lives for as long as a callback of its own is pending.
class supervisor final : public std::enable_shared_from_this<supervisor> {
public:
  supervisor(node& home, const std::string& name, detail::spawn_request request, supervision_options options)
      : core_{node_core::of(home)},
        claim_{home, name},
        name_{name},
        request_{std::move(request)},
        options_{std::move(options)} {}

  void adopt_by(actor_context& parent) {
    fail_parent_ = [&parent, post = parent.mailbox()](const error& cause) {
      post([&parent, cause] { parent.quit(cause); });
    };
    parent.at_end([self = weak_from_this()] {
      if (const auto alive = self.lock()) {
        alive->finish({});
      }
    });
  }

  /// The future says whether the name was free.
  future<void> start() {
    request_.supervised = true;
    return claim_.publish(std::nullopt).then_result([self = shared_from_this()](const result<void>& claimed) {
      claimed ? self->spawn_child() : self->finish(claimed);
      claimed.value();
    });
  }

private:
  [[nodiscard]] bool in_job(int rank) const { return static_cast<bool>(core_.job().node_of_rank(rank)); }

  void spawn_child() {
    if (finished_) {
      return;
    }
    const auto usable = std::ranges::find_if(options_.ranks, [this](int rank) { return in_job(rank); });
    abandoned_ranks_.insert(abandoned_ranks_.end(), options_.ranks.begin(), usable);
    rank_ = usable != options_.ranks.end() ? *usable : core_.handle().rank();
    detail::spawn_on(core_.handle(), rank_, request_)
        .on_ready([self = shared_from_this()](const result<detail::any_actor>& started) {
          if (started) {
            self->on_started(started.value());
          } else {
            self->on_refused(started.failure());
          }
        });
  }

  /// A host that is on its way out has started nothing, so trying the next one is no restart.
  void on_refused(const error& cause) {
    if (cause.code() != errc::lost_peer || rank_ == core_.handle().rank() ||
        core_.messaging().actors().closing()) {
      on_ended(cause);
      return;
    }
    std::erase(options_.ranks, rank_);
    abandoned_ranks_.push_back(rank_);
    spawn_child();
  }

  void on_started(const detail::any_actor& child) {
    child_ = child;
    if (finished_) {
      stop_child();
      return;
    }
    for (const int rank : std::exchange(abandoned_ranks_, {})) {
      core_.handle().recovered(rank);
    }
    endpoint& target = *core_.messaging().actors().endpoint_of(child);
    std::ignore = claim_.publish(target.address());
    target.watch([self = shared_from_this()](const result<void>& outcome) { self->on_ended(outcome); });
  }

  void on_ended(const result<void>& outcome) {
    child_ = nullptr;
    if (outcome || core_.messaging().actors().closing()) {
      finish(outcome);
      return;
    }
    const error cause = first_cause_.emplace(first_cause_.value_or(outcome.failure()));
    if (restarts_++ >= options_.max_restarts) {
      finish(cause.during(fmt::format("gave up on '{}' after {} restarts", name_, options_.max_restarts)));
      return;
    }
    if (!in_job(rank_)) {
      abandoned_ranks_.push_back(rank_);
    }
    spawn_child();
  }

  void finish(const result<void>& outcome) {
    if (std::exchange(finished_, true)) {
      return;
    }
    claim_.end(outcome);
    stop_child();
    if (!outcome && fail_parent_) {
      fail_parent_(outcome.failure());
    }
  }

  void stop_child() {
    if (child_) {
      std::ignore = detail::stop(core_.handle(), std::exchange(child_, nullptr));
    }
  }

  node_core& core_;
  name_claim claim_;
  std::string name_;
  detail::spawn_request request_;
  supervision_options options_;
  std::function<void(const error&)> fail_parent_;

  detail::any_actor child_;
  int rank_ = 0;
  int restarts_ = 0;
  std::optional<error> first_cause_;
  std::vector<int> abandoned_ranks_;  // Passed over because they are gone, and not yet made up for.
  bool finished_ = false;
};

}  // namespace

void detail::supervise(node& home, actor_context* parent, const std::string& name, spawn_request request,
                       supervision_options options) {
  for (const int rank : options.ranks) {
    if (rank < 0 || rank >= home.size()) {
      refuse("cannot run '{}' on rank {} of a job of {}", name, rank, home.size());
    }
  }
  future<void> claimed;
  {
    const node_access guard{home};
    const auto made = std::make_shared<supervisor>(home, name, std::move(request), std::move(options));
    if (parent != nullptr) {
      made->adopt_by(*parent);
    }
    claimed = made->start();
  }
  if (environment::held() == nullptr) {
    claimed.get();
  }
}

}  // namespace troupe
