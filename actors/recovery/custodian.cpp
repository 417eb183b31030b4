#include <troupe/actors/recovery/custodian.hpp>
#include <troupe/actors/recovery/placement.hpp>
#include <troupe/runtime/links/data_plane.hpp>
#include <troupe/runtime/membership/member.hpp>
#include <troupe/runtime/node/job_view.hpp>

#include <algorithm>
#include <string>

namespace troupe {

shard_actor custodian::handle(const proto::ActorAddress& shard) const {
  return handle_at<shard_actor>(self_, shard);
}

const proto::ActorAddress* custodian::holder(const proto::Service::Place& place) const {
  if (members_.contains(place.shard().node())) {
    return &place.shard();
  }
  return members_.contains(place.backup().node()) ? &place.backup() : nullptr;
}

std::optional<std::int64_t> custodian::restorable_step() const {
  if (!committed_ || std::ranges::any_of(committed_->places,
                                         [this](const auto& place) { return holder(place) == nullptr; })) {
    return std::nullopt;
  }
  return committed_->id.step;
}

void custodian::then_all(std::vector<std::pair<std::uint64_t, future<void>>> parts,
                         std::function<void()> go_on) {
  parts.emplace_back(0, ready_future());  // There may be no other.
  const auto count_down = [missing = std::make_shared<std::size_t>(parts.size()),
                           go_on = std::make_shared<std::function<void()>>(std::move(go_on))] {
    if (--*missing == 0) {
      (*go_on)();
    }
  };
  for (auto& [node, part] : parts) {
    then(std::move(part), count_down, node);
  }
}

void custodian::expect_loss(const error& cause) {
  const duration timeout = std::min(job_view::of(self_).failure_timeout(), duration::max() / 4);
  self_.heartbeat(3 * timeout, [this, cause, generation = generation_] {
    if (generation == generation_) {
      on_failure_(0, cause);
    }
  });
}

void custodian::halt(std::function<void()> go_on) {
  message<proto::Halt> order;
  order.body.set_generation(++generation_);
  if (!restorable_step()) {
    committed_.reset();
  }
  if (committed_) {
    *order.body.mutable_keep() = to_proto(committed_->id);
  }
  std::vector<std::pair<std::uint64_t, future<void>>> halted;
  halted.reserve(members_.size());
  for (const auto& [node, other] : members_) {
    halted.emplace_back(node, call_async(self_, handle(other.shard), order, no_time_limit));
  }
  then_all(std::move(halted), std::move(go_on));
}

void custodian::seat(proto::Service& service, std::span<const std::uint64_t> nodes, int shards) {
  std::vector<std::string> hosts;
  hosts.reserve(nodes.size());
  for (const std::uint64_t node : nodes) {
    hosts.push_back(place_of(members_.at(node).who));
  }
  service.set_shards(shards);
  service.clear_places();
  for (const std::optional<std::size_t>& backup : choose_backups(hosts, shards)) {
    const member& owner = members_.at(nodes[service.places_size()]);
    proto::Service::Place& place = *service.add_places();
    *place.mutable_shard() = owner.shard;
    place.set_rank(owner.who.rank());
    if (backup) {
      *place.mutable_backup() = members_.at(nodes[*backup]).shard;
    }
  }
  if (!shards_) {
    shards_ = std::make_shared<shard_set>(self_, std::vector<shard_set::member>{}, -1, service.trainers());
  }
  shards_->move_to({service}, -1);
}

void custodian::adopt(proto::Service service, std::span<const std::uint64_t> nodes) {
  seat(service, nodes, service.shards());
}

void custodian::rebuild(proto::Rebuild order, std::span<const std::uint64_t> nodes, int shards,
                        std::function<void()> go_on) {
  order.mutable_service()->set_id(self_.random()());
  order.mutable_service()->set_generation(generation_);
  seat(*order.mutable_service(), nodes, shards);
  if (!order.has_files() && !order.has_trainer()) {
    for (const proto::Service::Place& place : committed_.value().places) {
      *order.add_holders() = *holder(place);
    }
  }
  std::vector<std::pair<std::uint64_t, future<void>>> built;
  built.reserve(shards);
  for (const shard_set::member& shard : shards_->members()) {
    order.set_shard(static_cast<int>(built.size()));
    built.emplace_back(shard.node,
                       call_async(self_, shard.actor, message<proto::Rebuild>{order}, no_time_limit));
  }
  then_all(std::move(built), std::move(go_on));
}

void custodian::capture(std::int64_t step, std::int64_t updates, std::function<void(std::int64_t)> go_on) {
  proto::Capture order;
  order.set_step(step);
  order.set_after_updates(updates);
  then(shards_->capture(order), [this, step, go_on = std::move(go_on)](std::int64_t version) {
    commit(step);
    go_on(version);
  });
}

void custodian::commit(std::int64_t step) {
  const auto& places = shards_->service().body.places();
  committed_ = record{{generation_, step}, {places.begin(), places.end()}};
  message<proto::CommitSnapshot> notice;
  *notice.body.mutable_snapshot() = to_proto(committed_->id);
  for (const auto& [node, other] : members_) {
    send(self_, handle(other.shard), notice);
  }
}

}  // namespace troupe
