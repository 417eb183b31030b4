#pragma once

#include <troupe/actors/parameters/shard/piece_holder.hpp>

#include <deque>
#include <map>

namespace troupe {

/// A shard's work for the trainers of its own host, in one generation, so that a piece crosses the network
/// once each way however many they are. When all of them have asked for a piece of another host, it makes one
/// request to the owner. Its push has their gradients, added up as far as they form whole subtrees of the
/// fixed sum. What it pulls, it copies to each of them.
///
/// It holds nothing that recovery needs: to the owner it is those trainers, and to them it is the owner.
class relay {
public:
  /// It calls `on_change` whenever an owner has answered.
  relay(actor_context& self, piece_holder& holder, const proto::Service& service,
        std::function<void()> on_change);

  /// Throws to refuse.
  void take(held_request arrived);
  /// Starts the next thing that is due, and returns whether there was one. Both need the holder to be idle.
  bool advance();
  void dismiss(const error& cause);

private:
  struct open_request {
    held_request held;
    int missing;  // Pieces. It is answered only at 0, when its memory is no longer in use.
    std::optional<error> failure;
  };

  /// One piece's requests, one from each trainer.
  struct gathering {
    int piece;
    std::vector<std::shared_ptr<open_request>> requests;
  };

  void combine(const gathering& all);
  void add_gradients(const gathering& all, exchange& merged, shard_work& work);
  void pass_on(const gathering& all, exchange merged);
  void hand_out(const gathering& all, std::span<const cut> cuts, std::vector<array> values);
  [[nodiscard]] const proto::ActorAddress& owner_of(int piece) const;
  [[nodiscard]] array room(array_spec spec);
  [[nodiscard]] array_spec spec_of(const proto::Pull& pull, const cut& part) const;

  actor_context& self_;
  piece_holder& holder_;
  const proto::Service& service_;
  std::shared_ptr<std::function<void()>>
      on_change_;                        // Null once dismissed, so that late answers are dropped.
  int trainers_ = 0;                     // On this host.
  std::map<int, gathering> incomplete_;  // By piece.
  std::deque<std::function<void()>> due_;
  std::vector<std::shared_ptr<open_request>> open_;
  buffer_pool buffers_;
};

}  // namespace troupe
