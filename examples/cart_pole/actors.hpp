#pragma once

// Rollout workers try variations of the latest policy, a replay buffer keeps their episodes, and a learner
// moves the policy to the mean of the best ones (the cross-entropy method).

#include <troupe/runtime/latest.hpp>
#include <troupe/runtime/supervision.hpp>

#include "physics.hpp"

#include <cart_pole/messages.pb.h>

#include <algorithm>
#include <cmath>
#include <deque>
#include <optional>

namespace cart_pole {

using troupe::actor;
using troupe::actor_context;
using troupe::message;
using troupe::takes;

using buffer_actor = actor<takes<Episode>,         // From any worker.
                           takes<Sample, Batch>>;  // Answered when that many episodes are new.

class replay_buffer {
public:
  using interface = buffer_actor;

  explicit replay_buffer(actor_context& self) : self_{self} {}

  interface::behavior_type make_behavior() {
    return {[this](const message<Episode>& episode) {
              episodes_.push_back(episode);
              if (episodes_.size() > capacity) {
                episodes_.pop_front();
              }
              if (--awaited_ == 0) {
                learner_.reply(sample());
              }
            },
            [this](const message<Sample>& request) {
              awaited_ = request.body.count();
              learner_ = troupe::deferred<Batch>{self_};
              return troupe::later<Batch>;
            }};
  }

private:
  static constexpr std::size_t capacity = 200;

  message<Batch> sample() {
    std::vector<message<Episode>> chosen;
    std::ranges::sample(episodes_, std::back_inserter(chosen), capacity / 2, self_.random());
    message<Batch> batch;
    for (const auto& [body, arrays] : chosen) {
      batch.body.add_steps(body.steps());
      batch.arrays.push_back(arrays.at(0));
    }
    return batch;
  }

  actor_context& self_;
  std::deque<message<Episode>> episodes_;
  troupe::deferred<Batch> learner_;
  std::int64_t awaited_ = 0;
};

class rollout_worker {
public:
  using interface = actor<takes<Nothing>>;
  using arguments = Nothing;

  rollout_worker(actor_context& self, const message<Nothing>& /*given*/)
      : self_{self}, buffer_{troupe::find<buffer_actor>(self, "buffer")}, policies_{self, "policy"} {
    follow_policy();
  }

  static interface::behavior_type make_behavior() {
    return {[](const message<Nothing>&) {}};
  }

private:
  void follow_policy() {
    policies_.next_async().then(self_, [this](const message<Policy>& policy) {
      if (!std::exchange(policy_, policy.arrays.at(0))) {
        roll_out();
      }
      follow_policy();
    });
  }

  void roll_out() {
    std::vector<float> weights;
    for (const float mean : policy_.value().values<float>()) {
      weights.push_back(std::normal_distribution{mean, 0.3F}(self_.random()));
    }
    message<Episode> episode;
    episode.body.set_steps(play(weights, self_.random()));
    episode.arrays.emplace_back(std::move(weights));
    troupe::send(self_, buffer_, std::move(episode));
    self_.after(std::chrono::milliseconds{2},
                [this] { roll_out(); });  // A real simulator would take at least that.
  }

  actor_context& self_;
  buffer_actor buffer_;
  troupe::subscriber<Policy> policies_;
  std::optional<troupe::array> policy_;
};

class learner {
public:
  using interface = actor<takes<Train, Solved>>;

  learner(actor_context& self, buffer_actor buffer)
      : self_{self}, buffer_{std::move(buffer)}, policies_{self, "policy"} {}

  interface::behavior_type make_behavior() {
    return {[this](const message<Train>&) {
      try_policy(std::vector<float>(4), troupe::deferred<Solved>{self_});
      return troupe::later<Solved>;
    }};
  }

private:
  void try_policy(std::vector<float> weights, const troupe::deferred<Solved>& done) {
    policies_.publish({{}, {std::move(weights)}});
    message<Sample> request;
    request.body.set_count(100);
    troupe::call_async(self_, buffer_, request).then(self_, [this, done](const message<Batch>& batch) {
      const auto& steps = batch.body.steps();
      message<Solved> solved;
      solved.body.set_mean_steps(std::accumulate(steps.begin(), steps.end(), 0.0) / steps.size());
      if (solved.body.mean_steps() >= 475) {
        done.reply(solved);
      } else {
        try_policy(mean_of_best(batch), done);
      }
    });
  }

  /// A little longer than the mean, so that the workers' variations matter less and less. Its length has a
  /// limit, since a poor policy that they no longer change would stay for ever.
  static std::vector<float> mean_of_best(const message<Batch>& batch) {
    constexpr int best = 20;
    constexpr float longest = 3;
    std::vector<int> order(batch.arrays.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, std::greater{}, [&](int episode) { return batch.body.steps(episode); });
    std::vector<float> mean(4);
    for (const int episode : std::span{order}.first(best)) {
      std::ranges::transform(mean, batch.arrays[episode].values<float>(), mean.begin(),
                             [](float sum, float weight) { return sum + (weight / best); });
    }
    const float length = std::sqrt(std::inner_product(mean.begin(), mean.end(), mean.begin(), 0.0F));
    for (float& weight : mean) {
      weight *= std::min(1.2F, longest / length);
    }
    return mean;
  }

  actor_context& self_;
  buffer_actor buffer_;
  troupe::publisher<Policy> policies_;
};

}  // namespace cart_pole
