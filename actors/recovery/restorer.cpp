#include <troupe/actors/checkpoints/format/shard_file.hpp>
#include <troupe/actors/parameters/shard/shard.hpp>
#include <troupe/actors/recovery/restorer.hpp>

#include <algorithm>
#include <utility>
#include <vector>

namespace troupe {
namespace {

/// A shard, or a trainer that has its first weights.
using image_source = actor<takes<proto::Fetch, proto::Image>>;

/// The old shards that have something for the new one. It is at least one, which gives the versions.
std::vector<int> old_shards_for(const shard_layout& layout, int old_shards, bool needs_rows) {
  const std::vector<range> held = layout.contents.split(old_shards);
  std::vector<int> needed;
  for (int old = 0; old < old_shards; ++old) {
    if (needs_rows || held[old].within(layout.held).size() > 0) {
      needed.push_back(old);
    }
  }
  return needed.empty() ? std::vector{0} : needed;
}

}  // namespace

void restorer::check_generation(std::int64_t claimed) const {
  if (claimed != generation_) {
    throw generation_over();
  }
}

void restorer::capture(shard_engine& engine, const proto::Capture& order,
                       const deferred<proto::Captured>& call) {
  const snapshot_id id{generation_, order.step()};
  const auto take = [this, &engine, id, call,
                     backup = order.backup()](const result<shard_values<row_pages>>& values) {
    if (!values || id.generation != generation_) {
      call.fail(values ? generation_over() : values.failure());
      return;
    }
    message<proto::KeepCopy> copy =
        vault_.keep_own(id, engine.layout(), values.value(), engine.tables(), backup.node());
    message<proto::Captured> captured;
    captured.body.set_version(values.value().versions.empty() ? 0
                                                              : std::ranges::max(values.value().versions));
    const auto answer = [call, captured] { call.reply(captured); };
    if (backup.node() == 0) {
      answer();
      return;
    }
    future<void> copied =
        call_async(self_, handle_at<shard_actor>(self_, backup), std::move(copy), no_time_limit);
    copied.then(self_, answer, [call](const error& failure) { call.fail(failure); });
  };
  engine.observe({.after_push = order.after_push(), .after_updates = order.after_updates()}, take);
  engine.hold(false);
}

void restorer::keep_copy(const message<proto::KeepCopy>& copy) {
  check_generation(copy.body.snapshot().generation());
  vault_.keep_copy(copy);
}

void restorer::commit(const proto::SnapshotId& snapshot) {
  vault_.commit(from_proto(snapshot));
  safe_ = snapshot.generation() == generation_;
}

void restorer::enter(std::int64_t generation) {
  generation_ = generation;
  safe_ = false;
}

void restorer::go_back(const proto::Halt& order) {
  vault_.go_back(order.has_keep() ? std::optional{from_proto(order.keep())} : std::nullopt);
}

void restorer::fetch(const proto::Fetch& request, const deferred<proto::Image>& call) {
  check_generation(request.generation());
  vault::part held = vault_.read(request.old_shard());
  image wanted = held.dense.dense_part({request.first(), request.end()});
  if (held.rows.empty()) {
    call.reply(wanted.pack());
    return;
  }
  self_.node()
      .offload(
          [request, wanted = std::move(wanted), rows = std::move(held.rows)]() mutable {
            for (const row_pages& table : rows) {
              wanted.tables.push_back(rows_for(table, request.shard(), request.shards()));
            }
            return std::exchange(wanted, {}).pack();
          },
          offload_start::at_once)
      .then(
          self_, [call](message<proto::Image> packed) { call.reply(std::move(packed)); },
          [call](const error& failure) { call.fail(failure); });
}

future<std::shared_ptr<shard_engine>> restorer::rebuild(const proto::Rebuild& order) {
  check_generation(order.service().generation());
  const auto layout =
      std::make_shared<const shard_layout>(order.service(), order.shard(), device_manager{self_}.operators());
  shard_engine::origin from{order.service(), layout};
  if (order.has_files()) {
    from.load = [layout, stored = order.files(), &files = self_.node().disk()] {
      return read_shard(files, *layout, stored);
    };
    return shard_engine::start(self_, from);
  }
  from.tables = vault_.tables_for(*layout);
  if (from.tables) {
    from.load = [layout, dense = vault_.own_dense()] { return assemble(*layout, {dense}); };
    return shard_engine::start(self_, from);
  }

  message<proto::Fetch> request;
  request.body.set_generation(generation_);
  request.body.set_first(layout->held.first);
  request.body.set_end(layout->held.end);
  request.body.set_shard(layout->shard);
  request.body.set_shards(layout->shards);
  std::vector<future<message<proto::Image>>> fetched;
  for (const int old : order.has_trainer() ? std::vector{0}
                                           : old_shards_for(*layout, order.holders_size(),
                                                            !layout->contents.wire().tables().empty())) {
    request.body.set_old_shard(old);
    const auto holder =
        handle_at<image_source>(self_, order.has_trainer() ? order.trainer() : order.holders(old));
    fetched.push_back(call_async(self_, holder, request, no_time_limit));
  }
  return when_all(std::move(fetched))
      .then(self_, [this, from](const std::vector<message<proto::Image>>& packed) mutable {
        const auto parts = std::make_shared<std::vector<image>>();
        for (const message<proto::Image>& one : packed) {
          parts->push_back(image::from(one.body, one.arrays));
        }
        from.load = [layout = from.layout, parts] { return assemble(*layout, std::move(*parts)); };
        return shard_engine::start(self_, from);
      });
}

}  // namespace troupe
