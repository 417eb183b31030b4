#pragma once

#include <troupe/actors/devices/actor/device_actor.hpp>
#include <troupe/actors/devices/device_manager.hpp>
#include <troupe/actors/parameters/shard/shard_store.hpp>

namespace troupe {

/// The part of a shard actor that serves one initialisation: it takes what the round table lets through, one
/// thing at a time, to the store and the device.
class shard_engine {
public:
  /// What an engine starts from.
  struct origin {
    proto::Service service;
    std::shared_ptr<const shard_layout> layout;
    std::function<shard_values<row_store>()> load;  ///< It runs on another thread.
    shared_tables tables;                           ///< If set, in place of those that are loaded.
  };

  /// A moment between two updates: all three conditions hold.
  struct moment {
    int trainer = 0;
    std::int64_t after_push = 0;  ///< That trainer's, answered. -1 for when all trainers have left.
    std::int64_t after_updates = 0;
  };
  /// Gets the dense values and the versions, or the failure of that push. The tables are of the same moment.
  using observer = std::function<void(result<shard_values<row_pages>>)>;

  /// Ready when the values are on the device.
  [[nodiscard]] static future<std::shared_ptr<shard_engine>> start(actor_context& self, const origin& from);

  shard_engine(actor_context& self, device_manager devices, const origin& from, device opened,
               shard_values<row_store> values);

  [[nodiscard]] const shard_layout& layout() const noexcept { return *layout_; }
  [[nodiscard]] const shared_tables& tables() const noexcept { return store_.tables(); }
  [[nodiscard]] const proto::Service& service() const noexcept { return service_; }
  [[nodiscard]] const round_table& rounds() const noexcept { return rounds_; }

  /// These throw to refuse.
  void take(message<proto::Exchange> arrived, const deferred<proto::Exchanged>& call);
  void admit(int trainer) { rounds_.admit(trainer); }

  void take(const proto::AskVote& asked, const deferred<proto::Vote>& call);
  void take(const proto::Verdict& verdict);
  void take(const proto::Save& save, const deferred<proto::Saved>& call);
  void leave(int trainer, bool lost);

  void observe(const moment& when, observer callback);
  /// While held it starts no update. Returns how many it has started.
  std::int64_t hold(bool held);
  /// Fails all that waits, and calls `done` when the device has finished. It takes nothing afterwards.
  void halt(const error& cause, std::function<void()> done);

private:
  void advance();
  void vote(const update_round& pushed);
  void answer_votes();

  /// Applies a round, if it has pushes, and serves the requests and observers that are due then. Returns
  /// whether there was anything to do.
  bool carry_out(const update_round& decided);
  [[nodiscard]] std::vector<observer> take_due_observers(std::span<const held_request> answered);
  void write(const std::string& file, shard_values<row_pages> values, const deferred<proto::Saved>& call);
  void submit(shard_work work, std::function<void()> done);

  actor_context& self_;
  proto::Service service_;
  std::shared_ptr<const shard_layout> layout_;
  device_manager devices_;
  device device_;
  shard_store store_;
  round_table rounds_;
  buffer_pool copies_;
  bool busy_ = false;
  bool held_ = false;
  std::int64_t updates_ = 0;
  std::int64_t next_meeting_ = 0;
  std::function<void()> when_idle_;  // Of a halt.
  std::vector<std::pair<proto::AskVote, deferred<proto::Vote>>> vote_calls_;
  std::vector<std::pair<moment, observer>> observers_;
};

}  // namespace troupe
