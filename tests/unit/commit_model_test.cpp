// Searches every order of the events of one step, with a loss at every point and another during the recovery.
// The shards are real step tables, and the controller is the real `settle`. A gradient is the set of slices
// in it.

#include <troupe/actors/parameters/shard/step_table.hpp>
#include <troupe/actors/recovery/settlement.hpp>

#include <boost/test/unit_test.hpp>

#include <algorithm>
#include <array>
#include <set>
#include <vector>

namespace troupe::test {
namespace {

constexpr int model_nodes = 3;
constexpr int model_pieces = 2;

using slice_set = unsigned;

struct letter {
  enum class kind : std::uint8_t { closing, seal, copy, sum };

  kind sort;
  int from;
  int to;
  int piece = 0;
  slice_set slices = 0;
  std::int64_t steps = 0;

  auto operator<=>(const letter&) const = default;
};

struct model_piece {
  bool is_held = false;
  std::int64_t steps = 0;
  slice_set applied = 0;
  slice_set sum = 0;
  std::vector<int> followers;
  int learner = -1;
  int unacknowledged = 0;

  auto operator<=>(const model_piece&) const = default;
};

/// A shard and a trainer.
struct model_node {
  bool is_alive = true;
  bool is_halted = false;
  step_table table;
  std::array<model_piece, model_pieces> pieces;
  bool has_open_record = false;
  bool has_final_record = false;
  unsigned closed_by = 0;
  unsigned voted_to = 0;

  slice_set slices = 0;
  bool has_sealed = false;
  bool has_left_slices = false;  // Its loop could take no more.

  auto operator<=>(const model_node&) const = default;
};

struct world {
  std::array<model_node, model_nodes> nodes;
  std::vector<int> shards;  // Of this generation, dead or alive.
  placement holders;
  std::set<letter> letters;
  int losses_left = 0;
  bool is_recovering = false;

  auto operator<=>(const world&) const = default;
};

class search {
public:
  search(int copies, int trainers)
      : copies_{copies}, all_slices_{(1U << static_cast<unsigned>(trainers)) - 1} {
    world first{.losses_left = 2};
    for (int piece = 0; piece < model_pieces; ++piece) {
      std::vector<std::uint64_t>& nodes = first.holders.emplace_back();
      for (int copy = 0; copy < copies; ++copy) {
        first.nodes.at(nodes.emplace_back((piece + copy) % model_nodes)).pieces.at(piece).is_held = true;
      }
    }
    for (int trainer = 0; trainer < trainers; ++trainer) {
      first.nodes.at(trainer).slices = 1U << static_cast<unsigned>(trainer);
    }
    start(first, 0, false);
    for (add(first); !open_.empty();) {
      const world* next = open_.back();
      open_.pop_back();
      expand(*next);
    }
  }

  [[nodiscard]] std::size_t states() const { return seen_.size(); }

  // How the recoveries have gone.
  int finished = 0;
  int kept = 0;
  int discarded = 0;
  int destroyed = 0;

private:
  static unsigned bit(int node) { return 1U << static_cast<unsigned>(node); }

  void add(const world& next) {
    if (const auto [found, is_new] = seen_.insert(next); is_new) {
      open_.push_back(&*found);
    }
  }

  /// Starts a generation, in which every trainer closes the step.
  void start(world& now, std::int64_t steps, bool keeps_sums) const {
    now.letters.clear();
    now.shards.clear();
    now.is_recovering = false;
    const auto is_trainer = [](const model_node& one) { return one.is_alive && one.slices != 0; };
    for (int self = 0; self < model_nodes; ++self) {
      model_node& own = now.nodes.at(self);
      if (!own.is_alive) {
        continue;
      }
      now.shards.push_back(self);
      std::vector<int> owned;
      for (int piece = 0; piece < model_pieces; ++piece) {
        const std::vector<std::uint64_t>& holders = now.holders[piece];
        model_piece& copy = own.pieces.at(piece);
        copy = std::ranges::count(holders, self) > 0
                   ? model_piece{true, copy.steps, copy.applied, keeps_sums ? copy.sum : 0}
                   : model_piece{};
        if (std::cmp_equal(holders.front(), self)) {
          owned.push_back(piece);
          copy.followers.assign(holders.begin() + 1, holders.end());
          for (int other = 0; other < model_nodes && std::ssize(holders) < copies_; ++other) {
            copy.learner = now.nodes.at(other).is_alive && std::ranges::count(holders, other) == 0
                               ? other
                               : copy.learner;
          }
        }
      }
      own.table.resume(steps, static_cast<int>(std::ranges::count_if(now.nodes, is_trainer)), owned,
                       keeps_sums);
      own.is_halted = own.has_sealed = false;
      own.has_open_record = keeps_sums;
      own.closed_by = own.voted_to = 0;
    }
    for (const int trainer : now.shards) {
      for (const int shard :
           steps == 0 && is_trainer(now.nodes.at(trainer)) ? now.shards : std::vector<int>{}) {
        now.letters.insert({letter::kind::closing, trainer, shard, 0, now.nodes.at(trainer).slices});
      }
    }
  }

