#pragma once

#include <troupe/messages/schemas/membership.pb.h>
#include <troupe/runtime/settings/job_settings.hpp>

#include <algorithm>
#include <map>
#include <optional>
#include <vector>

namespace troupe {

class link_table;

/// What a node knows of its job: who it is itself, and who else is there. Unless they say otherwise, the
/// functions need the loop lock.
class job_view {
public:
  /// On the head: whom the job has yet to start with.
  struct absentees {
    std::vector<int> ranks;
    int hosts = 0;
  };

  /// Safe without the loop lock.
  [[nodiscard]] static const job_view& of(const node& home);

  explicit job_view(job_settings settings) : settings_{std::move(settings)} {}

  /// Safe without the loop lock, but for `id`, which a head may learn from its first member, and `address`,
  /// which follows the head.
  [[nodiscard]] const job_settings& settings() const noexcept { return settings_; }

  /// Safe without the loop lock.
  [[nodiscard]] const proto::Member& self() const noexcept { return self_; }

  /// The id of the node on which membership lives.
  [[nodiscard]] std::uint64_t head() const noexcept { return head_; }

  /// On a head: the id of the job's first, and how many have come before it. Safe without the loop lock.
  [[nodiscard]] std::uint64_t lineage() const {
    return settings_.heritage ? settings_.heritage->lineage() : self_.node();
  }
  [[nodiscard]] std::int64_t term() const { return settings_.heritage ? settings_.heritage->term() : 0; }

  /// It has no folder unless the job can outlive its head.
  [[nodiscard]] const proto::LogPlace& log() const noexcept { return log_; }
  void set_log(proto::LogPlace place) { log_ = std::move(place); }

  /// On a later head: what the members have told it, by key and node.
  [[nodiscard]] auto& notes() noexcept { return notes_; }

  /// How many of the job's barriers have ended, as far as this node has heard.
  [[nodiscard]] std::int64_t barriers() const noexcept { return barriers_; }
  void note_barriers(std::int64_t count) { barriers_ = std::max(barriers_, count); }

  /// The members that this node is linked to, and itself if it has a rank, by rank.
  [[nodiscard]] std::map<int, proto::Member> members() const;

  /// Fails, with the reason, if the rank is not in the job.
  [[nodiscard]] result<std::uint64_t> node_of_rank(int rank) const;

  /// The job's own, which may differ from this node's setting.
  [[nodiscard]] duration failure_timeout() const;

  /// Why this node is no longer in a job.
  [[nodiscard]] const std::optional<error>& cut_off() const noexcept { return cut_off_; }

  [[nodiscard]] bool has_had_members() const noexcept {
    return absent_.upper_bound(launcher_rank) != absent_.end();
  }
  [[nodiscard]] const absentees& awaited() const noexcept { return awaited_; }

  void set_awaited(absentees awaited) { awaited_ = std::move(awaited); }

  /// For a head that has started without knowing it.
  void set_size(int size) noexcept { settings_.size = size; }
  void set_cut_off(const error& cause) { cut_off_ = cause; }

  /// Says why there is no link to a rank.
  void set_absent(int rank, const error& cause) { absent_.insert_or_assign(rank, cause); }

private:
  // They fill it in as the node joins.
  friend class joiner;
  friend class node_core;
  friend class succession;

  [[nodiscard]] const link_table& links() const;

  job_settings settings_;
  proto::Member self_;
  std::uint64_t head_ = 0;
  const link_table* links_ = nullptr;  // Null once the node has left.
  std::optional<error> cut_off_;
  std::map<int, error> absent_;
  absentees awaited_;
  proto::LogPlace log_;
  std::map<std::string, std::map<std::uint64_t, std::string>> notes_;
  std::int64_t barriers_ = 0;
};

}  // namespace troupe
