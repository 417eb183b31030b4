#include <troupe/messages/text/fail.hpp>
#include <troupe/runtime/membership/folder_claim.hpp>
#include <troupe/runtime/membership/head_calls.hpp>
#include <troupe/runtime/membership/job_record.hpp>
#include <troupe/runtime/membership/log_keeper.hpp>
#include <troupe/runtime/membership/membership.hpp>
#include <troupe/runtime/node/job_view.hpp>

#include <algorithm>

namespace troupe {
namespace {

using std::filesystem::path;

/// The processes of a job that was killed a moment ago may still be dying.
constexpr duration lock_patience = std::chrono::seconds{3};
constexpr duration lock_poll = std::chrono::milliseconds{50};

path lock_file(const path& folder) {
  return folder / "lock";
}

/// Whoever holds the old file keeps it, under no name.
std::shared_ptr<void> lock_anew(disk& files, const path& folder) {
  if (std::shared_ptr<void> lock = try_to_lock(files, folder)) {
    return lock;
  }
  files.remove(lock_file(folder));
  return try_to_lock(files, folder);
}

/// How long a job with that open record has to answer a knock. Nothing if its lock is proof that it lives.
std::optional<duration> time_to_answer(const proto::JobRecord& record, bool is_locked,
                                       const std::string& own_host) {
  const bool has_heirs = !heirs_in_order(record).empty();
  const duration least = 3 * log_keeper::knock_interval;
  if (!is_locked) {
    return has_heirs ? least : duration{};
  }
  if (record.head().host() == own_host) {
    return std::nullopt;
  }
  return least + ((has_heirs ? 2 : 1) *
                  std::min(duration{record.failure_timeout_nanoseconds()}, duration::max() / 4));
}

struct vacancy {
  std::shared_ptr<void> lock;
  std::int64_t last_record;
};

/// Closes the log of a job that has not answered. Nothing if another writer has been quicker.
std::optional<vacancy> evict(disk& files, log_entry newest, std::shared_ptr<void> lock) {
  newest.record.set_is_open(false);
  newest.record.set_lineage(0);
  const result<bool> closed = detail::attempt([&] { return write_after(files, newest, newest.record); });
  if (!closed && lock) {  // The disk is full or has no hard links, so no heir can write a record either.
    remove_log(files, newest.folder);
    return vacancy{lock, 0};
  }
  if (closed.value() && !lock) {
    lock = lock_anew(files, newest.folder);
  }
  if (!closed.value() || !lock) {
    return std::nullopt;
  }
  remove_knock(files, newest.folder);
  return vacancy{lock, newest.number + 1};
}

vacancy await_vacancy(node& home, const path& folder) {
  disk& files = home.disk();
  std::optional<time_point> knocked_at;
  bool can_knock = true;
  bool has_answered = false;
  for (const time_point start = home.now();; home.sleep(lock_poll)) {
    std::shared_ptr<void> lock = try_to_lock(files, folder);
    const log_entry newest = read_newest(files, folder);
    if (!newest.record.is_open() && lock) {
      return {lock, newest.number};
    }
    const std::optional<duration> limit =
        newest.record.is_open() && (lock || can_knock)
            ? time_to_answer(newest.record, !lock, job_view::of(home).self().host())
            : std::nullopt;
    if (limit > duration{} && can_knock && (!knocked_at || !has_knock(files, folder))) {
      has_answered = knocked_at.has_value();
      can_knock = static_cast<bool>(detail::attempt([&] { knock(files, folder); }));
      knocked_at = home.now();
    }
    if (limit && home.now() - knocked_at.value_or(home.now()) >= *limit) {
      if (const std::optional<vacancy> made = evict(files, newest, lock)) {
        return *made;
      }
    }
    if ((!limit || has_answered) && home.now() - start > lock_patience) {
      refuse("another job is writing checkpoints to {}", folder.string());
    }
  }
}

}  // namespace

std::shared_ptr<void> try_to_lock(disk& files, const path& folder) {
  return files.lock(lock_file(folder));
}

std::shared_ptr<void> claim_folder(node& home, const path& folder) {
  return await_vacancy(home, folder).lock;
}

std::shared_ptr<void> claim_folder(node& head, const proto::JobRecord::Folder& folder) {
  if (inherited_folder(head, folder.run()) != nullptr) {
    confirm_role(head, folder.path(), proof::reading);
    return lock_anew(head.disk(), folder.path());
  }
  const vacancy found = await_vacancy(head, folder.path());
  message<proto::OpenLog> request;
  *request.body.mutable_folder() = folder;
  request.body.set_after(found.last_record);
  call(head, membership_of(head), std::move(request));
  return found.lock;
}

future<void> close_log(node& head, const std::string& run) {
  message<proto::CloseLog> request;
  request.body.set_run(run);
  return call_async(head, membership_of(head), std::move(request), no_time_limit);
}

void confirm_role(node& head, const path& folder, proof by) {
  const job_view& job = job_view::of(head);
  proto::JobRecord own;
  own.set_lineage(job.lineage());
  *own.mutable_head() = job.self();
  const tenure found = by == proof::writing ? repeat_record(head.disk(), folder, own)
                                            : tenure_in(read_newest(head.disk(), folder), own);
  if (found == tenure::holds) {
    return;
  }
  // A job that could not open a log of its own finds the closed one of the job or head before it.
  const proto::JobRecord newest = read_newest(head.disk(), folder).record;
  if (found == tenure::deposed && newest.term() > job.term()) {
    fail(errc::invalid_state, "{} belongs to the job's next head", folder.string());
  }
  if (found == tenure::evicted && newest.is_open()) {
    fail(errc::invalid_state, "{} has been replaced, and another job has taken it", folder.string());
  }
}

}  // namespace troupe