  void apply(model_piece& copy) const {
    BOOST_REQUIRE_MESSAGE(copy.sum == all_slices_, "prepared before applied");
    copy.applied = std::exchange(copy.sum, 0);
    copy.steps = 1;
  }

  /// All that a shard does by itself.
  void advance(world& now, int self) const {
    model_node& own = now.nodes.at(self);
    if (own.is_halted || !own.is_alive || own.table.steps() > 0) {
      return;
    }
    own.has_open_record = own.has_open_record || own.table.is_closed();
    for (const int piece : own.table.take_complete()) {
      model_piece& copy = own.pieces.at(piece);
      own.table.hold(piece);
      copy.unacknowledged = static_cast<int>(copy.followers.size());
      std::ranges::for_each(copy.followers, [&](int other) {
        now.letters.insert({letter::kind::sum, self, other, piece, copy.sum});
      });
      if (copy.followers.empty()) {
        own.table.acknowledge(piece);
      }
    }
    own.voted_to = own.table.is_prepared() ? own.closed_by : 0;
    if (own.table.is_sealed()) {
      std::ranges::for_each(own.pieces, [&](model_piece& copy) {
        if (copy.is_held && copy.steps == 0) {
          apply(copy);
        }
      });
      own.has_final_record = true;
      own.has_open_record = false;
      own.table.next();
    }
  }

  void deliver(world& now, const letter& mail) const {
    now.letters.erase(mail);
    model_node& own = now.nodes.at(mail.to);
    model_piece& copy = own.pieces.at(mail.piece);
    if (mail.sort == letter::kind::closing && !own.is_halted) {
      for (int piece = 0; piece < model_pieces; ++piece) {
        const bool is_summing =
            std::cmp_equal(now.holders[piece].front(), mail.to) && !own.table.has_sum(piece);
        own.pieces.at(piece).sum |= is_summing ? mail.slices : 0;
        own.table.push(piece);
      }
      own.table.close();
      own.closed_by |= bit(mail.from);
    } else if (mail.sort == letter::kind::seal && !own.is_halted) {
      own.table.seal();
    } else if (mail.sort == letter::kind::copy) {
      copy = {true, mail.steps, mail.slices};
      own.has_final_record = own.has_final_record || mail.steps > 0;
    } else if (mail.sort == letter::kind::sum) {
      copy.sum = mail.slices;
      own.table.hold(mail.piece);
      model_node& owner = now.nodes.at(mail.from);
      if (--owner.pieces.at(mail.piece).unacknowledged == 0) {
        owner.table.acknowledge(mail.piece);
      }
      advance(now, mail.from);
    }
    advance(now, mail.to);
  }

  [[nodiscard]] static std::map<std::uint64_t, proto::Holdings> reports_of(const world& now) {
    std::map<std::uint64_t, proto::Holdings> reports;
    for (int self = 0; self < model_nodes; ++self) {
      const model_node& own = now.nodes.at(self);
      if (!own.is_alive) {
        continue;
      }
      proto::Holdings& report = reports[self];
      for (int piece = 0; piece < model_pieces; ++piece) {
        if (own.pieces.at(piece).is_held) {
          proto::Holdings::Piece& held = *report.add_pieces();
          held.set_piece(piece);
          held.add_ledger(own.pieces.at(piece).steps);
          held.set_has_sums(own.table.has_sum(piece));
        }
      }
      if (own.has_open_record) {
        report.mutable_open()->set_number(1);
      }
      if (own.has_final_record) {
        report.add_records()->add_streams(0);
      }
    }
    return reports;
  }

