#include <troupe/actors/checkpoints/saving/checkpoint_writer.hpp>
#include <troupe/actors/parameters/shard/optimizer.hpp>
#include <troupe/messages/arrays/array_header.hpp>
#include <troupe/runtime/node/job_view.hpp>

#include <cstdio>
#include <numeric>

namespace troupe {
namespace {

using std::filesystem::path;

constexpr const char* probe_name = "probe";

std::string state_name(std::size_t number) {
  return number < 2 ? std::array{"user", "progress"}.at(number) : fmt::format("position/{}", number - 2);
}

std::string shard_name(std::size_t shard) {
  return fmt::format("shard-{:05}.safetensors", shard);
}

void add_catalog(run_settings& settings, const proto::Catalog& wire) {
  const auto optimizer = [&](int index) { return index < 0 ? "" : "; " + to_string(wire.optimizers(index)); };
  std::string order;
  for (const proto::Catalog::Parameter& entry : wire.parameters()) {
    settings[fmt::format("parameter '{}'", entry.name())] =
        to_string(read_spec(entry.spec())) +
        (wire.returns_sums() ? "; the loop's own optimizer" : optimizer(entry.optimizer()));
    order += entry.name() + '\0';
  }
  const auto limit = [](std::string_view name, std::int64_t value) {
    return value > 0 ? fmt::format(", {} {}", name, value) : "";
  };
  for (const proto::Catalog::Table& entry : wire.tables()) {
    settings[fmt::format("table '{}'", entry.name())] =
        fmt::format("width {}, seed {}, bound {}{}{}{}{}", entry.width(), entry.seed(), entry.bound(),
                    limit("admit_after", entry.admit_after()), limit("evict_after", entry.evict_after()),
                    limit("max_rows", entry.max_rows()), optimizer(entry.optimizer()));
  }
  settings["consistency"] = wire.consistency();
  if (wire.clip_norm() > 0) {  // The norm's blocks depend on the order.
    settings["clip_norm"] = fmt::format("{}", wire.clip_norm());
    settings["the order of the parameters"] =
        fmt::format("{:016x}", checksum_of(std::as_bytes(std::span{order})));
  }
}

std::vector<std::int64_t> versions_for(const proto::Catalog& wanted, const manifest& stored) {
  std::map<std::string, std::int64_t> by_name;
  for (const auto* entries : {&stored.parameters, &stored.tables}) {
    for (const manifest::entry& entry : *entries) {
      by_name[entry.name] = entry.version;
    }
  }
  std::vector<std::int64_t> versions;
  const auto version = [&](const auto& entry) { return by_name[entry.name()]; };
  std::ranges::transform(wanted.parameters(), std::back_inserter(versions), version);
  std::ranges::transform(wanted.tables(), std::back_inserter(versions), version);
  return versions;
}

/// The highest that any shard has for each.
std::vector<std::int64_t> versions_in(std::span<const proto::Saved> saved) {
  std::vector<std::int64_t> versions(saved.front().versions_size());
  for (const proto::Saved& part : saved) {
    std::ranges::transform(versions, part.versions(), versions.begin(), std::ranges::max);
  }
  return versions;
}

std::int64_t count_updates(const std::vector<std::int64_t>& versions) {
  return std::reduce(versions.begin(), versions.end());
}

}  // namespace

void checkpoint_writer::lock(disk& files) {
  if (files.exists(options_.folder / manifest::file_name)) {
    refuse("{} is one checkpoint; give the folder that holds it", options_.folder.string());
  }
  lock_.reset();
  lock_ = log_ ? claim_folder(*home_, *log_) : claim_folder(*home_, options_.folder);
}

void checkpoint_writer::confirm_role(proof by) const {
  if (log_) {
    troupe::confirm_role(*home_, options_.folder, by);
  }
}

void checkpoint_writer::write_probe(disk& files) const {
  const path probe = options_.folder / probe_name;
  const auto write = [&] {
    files.write_synced(probe, [&](const disk::sink& put) { put(std::as_bytes(std::span{token_})); });
  };
  // Shards may be reading that of an earlier head.
  if (const auto found = detail::attempt([&] { return files.read_all(probe); });
      found && std::ranges::equal(found.value(), std::as_bytes(std::span{token_}))) {
    return;
  }
  if (!detail::attempt(write)) {  // Drafts may be what fills the disk.
    std::ranges::for_each(survey_.drafts, [&](const path& unfinished) { files.remove(unfinished); });
    write();
  }
}

// A lock holds a file and not its name, so the folder may have been moved, removed or replaced since. Whoever
// takes a folder writes its probe first.
void checkpoint_writer::confirm_claim(disk& files) {
  confirm_role(proof::reading);
  const auto hold = [this](std::shared_ptr<void> lock) {
    const std::lock_guard guard{lock_mutex_};
    lock_.swap(lock);
  };
  const path probe = options_.folder / probe_name;
  const bool is_marked =
      files.exists(probe) && files.size(probe) >= std::ssize(token_);  // A write may have failed.
  const bool is_taken =
      is_marked && !std::ranges::equal(files.read_all(probe), std::as_bytes(std::span{token_}));
  // Null if anyone holds the lock, this writer too.
  std::shared_ptr<void> fresh = is_taken ? nullptr : try_to_lock(files, options_.folder);
  if (!is_marked && !fresh) {
    hold(nullptr);
    fresh = try_to_lock(files, options_.folder);
  }
  if (is_taken || (!is_marked && !fresh)) {
    fail(errc::invalid_state, "{} has been replaced, and another job has taken it", options_.folder.string());
  }
  if (fresh) {
    hold(fresh);
  }
  if (!is_marked) {
    write_probe(files);
  }
}

checkpoint_writer::checkpoint_writer(node& home, checkpoint_options options,
                                     std::optional<proto::JobRecord::Folder> log)
    : home_{home.share()},
      options_{std::move(options)},
      log_{std::move(log)},
      token_{fmt::format("{:016x}\n", log_ ? job_view::of(home).lineage() : home_->random_number())} {}

std::shared_ptr<checkpoint_writer> checkpoint_writer::share(node& home, const proto::Service::Folder& folder,
                                                            const proto::Catalog& contents) {
  auto made = std::make_shared<checkpoint_writer>(
      home,
      checkpoint_options{folder.path(), folder.keep(), {folder.settings().begin(), folder.settings().end()}});
  made->token_ = folder.probe();
  made->has_claimed_ = true;
  made->expect(contents, 0, {});
  return made;
}

proto::Service::Folder checkpoint_writer::claim() const {
  proto::Service::Folder made;
  made.set_path(options_.folder.string());
  made.set_keep(options_.keep);
  made.mutable_settings()->insert(options_.settings.begin(), options_.settings.end());
  made.set_probe(token_);
  return made;
}

future<void> checkpoint_writer::open() {
  return home_->offload(
      [self = shared_from_this(), &files = home_->disk()] {
        if (self->options_.keep < 1) {
          refuse("the checkpoint option 'keep' must be at least 1, not {}", self->options_.keep);
        }
        const bool is_first = !self->has_claimed_;
        is_first ? self->lock(files) : self->confirm_claim(files);
        self->bases_.forget();
        self->survey_ = survey_folder(files, self->options_.folder);
        self->newest_step_ = self->found() != nullptr ? self->found()->step : -1;
        if (is_first) {
          self->write_probe(files);
          self->has_claimed_ = true;
        }
      },
      offload_start::at_once);
}

future<void> checkpoint_writer::remove_drafts() {
  return home_->offload(
      [self = shared_from_this(), &files = home_->disk()] {
        const std::vector<path> drafts = list_drafts(files, self->folder());
        self->confirm_claim(files);
        std::ranges::for_each(drafts, [&](const path& unfinished) { discard_draft(files, unfinished); });
      },
      offload_start::at_once);
}

future<void> checkpoint_writer::check_seen_by(std::span<const shard_set::member> shards) const {
  message<proto::Probe> request;
  request.body.set_file((options_.folder / probe_name).string());
  request.body.set_contents(token_);
  std::vector<future<void>> seen;
  seen.reserve(shards.size());
  for (const shard_set::member& shard : shards) {
    seen.push_back(
        call_async(*home_, shard.actor, request)
            .then_result([folder = options_.folder, label = shard.label](const result<void>& outcome) {
              if (!outcome && (outcome.failure().code() == errc::system ||
                               outcome.failure().code() == errc::invalid_argument)) {
                refuse(
                    "the shard on {} does not see the same folder {} ({}); checkpoints need one that all "
                    "shards "
                    "share",
                    label, folder.string(), outcome.failure().what());
              }
              outcome.value();
            }));
  }
  return when_all(std::move(seen));
}

void checkpoint_writer::expect(const proto::Catalog& wanted, std::int64_t slices, run_settings settings) {
  contents_.emplace(wanted);
  slices_ = slices;
  settings_ = std::move(settings);
  add_catalog(settings_, wanted);
  for (const auto& [name, value] : options_.settings) {
    if (!settings_.emplace(name, value).second) {
      refuse("the checkpoint setting '{}' is one of Troupe's own", name);
    }
  }
  explain_failure([] { return "the checkpoint settings"; },
                  [&] { std::ignore = manifest{.settings = settings_}.encode(); });
  if (const std::optional<checkpoint>& newest = survey_.newest) {
    explain_failure([&] { return "resuming from " + newest->folder.string(); },
                    [&] { check_same_settings(newest->contents.settings, settings_); });
    versions_ = versions_for(wanted, newest->contents);
    newest_updates_ = count_updates(versions_);
  }
}

future<shard_set::source> checkpoint_writer::resume(std::vector<array> first_values) {
  shard_set::source from{.values = std::move(first_values)};
  node& home = *home_;
  return home.offload(
      [self = shared_from_this(), from = std::move(from), &files = home.disk()]() mutable {
        if (const std::optional<checkpoint>& newest = self->survey_.newest) {
          from = {};
          proto::StoredValues& stored = from.stored.emplace();
          std::ranges::for_each(newest->contents.shard_files(newest->folder),
                                [&](const std::string& file) { stored.add_files(file); });
          stored.mutable_versions()->Add(self->versions_.begin(), self->versions_.end());
          const tensor_file state{files, newest->folder / manifest::state_file};
          for (const std::size_t count = state.names().size();
               from.state.size() < std::max<std::size_t>(count, 2);) {
            from.state.push_back(state.read(state_name(from.state.size())));
          }
        }
        for (const std::string& warning : self->survey_.warnings()) {
          self->home_->log(log_level::warning, warning, "checkpoints");
        }
        self->confirm_role(proof::reading);
        tidy_folder(files, self->survey_);
        return std::move(from);
      },
      offload_start::at_once);
}

checkpoint_writer::draft checkpoint_writer::start_save(shard_set& shards, std::int64_t step,
                                                       bool when_all_have_left) const {
  const path own = draft_path(folder(), step, shards.home().random_number());
  // One that is under way may yet remove the base.
  const auto base = saves_under_way_ == 0 ? bases_.for_next_save() : nullptr;
  std::vector<proto::Save> orders(shards.owners().size());
  for (std::size_t shard = 0; shard < orders.size(); ++shard) {
    orders[shard].set_file(own / shard_name(shard));
    orders[shard].set_when_all_have_left(when_all_have_left);
    if (base) {
      orders[shard].set_base(base->saved.folder / manifest::file_name);
      orders[shard].set_base_checksum(base->manifest_checksum);
      orders[shard].mutable_base_versions()->Add(base->versions.begin(), base->versions.end());
    }
  }
  return {step, own, shards.save(orders), when_all_have_left, base};
}

std::int64_t checkpoint_writer::step_to_publish(disk& files, std::int64_t step, bool is_last,
                                                std::span<const proto::Saved> saved) const {
  if (is_last && newest_step_ >= 0 && count_updates(versions_in(saved)) == newest_updates_) {
    fail(errc::invalid_state, "nothing has been updated since step {} was saved", newest_step_.load());
  }
  if (!is_last && (slices_ > 0 || consistency_of(contents_.value().wire()).is_sync())) {
    return step;
  }
  // Without sync, this or another client may have saved older values under a count as high.
  const std::vector<path> earlier = list_checkpoints(files, options_.folder);
  return std::max(is_last ? saved.front().last_number() : step,
                  earlier.empty() ? 0 : step_of(earlier.front()) + 1);
}

manifest checkpoint_writer::describe(std::int64_t step, std::span<const proto::Saved> saved) const {
  const catalog& contents = contents_.value();
  manifest made{.step = step, .slices = slices_, .settings = settings_};
  const std::vector<std::int64_t> versions = versions_in(saved);
  for (int parameter = 0; parameter < contents.parameters() && !contents.wire().returns_sums(); ++parameter) {
    made.parameters.push_back({contents.name(parameter), contents.spec(parameter), versions[parameter]});
  }
  auto version = versions.begin() + contents.parameters();
  for (const proto::Catalog::Table& table : contents.wire().tables()) {
    std::int64_t rows = 0;
    for (const proto::Saved& part : saved) {
      rows += part.rows(static_cast<int>(made.tables.size()));
    }
    made.tables.push_back({table.name(), {element_type::float32, {rows, table.width()}}, *version++});
  }
  for (const proto::Saved& part : saved) {
    made.files.emplace(shard_name(made.files.size()), file_digest{part.bytes(), part.checksum()});
  }
  return made;
}

void checkpoint_writer::prune(disk& files, std::int64_t drafts_before) const {
  const auto pruned = detail::attempt([&] {
    return prune_folder(files, options_.folder, options_.keep, drafts_before,
                        [this] { confirm_role(proof::reading); });
  });
  for (const error& failure : pruned ? pruned.value() : std::vector{pruned.failure()}) {
    home_->log(log_level::warning, failure.during("removing an old checkpoint").what(), "checkpoints");
  }
}

future<path> checkpoint_writer::finish_save(draft started, std::vector<array> state) {
  using written = result<std::vector<proto::Saved>>;
  ++saves_under_way_;
  const auto publish = [self = shared_from_this(), step = started.step, is_last = started.when_all_have_left,
                        folder = started.folder, base = started.base,
                        state = std::move(state)](disk& files, const written& saved) {
    const result<void> claimed = detail::attempt([&] {
      if (saved && !files.exists(folder / shard_name(0))) {
        refuse("this node does not see the files that the shards have written to {}",
               self->folder().string());
      }
      self->confirm_claim(files);
    });
    const result<path> own_folder = detail::attempt([&] {
      claimed.value();
      manifest contents =
          self->describe(self->step_to_publish(files, step, is_last, saved.value()), saved.value());
      if (std::ranges::any_of(saved.value(), &proto::Saved::needs_base)) {
        base_checkpoints::lend_files(files, *base, folder, contents);
      }
      std::vector<tensor_source> tensors;
      std::ranges::for_each(
          state, [&](const array& one) { tensors.push_back(tensor_of(state_name(tensors.size()), one)); });
      contents.files.emplace(manifest::state_file,
                             save_tensors(files, folder / manifest::state_file, std::move(tensors)));
      path published =
          publish_checkpoint(files, folder, contents, [&] { self->confirm_role(proof::writing); });
      self->newest_updates_ = count_updates(versions_in(saved.value()));
      self->newest_step_ = contents.step;
      self->bases_.note({published, std::move(contents)}, saved.value());
      return published;
    });
    if (!own_folder) {
      self->bases_.forget();
      std::ignore = detail::attempt([&] { files.remove(folder); });  // Else a later save removes it.
    }
    const bool is_alone = --self->saves_under_way_ == 0;
    if (claimed) {  // After a failure too: old drafts may be what fills the disk.
      self->prune(files, is_alone ? step : 0);
    }
    if (!own_folder) {
      throw own_folder.failure().during(fmt::format("saving the checkpoint of step {}", step));
    }
    return own_folder.value();
  };
  return started.written.then_result([](written saved) { return std::optional{std::move(saved)}; })
      .then([publish, &home = *home_](const std::optional<written>& saved) {
        return home.offload([publish, saved, &files = home.disk()] { return publish(files, *saved); },
                            offload_start::at_once);
      });
}

}  // namespace troupe
