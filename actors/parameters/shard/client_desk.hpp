#pragma once

#include <troupe/actors/parameters/shard/client_table.hpp>
#include <troupe/actors/parameters/shard/shard_engine.hpp>

#include <set>

namespace troupe {

/// The part of a shard actor that knows the clients of a plain service. It holds the election, watches their
/// nodes, and tells the rounds of the generation who has come and gone.
class client_desk {
public:
  client_desk(actor_context& self, std::function<void()> on_deserted)
      : self_{self}, on_deserted_{std::move(on_deserted)} {}

  /// `engine` is null before the initialisation has ended. Throws to refuse.
  [[nodiscard]] proto::Attached attach(const proto::Attach& request, shard_engine* engine);
  void detach(const proto::Detach& notice);
  void elect(const proto::Elect& request, const deferred<proto::Elected>& call);
  void close_election() { election_.close(); }

  /// At the end of the initialisation, at a halt with null, and in each later generation.
  void open(shard_engine& engine);
  void serve_with(shard_engine* engine) noexcept { engine_ = engine; }
  void resume(const proto::Resume& order, shard_engine& engine, bool is_new);
  void describe(proto::Holdings& holdings, const record_log& records) const;

  /// The service is beyond recovery, so no trainer need be waited for.
  void give_up();

private:
  void watch(std::uint64_t node);
  void pass_on_departures();

  actor_context& self_;
  std::function<void()> on_deserted_;
  client_table table_;
  election election_;
  std::set<std::uint64_t> watched_;
  std::optional<int> trainers_;  // Once the service is known.
  shard_engine* engine_ = nullptr;
  bool has_given_up_ = false;
};

}  // namespace troupe
