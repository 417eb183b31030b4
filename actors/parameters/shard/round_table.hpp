#pragma once

#include <troupe/actors/parameters/shard/exchange.hpp>

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <vector>

namespace troupe {

/// A request that a shard has yet to answer.
struct held_request {
  std::shared_ptr<exchange> content;
  std::function<void(result<message<proto::Exchanged>>)> reply;
  result<proto::Outcome> outcome = proto::Outcome{};  ///< Of its push, once that is over.
};

/// The pushes that make one update, in order of their trainers.
struct update_round {
  std::vector<const exchange*> pushes;
  std::optional<proto::Vote> verdict;  ///< Absent while this shard has yet to vote.
};

/// Decides, on one shard, which pushes make an update and when a request is answered. It is all of
/// consistency.
///
/// A trainer's requests are taken in order. A push waits for its round; then, if there is voting, for the
/// verdict; and when it is over, for the trainers that are too far behind.
class round_table {
public:
  /// A push may be repeated until its trainer has made this many more.
  static constexpr std::size_t remembered_pushes = 64;

  round_table(int trainers, const consistency& mode, bool voting)
      : mode_{mode}, voting_{voting}, trainers_(trainers) {}

  /// Throws if there is no such trainer, or it has left and this is a new push.
  void add(held_request arrived);

  /// The trainer makes no more pushes than it has sent. If it is `lost`, it brings no verdict either.
  void leave(int trainer, bool lost);

  /// Lets a new client go on as the trainer. Throws if it has left and others may have waited for it.
  void admit(int trainer);

  [[nodiscard]] bool all_leaving() const;

  /// And all their pushes are over.
  [[nodiscard]] bool all_have_left() const;

  [[nodiscard]] std::int64_t pushes(int trainer) const {
    return trainers_.at(trainer).made + trainers_.at(trainer).unmade;
  }

  /// The id of the trainer's newest push, and of its newest that has been answered.
  [[nodiscard]] std::int64_t last_push(int trainer) const { return trainers_.at(trainer).last_push; }
  [[nodiscard]] std::int64_t last_answered(int trainer) const { return trainers_.at(trainer).last_answered; }

  /// At most one for each trainer, and all of those who only pull.
  [[nodiscard]] std::vector<held_request> take_answerable();

  /// Every request that is unanswered. The table is of no use afterwards.
  [[nodiscard]] std::vector<held_request> take_all();

  /// A round to vote on or to apply. Call `vote` or `finish` with it before anything else.
  [[nodiscard]] std::optional<update_round> next_round() const;
  void vote(const update_round& voted, const proto::Vote& own);
  void finish(const update_round& over, const result<proto::Outcome>& outcome);

  /// This shard's vote on the round of that push. Absent while that is still to come.
  [[nodiscard]] std::optional<proto::Vote> vote_on(int trainer, std::int64_t push) const;

  /// Every trainer in a round brings the same verdict, and the first counts.
  void decide(int trainer, std::int64_t push, const proto::Vote& verdict);

private:
  enum class stage : std::uint8_t { waiting, voted, decided, over, answerable };

  struct entry {
    held_request held;
    stage now;
    std::uint64_t arrival;
    proto::Vote verdict;
  };

  struct record {
    std::optional<proto::Vote> vote;
    result<proto::Outcome> outcome = proto::Outcome{};
  };

  struct seat {
    std::deque<entry> queue;
    std::map<std::int64_t, record> pushes;
    std::int64_t last_push = 0;
    std::int64_t last_answered = 0;
    std::int64_t made = 0;    // Pushes that are over.
    std::int64_t unmade = 0;  // And those in the queue that are not.
    bool leaving = false;
    bool lost = false;

    [[nodiscard]] bool has_left() const noexcept { return leaving && unmade == 0; }
    [[nodiscard]] bool is_at(stage wanted) const { return !queue.empty() && queue.front().now == wanted; }
  };

  [[nodiscard]] std::vector<int> round_of(int trainer) const;
  [[nodiscard]] update_round gather(const std::vector<int>& members) const;
  void drop_if_orphaned(int trainer);

  consistency mode_;
  bool voting_;
  std::vector<seat> trainers_;
  std::vector<held_request> onlookers_;
  std::uint64_t arrivals_ = 0;
};

}  // namespace troupe
