#include <troupe/runtime/membership/log_keeper.hpp>
#include <troupe/runtime/membership/member.hpp>
#include <troupe/runtime/node/job_view.hpp>

#include <algorithm>

namespace troupe {
namespace {

using folder = proto::JobRecord::Folder;

constexpr int tries_per_timeout = 10;

error without_log(const folder& given_up, const error& cause) {
  return cause.during(
      fmt::format("the job cannot keep its log in {}, and so ends with its head", given_up.path()));
}

/// Its members then find no record, and so cannot act on an old one.
tenure give_up_log(disk& files, const folder& given_up, const proto::JobRecord& own) {
  const tenure found = tenure_in(read_newest(files, given_up.path()), own);
  if (found == tenure::holds) {
    remove_log(files, given_up.path());
  }
  return found;
}

template <class T>
std::vector<T> take_first(std::vector<T>& all, std::size_t count) {
  const auto end = all.begin() + static_cast<std::ptrdiff_t>(count);
  std::vector<T> taken{std::make_move_iterator(all.begin()), std::make_move_iterator(end)};
  all.erase(all.begin(), end);
  return taken;
}

}  // namespace

log_keeper::log_keeper(actor_context& self, events listeners, std::vector<folder> inherited)
    : self_{self}, events_{std::move(listeners)}, folders_{std::move(inherited)} {
  watch_for_knocks();
}

void log_keeper::open(const proto::OpenLog& request, const deferred<>& call) {
  if (closed_runs_.contains(request.folder().run())) {
    call.fail({errc::cancelled, "the run has ended"});
    return;
  }
  openings_.push_back({request, call});
  write_soon({});
}

void log_keeper::close(const std::string& run, const deferred<>& call) {
  std::vector<std::string> runs{run};
  if (run.empty()) {
    std::ranges::transform(folders_, std::back_inserter(runs), &folder::run);
  }
  closed_runs_.insert(runs.begin(), runs.end());
  closings_.insert(closings_.end(), runs.begin(), runs.end());
  write_soon({});
  after_record([call] { call.reply(); });
}

void log_keeper::note_change(duration delay) {
  if (!folders_.empty() || !openings_.empty()) {
    write_soon(delay);
  }
}

void log_keeper::after_record(std::function<void()> work) {
  is_idle() ? work() : static_cast<void>(waiters_.emplace_back(std::move(work)));
}

void log_keeper::write_soon(duration delay) {
  not_before_ = std::max(not_before_, self_.node().now() + delay);
  if (!std::exchange(is_due_, true) && !is_writing_) {
    self_.mailbox()([this] { write(); });
  }
}

void log_keeper::write() {
  const time_point now = self_.node().now();
  if (now < not_before_) {
    self_.after(not_before_ - now, [this] { write(); });
    return;
  }
  is_due_ = false;
  is_writing_ = true;
  batch work{.record = events_.describe(),
             .may_give_up = failing_since_ && now - *failing_since_ > job_view::of(self_).failure_timeout()};
  for (const folder& one : folders_) {
    const bool is_closing = std::ranges::count(closings_, one.run()) > 0;
    (is_closing ? work.closed.emplace_back() : *work.record.add_folders()) = one;
  }
  for (const opening& one : openings_) {
    if (!closed_runs_.contains(one.request.folder().run())) {
      work.opened.push_back(one.request);
    }
  }
  std::string contents = work.record.SerializeAsString();
  const bool has_news = contents != written_ || !work.opened.empty();
  future<outcome> done =
      has_news ? self_.node().offload([&files = self_.node().disk(), work] { return carry_out(files, work); },
                                      offload_start::at_once)
               : ready_future<outcome>(outcome{folders_});
  done.then(
      self_,
      [this, contents = std::move(contents), openings = openings_.size(), closings = closings_.size(),
       waiters = waiters_.size()](const outcome& made) {
        written_ = contents;
        conclude(made, openings, closings, waiters);
      },
      [this](const error& cause) { on_failure(cause); });
}

log_keeper::outcome log_keeper::carry_out(disk& files, batch work) {
  outcome made;
  proto::JobRecord& record = work.record;
  record.set_is_open(true);
  const std::vector<folder> kept{record.folders().begin(), record.folders().end()};
  std::ranges::for_each(work.opened,
                        [&](const proto::OpenLog& one) { *record.add_folders() = one.folder(); });

  // Returns whether the folder's log goes on.
  const auto append = [&](const folder& one, const proto::JobRecord& next, bool may_give_up) {
    const result<tenure> written = detail::attempt([&] { return append_record(files, one.path(), next); });
    const tenure found = written || !may_give_up ? written.value() : give_up_log(files, one, next);
    if (found == tenure::deposed) {
      made.successor = read_newest(files, one.path()).record.head();
    } else if (next.is_open() && (!written || found == tenure::evicted)) {
      made.warnings.push_back(without_log(
          one, written ? error{errc::invalid_state, "another job has taken it"} : written.failure()));
    }
    return written && found == tenure::holds;
  };
  // The members look in the oldest folder first, so a later one must be up to date before that is closed.
  for (const folder& one : kept) {
    if (!made.successor && append(one, record, work.may_give_up)) {
      made.folders.push_back(one);
    }
  }
  proto::JobRecord last = record;
  last.set_is_open(false);
  for (const folder& one : made.successor ? std::vector<folder>{} : work.closed) {
    std::ignore = detail::attempt([&] { append(one, last, true); });
  }
  for (const proto::OpenLog& one : made.successor ? std::vector<proto::OpenLog>{} : work.opened) {
    const result<bool> is_first =
        detail::attempt([&] { return write_after(files, {one.folder().path(), one.after()}, record); });
    if (!is_first) {
      made.warnings.push_back(without_log(one.folder(), is_first.failure()));
    } else if (is_first.value()) {
      made.folders.push_back(one.folder());
    } else {
      made.refused.insert(one.folder().run());
    }
  }
  return made;
}

void log_keeper::conclude(const outcome& done, std::size_t openings, std::size_t closings,
                          std::size_t waiters) {
  if (done.successor) {  // It stays busy, so that nothing is let through.
    events_.on_deposed(make_error(errc::lost_peer, "the role of head has gone to pid {} on host {}",
                                  done.successor->pid(), done.successor->host()));
    return;
  }
  failing_since_.reset();
  std::ranges::for_each(done.warnings,
                        [this](const error& one) { self_.node().log(log_level::warning, one.what()); });
  if (!std::ranges::equal(std::exchange(folders_, done.folders), done.folders, {}, &folder::run,
                          &folder::run)) {
    written_.clear();
    events_.on_moved();
    watch_for_knocks();
  }
  std::ignore = take_first(closings_, closings);
  for (const auto& [request, call] : take_first(openings_, openings)) {
    done.refused.contains(request.folder().run())
        ? call.fail(make_error(errc::invalid_argument, "another job is writing checkpoints to {}",
                               request.folder().path()))
        : call.reply();
  }
  const auto released = take_first(waiters_, is_due_ ? waiters : waiters_.size());
  is_writing_ = false;
  if (is_due_) {
    self_.mailbox()([this] { write(); });
  }
  std::ranges::for_each(released, [](const auto& work) { work(); });
}

void log_keeper::on_failure(const error& cause) {
  if (!failing_since_) {
    failing_since_ = self_.node().now();
    self_.node().log(log_level::warning, cause.during("changes to the job wait for its log").what());
  }
  is_writing_ = is_due_ = false;
  write_soon(job_view::of(self_).failure_timeout() / tries_per_timeout);
}

void log_keeper::watch_for_knocks() {
  if (folders_.empty() || std::exchange(is_watching_, true)) {
    return;
  }
  self_.heartbeat(knock_interval, [this] {
    const auto look = [&files = self_.node().disk(), all = folders_] {
      std::ranges::for_each(all, [&](const folder& one) { remove_knock(files, one.path()); });
      return std::ranges::any_of(all, [&](const folder& one) { return lacks_log(files, one.path()); });
    };
    self_.node().offload(look, offload_start::at_once).then_result(self_, [this](const result<bool>& lacks) {
      if (lacks && lacks.value()) {
        written_.clear();
        note_change();
      }
      is_watching_ = false;
      watch_for_knocks();
    });
  });
}

}  // namespace troupe
