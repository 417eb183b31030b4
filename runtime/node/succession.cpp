#include <troupe/runtime/links/link_table.hpp>
#include <troupe/runtime/membership/job_record.hpp>
#include <troupe/runtime/membership/membership.hpp>
#include <troupe/runtime/messaging/names.hpp>
#include <troupe/runtime/node/head_finding.hpp>
#include <troupe/runtime/node/joiner.hpp>
#include <troupe/runtime/node/loss_tracker.hpp>
#include <troupe/runtime/node/node_core.hpp>
#include <troupe/runtime/node/succession.hpp>

#include <algorithm>

namespace troupe {
namespace {

using namespace std::chrono_literals;

constexpr duration shortest_poll = 2ms;

/// Each heir leaves the one before it time to start a head, so that few start one in vain.
constexpr duration longest_turn = 40ms;
constexpr int max_turns = 8;

duration turn_length(duration timeout) {
  return std::min(longest_turn, timeout / (4 * max_turns));
}

}  // namespace

bool succession::start_search(const error& cause) {
  if (cause_) {
    return true;
  }
  if (job_.log().folders().empty() || !core_.joining().has_joined()) {
    return false;
  }
  cause_ = cause;
  core_.handle()
      .offload([this] { search(); }, offload_start::at_once)
      .on_ready([this](const result<void>& outcome) {
        if (!outcome && !job_.cut_off() && !core_.has_left()) {
          core_.losses().cut_off(outcome.failure());
        }
      });
  return true;
}

bool succession::on_head_lost(const error& cause) {
  if (!start_search(cause)) {
    return false;
  }
  is_headless_ = true;
  ++heads_lost_;
  return true;
}

bool succession::on_silent(std::uint64_t node, const error& cause) {
  const link* to_head = node == job_.head() && !is_headless_ ? core_.links().link_to(node) : nullptr;
  return to_head != nullptr && start_search(make_error(errc::lost_peer, "{} was lost: {}",
                                                       to_string(to_head->peer()), cause.what()));
}

future<void> succession::await_head() {
  if (!is_headless_) {
    return ready_future();
  }
  return job_.cut_off() ? ready_future<void>(*job_.cut_off())
                        : waiters_.emplace_back(core_.handle()).get_future();
}

void succession::fail_waiters(const error& cause) {
  std::ranges::for_each(std::exchange(waiters_, {}),
                        [&](const promise<>& waiter) { waiter.complete(cause); });
}

std::optional<succession::situation> succession::look_around() {
  const node_lock lock{core_.handle()};
  if (job_.cut_off() || (!is_headless_ && !core_.links().is_silent(job_.head()))) {
    cause_.reset();
    return std::nullopt;
  }
  return situation{job_.log(), !is_headless_, std::min(job_.failure_timeout(), duration::max() / 8),
                   cause_.value()};
}

void succession::search() {
  node& home = core_.handle();
  vigil waiting{.term = -1, .since = home.now()};
  while (const std::optional<situation> now = look_around()) {
    waiting.term = std::max(waiting.term, now->place.term());
    const auto newest = detail::attempt([&] { return read_newest(home.disk(), now->place); });
    if (newest && !newest.value()) {  // The job has let go of its folders.
      const node_lock lock{home};
      if (now->is_linked) {
        core_.losses().note_silent_head();
      }
      throw error{now->cause};
    }
    if (newest && consider(newest.value().value(), *now, waiting)) {
      return;
    }
    const duration waited = home.now() - waiting.since;
    if (waited > (now->is_linked ? core_.options().timeout : (4 * now->timeout) + 1s)) {
      throw newest
          ? make_error(errc::lost_peer, "{}, and no other process has taken its role", now->cause.what())
          : make_error(errc::lost_peer, "{}, and the job's log cannot be read: {}", now->cause.what(),
                       newest.failure().what());
    }
    home.sleep(std::max(shortest_poll, std::min(waited / 8, now->timeout / 16)));
  }
}

bool succession::consider(const log_entry& newest, const situation& now, vigil& waiting) {
  const proto::JobRecord& record = newest.record;
  const std::uint64_t self = job_.self().node();
  node& home = core_.handle();
  if (std::ranges::count(record.members(), self, &proto::Member::node) == 0) {
    fail(errc::lost_peer, "the job has dropped this node, after {}", now.cause.what());
  }
  if (record.term() > waiting.term) {
    waiting = {record.term(), home.now()};
    return static_cast<bool>(detail::attempt([&] { follow(record); }));
  }
  if (record.term() < waiting.term) {  // The disk's cache is behind.
    return false;
  }
  const std::vector<std::uint64_t> heirs = heirs_in_order(record);
  if (!waiting.patience) {
    waiting.patience = patience_with(record, now);
  }
  if (heirs.empty() && waiting.patience == duration{}) {
    throw error{now.cause};
  }
  const auto own = std::ranges::find(heirs, self);
  const auto turns = std::min<std::ptrdiff_t>(own - heirs.begin(), max_turns);
  if (own != heirs.end() &&
      home.now() - waiting.since >= *waiting.patience + (turns * turn_length(now.timeout))) {
    if (const result<void> tried = detail::attempt([&] { take_role(newest, now.cause); }); !tried) {
      core_.log(log_level::warning, tried.failure().during("taking the role of head").what(), "membership");
      *waiting.patience += now.timeout;
    }
  }
  return false;
}

/// It may be this node that is cut off. So a head that may live gets the time to record that.
duration succession::patience_with(const proto::JobRecord& record, const situation& now) {
  if (now.is_linked) {  // It has been silent for a timeout already.
    return now.timeout / 2;
  }
  const probe_result head = probe(core_.handle(), address_of_head(record), now.timeout / 2);
  return head == probe_result::has_ended ? duration{} : now.timeout * 3 / 2;
}

std::string succession::address_of_head(const proto::JobRecord& record) const {
  const std::string& address = record.head().address();
  const bool is_beside = is_wildcard(host_of(address)) && is_wildcard(core_.joining().own_host()) &&
                         record.head().host() == job_.self().host();
  return is_beside ? make_address("127.0.0.1", port_of(address)) : head_address_in(record);
}

void succession::take_role(const log_entry& newest, const error& cause) {
  node& home = core_.handle();
  proto::JobRecord record = next_term(newest.record, cause);
  job_settings job = node_access(home)->job().settings();
  job.holds_head = job.rank != launcher_rank;
  job.label = job.holds_head ? fmt::format("membership in rank {}'s process", job.rank) : "";
  job.address = make_address(core_.joining().own_host(), port_of(record.head().address()));
  job.size = record.size();
  job.failure_timeout = duration{record.failure_timeout_nanoseconds()};
  job.metrics = job.metrics.empty() ? record.metrics() : job.metrics;
  job.trace.clear();
  job.heritage = std::make_shared<const proto::JobRecord>(record);
  node head = core_.start_head(std::move(job));
  hooks_.prepare(head);

  *record.mutable_head() = job_view::of(head).self();
  if (!write_after(home.disk(), newest, record)) {
    return;
  }
  for (const proto::JobRecord::Folder& other : record.folders()) {
    for (log_entry last = read_newest(home.disk(), other.path());
         last.record.is_open() && last.record.lineage() == record.lineage() &&
         last.record.term() < record.term() && !write_after(home.disk(), last, record);) {
      last = read_newest(home.disk(), other.path());
    }
  }
  core_.log(
      log_level::warning,
      fmt::format("{}; this process takes the role of head, at {}", cause.what(), head_address_in(record)),
      "membership");
  take_office(head);
  node_access(home)->hold_head(std::move(head));
}

proto::Join succession::returning_request() const {
  proto::Join request;
  *request.mutable_member() = job_.self();
  proto::Recollection& told = *request.mutable_recollection();
  core_.names().recollect(told);
  told.set_barriers(job_.barriers());
  for (const auto& [key, recollect] : recollections_) {
    (*told.mutable_notes())[key] = recollect();
  }
  return request;
}

void succession::follow(const proto::JobRecord& record) {
  node& home = core_.handle();
  const auto unless_cut_off = [&](const auto& start) {
    const node_lock lock{home};
    return job_.cut_off() ? ready_future<void>(*job_.cut_off()) : start();
  };
  unless_cut_off([&] {
    core_.links().ban(job_.head(), {errc::lost_peer, "another process has taken its role"});
    job_.settings_.address = address_of_head(record);
    return core_.joining().dial_next_head();
  }).get();
  unless_cut_off([&] {
    if (job_.head() != record.head().node()) {
      core_.links().ban(job_.head(), {errc::lost_peer, "it does not have the role"});
    }
    core_.losses().repeat_reports(record);
    return call_async(home, membership_of(home), message<proto::Join>{returning_request()}, no_time_limit)
        .then([this, is_own = holds_head_of(record, job_.self())](const message<proto::Roster>& all) {
          job_.set_log(all.body.log());
          is_headless_ = false;
          cause_.reset();
          hooks_.on_new_head(is_own);
          core_.losses().catch_up(all.body, false);
          std::ranges::for_each(std::exchange(waiters_, {}),
                                [](const promise<>& waiter) { waiter.complete(); });
        });
  }).get();
}

}  // namespace troupe
