#pragma once

#include <troupe/actors/parameters/client/shard_set.hpp>

#include <list>

namespace troupe {

/// Carries a plain client through the generations of its service. After a loss it waits for the next one,
/// attaches to its shards, and makes the requests that are unanswered again, in order. A piece's ledger sees
/// to it that a push counts once. Its functions need the node's loop lock.
class service_connection : public std::enable_shared_from_this<service_connection> {
public:
  explicit service_connection(std::shared_ptr<shard_set> shards);

  [[nodiscard]] const proto::ClientId& id() const noexcept { return id_; }

  /// `missing` says why the set lacks one of the client's shards.
  [[nodiscard]] future<void> open(const std::optional<error>& missing);
  /// What each shard said when the client last attached.
  [[nodiscard]] const std::vector<proto::Attached>& greetings() const noexcept { return greetings_; }
  [[nodiscard]] future<void> describe(bool wait);
  [[nodiscard]] future<void> detach(bool stays, std::int64_t last_number);

  /// As `shard_set::send`.
  [[nodiscard]] future<message<proto::Exchanged>> send(exchange request,
                                                       std::shared_ptr<const void> kept = nullptr);
  /// For a push that has failed for its caller, who takes back the memory that it was sent from.
  void copy_newest_gradients();

  /// Ready when it is attached to a later generation than the one in which a call has failed. It fails with
  /// `cause` unless that is a loss, and the service keeps copies.
  [[nodiscard]] future<void> recover(const error& cause, std::int64_t failed_in);
  [[nodiscard]] bool is_recovering() const noexcept { return loss_.has_value(); }

private:
  struct open_request {
    exchange content;
    std::shared_ptr<const void> kept;
    promise<message<proto::Exchanged>> done;
    std::shared_ptr<std::function<std::string()>> activity;
  };

  [[nodiscard]] future<void> attach();
  void start(std::list<open_request>::iterator request);
  void reconnect_if_quiet();
  void end_recovery(const result<void>& outcome);

  std::shared_ptr<shard_set> shards_;
  proto::ClientId id_;
  std::vector<proto::Attached> greetings_;
  std::int64_t attached_in_ = 0;
  bool has_left_ = false;  // And every shard of some generation knows.
  std::list<open_request> unanswered_;
  int under_way_ = 0;

  // While it recovers.
  std::optional<error> loss_;
  bool is_reconnecting_ = false;
  std::vector<promise<>> awaiting_recovery_;
};

}  // namespace troupe