  /// Returns whether the run goes on.
  bool recover(world& now) {
    const settlement found = settle(now.holders, reports_of(now), true);
    const auto survivors = [&](const auto& is_so) {
      return std::ranges::count_if(now.nodes,
                                   [&](const model_node& one) { return one.is_alive && is_so(one); });
    };
    if (!found.is_whole()) {
      bool is_gone = false;
      for (int piece = 0; piece < model_pieces; ++piece) {
        is_gone =
            is_gone || survivors([&](const model_node& one) { return one.pieces.at(piece).is_held; }) == 0;
      }
      BOOST_REQUIRE_MESSAGE(is_gone, "it goes forward while a copy of each piece lives");
      ++destroyed;
      return false;
    }
    const std::int64_t steps = found.level().value();
    BOOST_REQUIRE_MESSAGE(
        steps == 1 || survivors([](const model_node& one) { return one.table.steps() > 0; }) == 0,
        "no step is undone");
    BOOST_REQUIRE_MESSAGE(steps == 0 || !found.records.empty(),
                          "a survivor has the record of a step that is finished");
    const bool recomputes = steps == 0 && !found.kept;
    BOOST_REQUIRE_MESSAGE(
        !recomputes || survivors([](const model_node& one) { return one.has_left_slices; }) == 0,
        "an attempt is whole once a trainer has had all votes");
    ++(steps == 1 ? finished : recomputes ? discarded : kept);
    auto* const heir = std::ranges::find_if(
        now.nodes, [](const model_node& one) { return one.is_alive && one.slices != 0; });
    if (heir == now.nodes.end()) {
      return false;
    }
    for (model_node& own : now.nodes) {
      heir->slices |= !own.is_alive && recomputes ? std::exchange(own.slices, 0) : 0;
    }
    for (int piece = 0; piece < model_pieces; ++piece) {
      for (const std::uint64_t holder : found.holders[piece]) {
        model_piece& copy = now.nodes.at(holder).pieces.at(piece);
        if (copy.steps < steps) {
          apply(copy);
        }
        now.nodes.at(holder).has_final_record = steps == 1;
      }
    }
    now.holders = found.holders;
    start(now, steps, found.kept.has_value());
    return true;
  }

  void check_end(const world& now) const {
    for (const model_node& own : now.nodes) {
      for (const model_piece& copy : own.pieces) {
        BOOST_REQUIRE_MESSAGE(!own.is_alive || !copy.is_held || copy.applied == all_slices_,
                              "every copy ends with the step");
      }
    }
  }

  void expand(const world& now) {
    bool can_move = false;
    const auto branch = [&](const auto& change) {
      world next = now;
      change(next);
      add(next);
      can_move = true;
    };
    bool is_quiet = true;
    for (const letter& mail : now.letters) {
      // A copy comes before the sums that follow it on the same link.
      const bool must_wait =
          mail.sort == letter::kind::sum && !now.nodes.at(mail.to).pieces.at(mail.piece).is_held;
      if (now.nodes.at(mail.to).is_alive) {
        if (!must_wait) {
          branch([&](world& next) { deliver(next, mail); });
        }
        is_quiet = is_quiet && (mail.sort < letter::kind::copy || !now.nodes.at(mail.from).is_alive);
      }
    }
    for (const int self : now.shards) {
      const model_node& own = now.nodes.at(self);
      if (!own.is_alive || own.is_halted) {
        continue;
      }
      is_quiet = false;
      if (now.is_recovering) {
        branch([&](world& next) { next.nodes.at(self).is_halted = true; });
      }
      if (!own.has_sealed && std::ranges::all_of(now.shards, [&](int shard) {
            return (now.nodes.at(shard).voted_to & bit(self)) != 0;
          })) {
        branch([&](world& next) {
          next.nodes.at(self).has_sealed = next.nodes.at(self).has_left_slices = true;
          std::ranges::for_each(now.shards,
                                [&](int shard) { next.letters.insert({letter::kind::seal, self, shard}); });
        });
      }
      for (int piece = 0; piece < model_pieces; ++piece) {
        if (const model_piece& copy = own.pieces.at(piece); copy.learner >= 0 && !own.table.has_sum(piece)) {
          branch([&](world& next) {
            next.letters.insert({letter::kind::copy, self, copy.learner, piece, copy.applied, copy.steps});
            next.nodes.at(self).pieces.at(piece).followers.push_back(copy.learner);
            next.nodes.at(self).pieces.at(piece).learner = -1;
          });
        }
      }
    }
    if (now.is_recovering && is_quiet) {
      world next = now;
      if (recover(next)) {
        add(next);
      }
    } else if (!can_move) {
      check_end(now);
    }
    for (const int victim : now.losses_left > 0 ? now.shards : std::vector<int>{}) {
      if (now.nodes.at(victim).is_alive) {
        branch([&](world& next) {
          next.nodes.at(victim).is_alive = false;
          next.is_recovering = true;
          --next.losses_left;
        });
      }
    }
  }

  int copies_;
  slice_set all_slices_;
  std::set<world> seen_;
  std::vector<const world*> open_;
};

BOOST_AUTO_TEST_SUITE(commit_model_test)

BOOST_AUTO_TEST_CASE(no_order_of_events_and_no_two_losses_tear_a_step) {
  for (const int copies : {2, 3}) {
    const search all{copies, 2};
    BOOST_TEST_MESSAGE(all.states() << " states with " << copies << " copies");
    BOOST_TEST((all.finished > 0 && all.kept > 0 && all.discarded > 0));
    BOOST_TEST((all.destroyed > 0) == (copies == 2));
  }
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
