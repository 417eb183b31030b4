#pragma once

#include <troupe/actors/parameters/shard/exchange.hpp>

#include <deque>
#include <optional>
#include <vector>

namespace troupe {

/// The pushes that make one update, in order of their trainers.
struct update_round {
  std::vector<const exchange*> pushes;
  std::optional<proto::Vote> verdict;  ///< Absent while this shard has yet to vote.
};

/// Decides, on one owner and for one generation, which pushes make an update and when a request is answered.
/// It is all of consistency.
///
/// A trainer's requests are taken in order. A push waits for its round; then, if there is voting, for the
/// verdict; and when it is over, for the streams that are too far behind. A push that all of the shard's
/// pieces have applied is over from the start.
class round_table {
public:
  /// `made` has, for each stream, the least that any of the shard's pieces has in its ledger.
  round_table(int trainers, const consistency& mode, bool voting, std::vector<std::int64_t> made)
      : mode_{mode}, voting_{voting}, trainers_(trainers), made_{std::move(made)} {}

  /// Throws if there is no such trainer or stream, or the trainer has left and this is a new push.
  void add(held_request arrived);

  /// The trainer's pushes end with that number. With none it is lost: they end with those that have come, and
  /// it brings no verdict either.
  void leave(int trainer, std::optional<std::int64_t> last_number);

  /// Lets a new client go on as the trainer, and gives the least number that its first push may have.
  [[nodiscard]] std::int64_t admit(int trainer);

  /// The number and the id of the trainer's newest push that has yet to be answered, or zeros.
  [[nodiscard]] std::pair<std::int64_t, std::int64_t> newest_waiting(int trainer) const;

  /// At most one for each trainer, and those of the others in order.
  [[nodiscard]] std::vector<held_request> take_answerable();

  /// Every request that is unanswered. The table is of no use afterwards.
  [[nodiscard]] std::vector<held_request> take_all();

  /// A round to vote on or to apply. Call `vote` or `finish` with it before anything else.
  [[nodiscard]] std::optional<update_round> next_round() const;
  void vote(const update_round& voted, const proto::Vote& own);
  void finish(const update_round& over);

  /// This shard's vote on that push. Absent while that is still to come, and empty if the push is over.
  [[nodiscard]] std::optional<proto::Vote> vote_on(int trainer, std::int64_t number) const;

  /// Every trainer in a round brings the same verdict, and the first counts.
  void decide(int trainer, std::int64_t number, const proto::Vote& verdict);

private:
  enum class stage : std::uint8_t { waiting, voted, decided };

  struct entry {
    held_request held;
    std::uint64_t arrival;
    stage now = stage::waiting;
    proto::Vote votes;  // This shard's, and then all.

    [[nodiscard]] const proto::Push& push() const { return held.content->body.push(); }
  };

  struct seat {
    std::deque<entry> queue;
    bool is_leaving = false;
    std::optional<std::int64_t> last_number;
  };

  [[nodiscard]] bool is_over(const entry& one) const;
  [[nodiscard]] bool is_at(const seat& own, stage wanted) const;
  [[nodiscard]] bool has_left(int trainer) const;
  [[nodiscard]] bool all_have_left() const;
  [[nodiscard]] std::int64_t slowest() const;
  [[nodiscard]] bool is_answerable(const entry& one) const;
  [[nodiscard]] std::vector<int> round_of(int trainer) const;
  [[nodiscard]] std::optional<int> earliest_at(stage wanted) const;
  void drop_if_orphaned(int trainer);

  consistency mode_;
  bool voting_;
  std::vector<seat> trainers_;
  std::vector<std::int64_t> made_;
  std::vector<entry> onlookers_;
  std::uint64_t arrivals_ = 0;
};

}  // namespace troupe
