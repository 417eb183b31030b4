#pragma once

#include <troupe/actors/devices/device_actor.hpp>
#include <troupe/actors/devices/device_manager.hpp>
#include <troupe/actors/parameters/shard_store.hpp>

namespace troupe {

/// The part of a shard actor that serves one initialisation: it takes what the round table lets through, one
/// thing at a time, to the store and the device.
class shard_engine {
public:
  /// Ready when the values are on the device.
  [[nodiscard]] static future<std::shared_ptr<shard_engine>> start(actor_context& self,
                                                                   const message<proto::Stage>& staged);

  shard_engine(actor_context& self, device_manager devices, proto::Service service,
               std::shared_ptr<const shard_layout> layout, device opened, shard_values<row_store> values);

  [[nodiscard]] const proto::Service& service() const noexcept { return service_; }
  [[nodiscard]] const round_table& rounds() const noexcept { return rounds_; }

  /// These throw to refuse.
  void take(message<proto::Exchange> arrived, const deferred<proto::Exchanged>& call);
  void admit(int trainer) { rounds_.admit(trainer); }

  void take(const proto::AskVote& asked, const deferred<proto::Vote>& call);
  void take(const proto::Verdict& verdict);
  void take(const proto::Save& save, const deferred<proto::Saved>& call);
  void leave(int trainer, bool lost);

private:
  using armed_save = std::pair<proto::Save, deferred<proto::Saved>>;

  void advance();
  void vote(const update_round& pushed);
  void answer_votes();

  /// Applies a round, if it has pushes, and serves the requests and saves that are due then. Returns whether
  /// there was anything to do.
  bool carry_out(const update_round& decided);
  [[nodiscard]] std::vector<armed_save> take_due_saves(std::span<const request> answered);
  void write(const armed_save& save, std::span<const array> variables);
  void submit(shard_work work, std::function<void(std::span<const array>)> done);

  actor_context& self_;
  proto::Service service_;
  std::shared_ptr<const shard_layout> layout_;
  device_manager devices_;
  device device_;
  shard_store store_;
  round_table rounds_;
  bool busy_ = false;
  std::vector<std::pair<proto::AskVote, deferred<proto::Vote>>> vote_calls_;
  std::vector<armed_save> saves_;
};

}  // namespace troupe
