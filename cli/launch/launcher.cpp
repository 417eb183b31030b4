#include <troupe/actors/recovery/launcher_hooks.hpp>
#include <troupe/actors/training/director/director.hpp>
#include <troupe/cli/launch/launcher.hpp>
#include <troupe/cli/launch/launcher_node.hpp>
#include <troupe/messages/schemas/failure.hpp>
#include <troupe/runtime/links/link_table.hpp>
#include <troupe/runtime/membership/folder_claim.hpp>
#include <troupe/runtime/membership/membership.hpp>
#include <troupe/runtime/node/launcher_calls.hpp>
#include <troupe/runtime/node/loss_tracker.hpp>
#include <troupe/runtime/node/node_core.hpp>

#include <sys/wait.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <utility>

namespace troupe::cli {
namespace {

using namespace std::chrono_literals;
using std::chrono::steady_clock;

/// A process that was dropped and can run exits within this.
constexpr duration exit_limit = 1s;
/// How long a run with no trainer waits for a process that has been started to replace one.
constexpr duration start_limit = 60s;

/// How long the processes of a job that has ended have to send the rest of their timelines.
constexpr duration timeline_limit = 3s;

}  // namespace

launcher::launcher(launch_flags flags, const std::string& command, int processes)
    : flags_{std::move(flags)},
      processes_{processes},
      restarts_left_{flags_.max_restarts},
      home_{std::make_unique<node>(start_launcher_node(flags_, command, processes))} {
  listen_to_node();
  if (flags_.join.empty()) {
    head_ = home_->share();
    listen_to_head(*head_);
  }
}

const proto::Reserved& launcher::take_ranks(int trainers) {
  ranks_ = fetch_ranks(*home_, flags_, processes_, trainers);
  if (!leads()) {
    stand_by();
  }
  return ranks_;
}

// The children go first: the node would wait for them to take its goodbye.
launcher::~launcher() {
  children_.kill_all();
}

void launcher::forward(job_notice notice) {
  const std::lock_guard lock{mutex_};
  arrived_.push_back(std::move(notice));
  children_.wake();
}

void launcher::listen_to_node() {
  node& own = *home_->share();
  node_access(own)->losses().listen_for_drops(std::bind_front(&launcher::forward, this));
  across_heads(own, [&own] {
    return await_end_async(own, membership_of(own));
  }).on_ready([this, &own](const result<void>& outcome) {
    const error ended = outcome ? error{errc::lost_peer, "the job has ended"} : outcome.failure();
    const std::optional<error>& cause = job_view::of(own).cut_off();
    if (!cause || cause->code() != node_core::gone().code()) {  // Else this launcher has left.
      forward(cause.value_or(ended));
    }
  });
}

void launcher::listen_to_head(node& head) {
  const node_access core{head};
  auto& hooks = launcher_hooks::of(head);
  hooks.on_event = std::bind_front(&launcher::forward, this);
  hooks.may_replace = [this](duration since_loss) {
    return (restarts_left_ > 0 && since_loss < 3 * exit_limit) ||
           steady_clock::now() < replacement_due_.load();
  };
  hooks.may_admit = [this, is_users_program = core->job().settings().command == "run"] {
    return is_users_program &&
           (flags_.max_restarts > 0 || (flags_.listen.size() + flags_.join.size() > 0 && flags_.hosts <= 1));
  };
}

void launcher::stand_by() {
  const auto prepare = [this](node& head) {
    listen_to_head(head);
    prepare_(head);
  };
  // If the head is lost just now, this launcher hears of that anyway.
  std::ignore = detail::attempt(
      [&] { troupe::stand_by(*home_, {prepare, [this](bool is_own) { forward(head_regained{is_own}); }}); });
}

std::string launcher::address() const {
  return node_access(leads() ? *head_ : *home_)->job().settings().address;
}

pid_t launcher::start(child_command command) {
  const int local_rank = started_++;
  job_settings job = node_access(*home_)->job().settings();
  job.rank = ranks_.first() + local_rank;
  job.size = ranks_.size();
  job.local_rank = ranks_.first_on_host() + local_rank;
  std::ranges::move(variables_for(job, flags_.settings), std::back_inserter(command.variables));
  std::ranges::move(torchrun_variables(ranks_, local_rank, processes_),
                    std::back_inserter(command.variables));
  return spawn(job.rank, std::move(command));
}

pid_t launcher::spawn(int rank, child_command command) {
  for (std::string& variable : command.variables) {  // The head may have moved.
    variable = variable.starts_with("TROUPE_JOIN=")
                   ? "TROUPE_JOIN=" + node_access(*home_)->job().settings().address
                   : variable;
  }
  const pid_t pid = children_.start(rank, command);
  running_.emplace(pid, child{rank, std::move(command)});
  return pid;
}

bool launcher::has_other_hosts() {
  return leads() &&
         std::ranges::any_of(node_access(*head_)->links().member_links(), [this](const auto& entry) {
           const int rank = entry.second->peer().rank();
           return entry.first != home_->id() &&
                  (rank < ranks_.first() || rank >= ranks_.first() + processes_);
         });
}

bool launcher::awaits_ranks() {
  return !node_access(*home_)->job().awaited().ranks.empty();
}

bool launcher::has_had_members() {
  return node_access(*home_)->job().has_had_members();
}

void launcher::await_timelines() {
  const node_access core{*home_};
  if (!core->job().settings().trace.empty()) {
    core->loop()->wait_at_most(timeline_limit, [&] { return core->job().members().empty(); });
  }
}

void launcher::await_trainers() {
  const node_lock lock{*home_};
  launcher_hooks::of(*home_).awaits_trainers = true;
}

void launcher::stop_replacing() {
  restarts_left_ = 0;
  replacement_due_ = time_point{};
}

void launcher::suspend_runs() {
  owes_suspension_ = !leads() || (is_successor() && has_other_hosts());
  if (!owes_suspension_) {
    troupe::suspend_runs(*head_);
  }
}

void launcher::forbid_successors() {
  if (leads() && !is_successor()) {
    std::ignore = close_log(*head_).within(exit_limit).get_result();
  }
}

void launcher::terminate() {
  stop_replacing();
  suspend_runs();
  children_.stop_all({SIGTERM, false});
}

void launcher::die_of(int number) {
  children_.kill_all();
  home_->leave();
  children_.die_of(number);
}

void launcher::write_off(child& dead) {
  if (!std::exchange(dead.written_off, true) && !dead.is_last) {
    vacancies_.push_back(dead);
    if (!has_run_finished_ || has_run_under_way()) {
      fill_vacancies();
    }
  }
}

void launcher::fill_vacancies() {
  if (outage_ || node_access(*home_)->heads().is_headless()) {
    return;
  }
  for (const child& dead : std::exchange(vacancies_, {})) {
    if (restarts_left_ > 0) {
      replacement_due_ = steady_clock::now() + start_limit;
      --restarts_left_;
      newest_replacement_ = spawn(dead.rank, dead.command);
      running_.at(newest_replacement_).replaces = true;
    }
  }
}

launcher::child* launcher::own_child(const proto::Member& member) {
  const auto found = running_.find(static_cast<pid_t>(member.pid()));
  return found != running_.end() && found->second.rank == member.rank() ? &found->second : nullptr;
}

void launcher::take(const proto::RunEvent& event) {
  if (event.kind() == proto::RunEvent::STARTED) {
    ++runs_under_way_;
    fill_vacancies();
  } else if (event.kind() == proto::RunEvent::WAITING) {
    has_run_finished_ = false;
    fill_vacancies();
  } else if (event.kind() == proto::RunEvent::ENDED) {
    runs_under_way_ -= event.has_started() ? 1 : 0;
    has_run_finished_ = true;
    if (event.has_failure()) {
      stop_replacing();
    }
  } else if (event.kind() == proto::RunEvent::LEFT) {
    if (child* last = own_child(event.seats(0).member())) {
      last->is_last = true;
    }
  }
}

void launcher::take(const job_notice& notice) {
  if (const auto* gone = std::get_if<proto::Departure>(&notice)) {
    if (child* dropped = own_child(gone->member())) {
      dropped->stuck_at = steady_clock::now() + exit_limit;
    }
    for (auto& [pid, own] : running_) {  // By rank, since a script may stand between.
      if (gone->hung() && own.rank == gone->member().rank() && !own.written_off) {
        children_.signal(pid, SIGKILL);
      }
    }
  } else if (const auto* event = std::get_if<proto::RunEvent>(&notice)) {
    take(*event);
  } else if (const auto* regained = std::get_if<head_regained>(&notice)) {
    head_ = regained->is_own ? node_access(*home_)->held_head().value().share() : nullptr;
    fill_vacancies();
  } else if (start_redial(std::get<error>(notice))) {
    return;
  } else {
    stop_replacing();
  }
  notices_.push_back(notice);
}

bool launcher::start_redial(const error& cause) {
  head_.reset();
  runs_under_way_ = 0;
  const node_access core{*home_};
  if (!core->job().cut_off() || core->losses().head_has_left()) {
    return false;
  }
  // With no restart it is worth coming back only to processes that are still in the job, as after a reset.
  const duration limit = restarts_left_ > 0 ? core->job().settings().connect_timeout : duration{};
  outage_ = std::make_unique<outage>(cause, core->job(), limit, [this] { children_.wake(); });
  return true;
}

void launcher::end_redial() {
  const std::unique_ptr<outage> over = std::move(outage_);
  std::unique_ptr<node> linked = over->redial.take_node();
  if (!linked) {
    stop_replacing();
    notices_.emplace_back(over->cause);
    return;
  }
  home_ = std::move(linked);
  home_->log(log_level::warning, fmt::format("back in the job, after {}", over->cause.what()));
  listen_to_node();
  stand_by();
  notices_.emplace_back(head_regained{.has_new_node = true});
  fill_vacancies();
}

void launcher::take(child_event& event) {
  if (const auto* paused = std::get_if<child_pause>(&event);
      paused != nullptr && running_.contains(paused->pid)) {
    running_.at(paused->pid).silent_at =
        paused->stopped ? std::optional{steady_clock::now() + node_access(*home_)->links().failure_timeout()}
                        : std::nullopt;
  }
  if (auto* ended = std::get_if<child_exit>(&event)) {
    report_exit(*home_, ended->rank, ended->pid, "it " + ended->how());
    if (ended->pid == newest_replacement_) {
      replacement_due_ = time_point{};
    }
    child gone = std::move(running_.extract(ended->pid).mapped());
    ended->replaces = gone.replaces;
    const bool was_told_to = WIFSIGNALED(ended->status) && WTERMSIG(ended->status) == SIGTERM;
    if (!ended->succeeded() && !was_told_to) {
      write_off(gone);
    }
  }
}

void launcher::check_deadlines() {
  const auto passed = [now = steady_clock::now()](std::optional<time_point>& deadline) {
    const bool due = deadline && *deadline <= now;
    deadline = due ? std::nullopt : deadline;
    return due;
  };
  for (auto& [pid, own] : running_) {
    if (passed(own.silent_at)) {  // Heartbeats miss one that has not joined yet.
      report_exit(*home_, own.rank, pid, "it was stopped, and has not gone on");
      own.stuck_at = steady_clock::now() + exit_limit;
    }
    if (passed(own.stuck_at)) {
      write_off(own);
    }
  }
  if (!running_.empty() &&
      std::ranges::all_of(running_, [](const auto& entry) { return entry.second.written_off; })) {
    children_.signal_all(SIGKILL);
  }
}

child_event launcher::next_event(std::optional<duration> limit) {
  for (const auto& [pid, own] : running_) {
    for (const std::optional<time_point>& deadline : {own.silent_at, own.stuck_at}) {
      limit = deadline ? std::min(limit.value_or(duration::max()), *deadline - steady_clock::now()) : limit;
    }
  }
  child_event event = children_.next_event(limit);
  std::vector<job_notice> news;
  {
    const std::lock_guard lock{mutex_};
    news.swap(arrived_);
  }
  std::ranges::for_each(news, [this](const job_notice& notice) { take(notice); });
  take(event);
  if (outage_ && outage_->redial.has_ended()) {
    end_redial();
  }
  if (owes_suspension_) {
    suspend_runs();
  }
  if (!children_.has_events()) {  // One of them may say that a stopped process has gone on.
    check_deadlines();
  }
  return event;
}

proto::Departures launcher::departures() {
  return list_departures(*home_);
}

}  // namespace troupe::cli
