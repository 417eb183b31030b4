#pragma once

#include <troupe/actors/parameters/client/shard_set.hpp>
#include <troupe/actors/training/trainer/weight_spans.hpp>

#include <functional>
#include <optional>
#include <set>

namespace troupe {

/// A trainer's way to the shards. It takes a push through the stages that the generation needs, and brings
/// the weights back. When a generation ends it drops what is under way, and says when the next can be used.
class step_sender {
public:
  using on_answer = std::function<void(const message<proto::Exchanged>&)>;

  /// What becomes of a call that is not answered.
  struct otherwise {
    std::function<void()> on_interrupted;
    std::function<void(const error&)> on_failure;
  };

  /// It calls `on_change` when `is_ready` may have changed.
  step_sender(actor_context& self, weight_spans weights, std::function<void()> on_change)
      : self_{self}, weights_{std::move(weights)}, on_change_{std::move(on_change)} {}

  /// The holders have the sums of `safe_steps` steps.
  void turn_to(const proto::Service& service, int trainer, std::int64_t safe_steps);
  void halt();
  /// Whether it has a generation, and no shard of an earlier one still uses the trainer's memory.
  [[nodiscard]] bool is_ready() const noexcept { return !is_halted_ && abandoned_ == 0; }
  [[nodiscard]] bool is_waiting() const noexcept { return under_way_ > 0; }
  [[nodiscard]] const shard_set& shards() const noexcept { return *shards_; }

  /// If the shards return the sums: the steps whose sums it has had whole, and the last one's answer.
  [[nodiscard]] std::int64_t summed() const noexcept { return summed_; }
  [[nodiscard]] const message<proto::Exchanged>& last_sums() const noexcept { return last_sums_; }

  // These need it to be ready. Where the shards return the sums, a request's one target is for those.
  /// Whether the gradients of the push with that number are gone with an attempt that has been given up: they
  /// have left as terms, or sums may have replaced them. Of the latter it says so once.
  [[nodiscard]] bool take_discard(std::int64_t number);
  /// A failure is left for `close`. A term's memory is free at `on_end`.
  void push_early(exchange request, const std::function<void()>& on_end);
  /// The answer has the bytes that the first trainer has shared.
  void close(exchange request, const on_answer& done, const otherwise& rest);
  /// Closes and seals the step, or pushes it whole. The weights are then those after it.
  void apply(exchange request, const on_answer& done, const otherwise& rest);
  /// Closes and seals the step. Every trainer then has its sums.
  void fetch_sums(exchange request, const on_answer& done, const otherwise& rest);
  void pull_weights(exchange request, const on_answer& done, const otherwise& rest);
  void pull(exchange request, const weight_spans& into, const on_answer& done, const otherwise& rest);
  void send(exchange request, const on_answer& done, const otherwise& rest);

private:
  /// Pulls the sums into the request's target, if it has one.
  void send_for_sums(exchange request, const on_answer& done, const otherwise& rest);
  [[nodiscard]] bool returns_sums() const { return shards_->contents().wire().returns_sums(); }

  actor_context& self_;
  weight_spans weights_;
  std::function<void()> on_change_;
  std::shared_ptr<shard_set> shards_ =
      std::make_shared<shard_set>(self_, std::vector<shard_set::member>{}, 0, 0);
  bool is_halted_ = true;
  int halts_ = 0;
  int under_way_ = 0;
  int abandoned_ = 0;
  int early_under_way_ = 0;
  std::function<void()> after_early_;
  std::int64_t summed_ = 0;
  message<proto::Exchanged> last_sums_;
  std::optional<array> summing_into_;  // These two until the step is sealed.
  std::int64_t summing_step_ = 0;

  // Of this generation.
  std::int64_t safe_steps_ = 0;
  std::set<int> pushed_early_;
  std::optional<error> early_failure_;
  std::optional<proto::Vote> verdict_;  // On the step under way, once it is closed.
};

}  // namespace troupe
