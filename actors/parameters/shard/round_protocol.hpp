#pragma once

#include <troupe/actors/parameters/shard/replicator.hpp>
#include <troupe/actors/parameters/shard/round_table.hpp>

namespace troupe {

/// One generation of a shard whose pieces update each in its owner's order: a plain service, a run without
/// sync, or one in which any loss would lose a piece.
///
/// The owner takes the rounds that its table lets through, one at a time. Where a piece has followers it
/// first adds up the gradients and sends them the sums with the record. They apply while it does, and it
/// answers when they have. Otherwise the sum and the update are one pass.
class round_protocol {
public:
  round_protocol(piece_holder& holder, replicator& followers, const proto::Service& service);

  [[nodiscard]] round_table& rounds() noexcept { return rounds_; }

  void take(held_request arrived) { rounds_.add(std::move(arrived)); }
  void take(const proto::AskVote& asked, const deferred<proto::Vote>& call);

  /// Starts the next thing that is due, and returns whether there was one. The holder must be idle.
  bool advance();
  /// Fails all that waits. The holder must be idle, and the replicator quiet.
  void dismiss(const error& cause);

private:
  [[nodiscard]] std::vector<piece_update> plan(const proto::Record& record, const update_round& pushed,
                                               bool only_lacking) const;
  void vote(const update_round& pushed);
  void answer_votes();
  void carry_out(const update_round& decided);

  piece_holder& holder_;
  replicator& followers_;
  round_table rounds_;
  std::vector<std::pair<proto::AskVote, deferred<proto::Vote>>> vote_calls_;
  std::vector<held_request> unconfirmed_;  // To be answered when the followers have the round.
  bool awaits_followers_ = false;
};

}  // namespace troupe
