#pragma once

#include <troupe/messages/error.hpp>
#include <troupe/messages/schemas/training.pb.h>

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

namespace troupe {

/// The members of a training run, and what follows from who they are. It has no actor and no clock.
class run_members {
public:
  /// A slice at which this many processes were lost, with no success between, ends the run.
  static constexpr int fatal_losses = 3;

  enum class role : std::uint8_t {
    waiting,   ///< A trainer that has no slices yet, or a node with only a shard.
    admitted,  ///< It gets slices in the generation that is being started.
    active,
    retired,  ///< It has handed its slices over, and may still hold pieces.
  };

  enum class departure : std::uint8_t {
    none,
    asked,
    overdue,  ///< It will not wait for a meeting.
    forced,   ///< Its loop has ended, so it cannot come to one.
  };

  struct entry {
    proto::Enrol enrolment;
    role part = role::waiting;
    departure leaves = departure::none;
    bool is_vetted = true;     ///< It has the device, and sees the folder.
    bool is_ready = false;     ///< Its loop waits for a step.
    bool has_started = false;  ///< Its first weights are gone.
    bool sees_folder = false;
    std::optional<std::pair<std::int64_t, std::int64_t>> at;  ///< The step and slice that it is computing.

    [[nodiscard]] bool trains() const { return enrolment.has_trainer(); }
    [[nodiscard]] bool stays() const { return leaves == departure::none; }
    [[nodiscard]] bool has_slices() const { return part == role::admitted || part == role::active; }
    [[nodiscard]] int rank() const { return enrolment.member().rank(); }
  };

  /// `size` is the number of ranks that the job started with.
  explicit run_members(int size) : size_{size} {}

  /// Both throw if the plan is settled, and the newcomer has another.
  void check(const proto::Enrol& enrolment) const;
  void add(const proto::Enrol& enrolment);
  void remove(std::uint64_t node) { entries_.erase(node); }
  [[nodiscard]] std::map<std::uint64_t, entry>& entries() noexcept { return entries_; }
  [[nodiscard]] entry* find(std::uint64_t node);
  /// Node ids, in order of rank.
  [[nodiscard]] std::vector<std::uint64_t> select(const std::function<bool(const entry&)>& is_wanted) const;
  [[nodiscard]] std::vector<std::uint64_t> in_role(role part) const {
    return select([part](const entry& one) { return one.part == part; });
  }
  void retire_leavers();
  [[nodiscard]] int count_trainers(bool leaving) const;
  [[nodiscard]] bool all_leaving() const;
  [[nodiscard]] bool has_had_trainer() const noexcept { return !early_trainers_.empty(); }

  /// Takes the first trainer's plan for the run's. Throws if that of a rank that the job started with
  /// differs, and gives the later ones whose does. Needs a trainer to have come.
  [[nodiscard]] std::map<std::uint64_t, error> settle();
  /// In place of that, and before any member is added: an earlier director has settled on this trainer.
  void inherit(const proto::Enrol& first) {
    early_trainers_.emplace(first.member().rank(), first);
    settled_ = true;
  }
  /// The first trainer's enrolment, once settled.
  [[nodiscard]] const proto::Enrol* first() const {
    return settled_ ? &early_trainers_.begin()->second : nullptr;
  }
  /// Whether it is neither among the ranks that the job started with, nor the first trainer. The run can
  /// start without it.
  [[nodiscard]] bool is_extra(const entry& member) const {
    return settled_ && member.rank() >= size_ && member.rank() != first()->member().rank();
  }
  /// The number of trainers that the run would have started with had none been lost. Throws if that is
  /// unknown.
  [[nodiscard]] int planned_trainers() const;
  /// An admitted trainer that still has the first one's weights. Throws if none is sure to.
  [[nodiscard]] const proto::ActorAddress& source_of_first_weights() const;

  /// Whether a member's shard only stands in, because some node that stays has nothing but a shard.
  [[nodiscard]] bool trainers_stand_in() const;

  /// A trainer's shard takes the device that this trainer has named. A node without a loop takes the first
  /// trainer's, and leaves out its number if the trainers have named different ones.
  void name_devices(proto::Service& service) const;
  /// Says who shares a host, in a generation with these trainers.
  void name_hosts(proto::Service& service, std::span<const std::uint64_t> trainers) const;

  /// The member has come through the slice that it was at, or the run through all steps before that one.
  void move_on(entry& member, std::optional<std::pair<std::int64_t, std::int64_t>> next);
  void acquit_before(std::int64_t step) { losses_.erase(losses_.begin(), losses_.lower_bound({step, 0})); }

  /// Adds to the cause of a member's loss the slice that it was at, and counts that against the slice.
  [[nodiscard]] error blame(const entry& lost, const error& cause);
  /// Why the run must end, if a slice has cost too many.
  [[nodiscard]] const std::optional<error>& poison() const noexcept { return poison_; }

private:
  int size_;
  std::map<std::uint64_t, entry> entries_;
  // Those that came before the plan was settled, by rank, whether or not they are still there.
  std::map<int, proto::Enrol> early_trainers_;
  std::map<int, bool> early_roles_;
  bool settled_ = false;
  std::map<std::pair<std::int64_t, std::int64_t>, int> losses_;  // By step and slice.
  std::optional<error> poison_;
};

}  // namespace troupe
