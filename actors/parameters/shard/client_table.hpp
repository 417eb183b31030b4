#pragma once

#include <troupe/actors/parameters/shard/election.hpp>

#include <map>
#include <vector>

namespace troupe {

/// A shard's list of its clients, and of where each trainer is.
class client_table {
public:
  using client = election::client;

  /// What a client says of itself.
  struct claim {
    int trainer;  ///< -1 for none.
    int trainers;
  };

  struct departure {
    claim who;
    bool lost;
  };

  /// Throws if another client is that trainer.
  void attach(const client& id, claim given);

  /// The trainer will come from that node, unless it has come already.
  void expect(claim trainer, std::uint64_t node) { homes_.try_emplace(trainer.trainer, trainer, node); }

  /// A client that `stays` only stops being a trainer.
  void detach(const client& id, bool stays);

  /// Gives the clients that were on the node.
  [[nodiscard]] std::vector<client> lose(std::uint64_t node);

  /// Forgets what clients who counted another number of trainers have claimed. They are refused later.
  void settle(int trainers);

  /// Those since the last call.
  [[nodiscard]] std::vector<departure> take_departures();

  /// Those that have been taken, of trainers that have not come back.
  [[nodiscard]] const std::map<int, bool>& absent() const noexcept { return absent_; }
  /// Whether the departures that have not been taken are of as many trainers as they all count.
  [[nodiscard]] bool all_departed() const;

  [[nodiscard]] bool empty() const noexcept { return clients_.empty(); }

private:
  std::map<client, claim> clients_;
  std::map<int, std::pair<claim, std::uint64_t>>
      homes_;  // Also of those who have left: their pushes may not have.
  std::vector<departure> departures_;
  std::map<int, bool> absent_;  // Whether it was lost, by trainer.
};

}  // namespace troupe
