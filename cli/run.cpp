// `troupe run`.

#include <troupe/cli/commands.hpp>
#include <troupe/cli/launch/job_output.hpp>
#include <troupe/cli/launch/launcher.hpp>
#include <troupe/messages/schemas/failure.hpp>
#include <troupe/runtime/membership/roster.hpp>
#include <troupe/runtime/os/processors.hpp>

#include <algorithm>

namespace troupe::cli {
namespace {

using std::chrono::steady_clock;

/// How long processes have to end after --fail-fast has asked them to.
constexpr duration grace = std::chrono::seconds{3};

/// And those that a script has left behind, after a signal. Slurm and Kubernetes give as much.
constexpr duration orphan_grace = std::chrono::seconds{30};

class job_watch {
public:
  job_watch(launcher& job, const run_flags& flags)
      : job_{job},
        fail_fast_{flags.fail_fast},
        only_serves_{flags.processes == 0},
        awaits_members_{only_serves_ && flags.launch.hosts <= 1} {}

  /// Passes on output and signals until every process has ended, and no other host needs this one.
  void follow() {
    while (!job_.children().finished() || is_needed()) {
      const auto limit = job_.children().finished() ? std::optional{launcher::others_poll}
                         : kill_at_                 ? std::optional{*kill_at_ - steady_clock::now()}
                                                    : std::nullopt;
      std::visit([this](const auto& event) { handle(event); }, job_.next_event(limit));
      std::ranges::for_each(job_.take_notices(), [this](const job_notice& notice) { heed(notice); });
      if (!kill_at_ && job_.children().has_only_orphans() && !job_.has_run_under_way()) {
        kill_at_ = steady_clock::now() + orphan_grace;
      }
      if (kill_at_ && steady_clock::now() >= *kill_at_) {
        job_.children().stop_all({SIGKILL, false});
        kill_at_.reset();
      }
    }
  }

  int conclude() {
    // A replacement that came too late for the run has not harmed it, also if the loops have stopped early.
    if (run_outcome_ && (*run_outcome_ || run_outcome_->failure().code() == errc::cancelled)) {
      std::erase_if(failures_, [this](const child_exit& failure) {
        return failure.replaces && !seated_.contains(failure.pid);
      });
    }
    if (failures_.empty() && (ending_signal_ == 0 || !finished_ranks_.empty())) {
      return succeed();
    }
    if (ending_signal_ != 0) {
      job_.die_of(ending_signal_);
    }
    if (head_gone_) {
      throw error{*head_gone_};
    }
    // Processes exit in any order. Membership knows who went first.
    const proto::Departures all = job_.departures();
    const auto departure_of = [&](const child_exit& failure) {
      const auto is_rank = [&](const proto::Departure& gone) { return gone.member().rank() == failure.rank; };
      const auto own = std::ranges::find_if(all.departures(), [&](const proto::Departure& gone) {
        return is_rank(gone) && gone.member().pid() == failure.pid;
      });
      return own != all.departures().end()
                 ? own
                 : std::ranges::find_if(all.departures(), is_rank);  // A script may stand between.
    };
    std::erase_if(failures_, [&](const child_exit& failure) {
      const auto gone = departure_of(failure);
      const bool recovered = gone != all.departures().end() && gone->recovered() && !gone->left();
      return (recovered || finished_ranks_.contains(failure.rank)) && !stopping_;
    });
    if (failures_.empty()) {
      show(STDERR_FILENO, "troupe: the job has made up for every process that it lost");
      return succeed();
    }
    if (run_outcome_ && !*run_outcome_ && run_outcome_->failure().code() == errc::lost_peer) {
      throw run_outcome_->failure().during(
          "the job failed");  // The first loss was not the one that ended it.
    }
    const child_exit first = *std::ranges::min_element(failures_, {}, departure_of);
    const std::string& said = last_errors_[first.rank];
    fail(errc::lost_peer, "the job failed, first on rank {} (pid {}), which {}{}{}", first.rank, first.pid,
         first.how(), said.empty() ? "" : "; its last message: ", said);
  }

private:
  /// A line that is being redrawn stays open, until its own next state or another line comes.
  void show(int file, std::string_view text, int rank = launcher_rank, bool is_redrawn = false) {
    std::string_view start = is_redrawn ? "\r" : "";
    if (const auto open = std::exchange(redrawn_, std::nullopt)) {
      const bool continues = open->first == file && (is_redrawn || open->second == rank);
      continues ? static_cast<void>(start = "\r") : output_.put(open->first, "\n");
    }
    output_.put(file, fmt::format("{}{}{}", start, text, is_redrawn ? "" : "\n"));
    redrawn_ = is_redrawn ? std::optional{std::pair{file, rank}} : std::nullopt;
  }

  [[nodiscard]] bool is_needed() {
    awaits_members_ = awaits_members_ && !job_.has_had_members() && !run_outcome_;
    if (ending_signal_ != 0 || stopping_) {
      return job_.has_run_under_way() && !(job_.is_successor() && job_.has_other_hosts()) &&
             (ending_signal_ == SIGTERM || (ending_signal_ == SIGINT && run_saves_));  // For its checkpoint.
    }
    return job_.has_other_hosts() || job_.awaits_head() || awaits_members_ || job_.has_run_under_way() ||
           (only_serves_ && job_.awaits_ranks());
  }

  void check_no_loss_is_left() const {
    const proto::Departures all = job_.departures();
    for (const proto::Departure& gone : all.departures()) {
      if (!gone.left() && !gone.recovered()) {
        throw describe(gone).during("the job failed");
      }
    }
  }

  [[nodiscard]] int succeed() const {
    if (finished_ranks_.empty() && run_outcome_) {  // It was left to other hosts.
      run_outcome_->value();
    } else if (only_serves_) {
      check_no_loss_is_left();
    }
    output_.check();
    return status_done;
  }

  void heed(const job_notice& notice) {
    if (const auto* cause = std::get_if<error>(&notice)) {
      head_gone_ = *cause;
      kill_at_ = steady_clock::now() + grace;
    } else if (const auto* event = std::get_if<proto::RunEvent>(&notice)) {
      for (const proto::RunEvent::Seat& seat : event->seats()) {
        if (event->kind() == proto::RunEvent::ENDED) {
          seated_.erase(seat.member().pid());
        } else {
          seated_.insert(seat.member().pid());
        }
      }
      run_saves_ = event->kind() == proto::RunEvent::STARTED ? event->saves() : run_saves_;
      if (event->kind() == proto::RunEvent::ENDED) {
        run_outcome_ = event->has_failure() ? from_proto(event->failure()) : result<void>{};
      }
    }
  }

  void handle(std::monostate /*nothing*/) {}
  void handle(const child_pause& /*paused*/) {}

  void handle(const child_line& line) {
    show(line.is_error ? STDERR_FILENO : STDOUT_FILENO, fmt::format("[{}] {}", line.rank, line.text),
         line.rank, line.is_redrawn);
    if (const std::size_t start = line.text.find_first_not_of(" \t\r");
        line.is_error && start != std::string::npos) {
      last_errors_[line.rank] = line.text.substr(start, 500);
    }
  }

  void handle(const child_exit& ended) {
    const bool stopped_by_us =
        stopping_ && WIFSIGNALED(ended.status) &&
        (WTERMSIG(ended.status) == SIGTERM || (!kill_at_ && WTERMSIG(ended.status) == SIGKILL));
    if (ended.succeeded()) {
      finished_ranks_.insert(ended.rank);
    }
    if (ended.succeeded() || stopped_by_us) {
      return;
    }
    failures_.push_back(ended);
    if (ending_signal_ == 0) {
      show(STDERR_FILENO, fmt::format("troupe: rank {} (pid {}) {}", ended.rank, ended.pid, ended.how()));
    }
    if (fail_fast_ && !std::exchange(stopping_, true)) {
      job_.forbid_successors();
      job_.terminate();
      kill_at_ = steady_clock::now() + grace;
    }
  }

  void handle(const own_signal& signal) {
    if (signal.number == SIGINT && ending_signal_ == SIGINT) {  // The second Ctrl-C.
      job_.forbid_successors();
      job_.children().die_of(SIGINT);
    }
    if (signal.number == SIGUSR1 || signal.number == SIGUSR2) {
      job_.children().signal_all(signal.number);
      return;
    }
    ending_signal_ = signal.number;
    output_.hurry();
    job_.stop_replacing();
    if (signal.number == SIGTERM || (signal.number == SIGINT && job_.has_run_under_way() && run_saves_)) {
      job_.suspend_runs();
    }
    job_.children().stop_all(signal);
  }

  launcher& job_;
  bool fail_fast_;
  bool only_serves_;
  bool awaits_members_;
  bool run_saves_ = false;
  std::optional<result<void>> run_outcome_;  // Of the last training run.
  std::set<std::int64_t> seated_;            // The pids that have had a part in one.
  bool stopping_ = false;
  std::optional<time_point> kill_at_;
  int ending_signal_ = 0;
  std::optional<error> head_gone_;
  std::vector<child_exit> failures_;
  std::set<int> finished_ranks_;  // A replacement makes up for those that it replaces.
  std::map<int, std::string> last_errors_;
  job_output output_{job_.children(), [this](const own_signal& signal) { handle(signal); }};
  std::optional<std::pair<int, int>> redrawn_;  // The descriptor and the rank of the open line.
};

/// Those that the user has not set. Python would keep lines back from a pipe, and OpenMP take every
/// processor.
std::vector<std::string> default_variables(int processes) {
  const named_values own = process_variables();
  std::vector<std::string> added;
  for (const auto& [name, value] : {std::pair{"PYTHONUNBUFFERED", 1},
                                    {"OMP_NUM_THREADS", own_processors().share(processes, processes)}}) {
    if (!own.contains(name)) {
      added.push_back(fmt::format("{}={}", name, value));
    }
  }
  return added;
}

}  // namespace

int run(const run_flags& flags) {
  if (flags.command.empty() && flags.processes > 0) {
    throw usage_error{{errc::invalid_argument, "no program to run; write: troupe run -n N -- PROGRAM ..."}};
  }
  if (flags.processes == 0 && flags.launch.listen.empty()) {
    throw usage_error{{errc::invalid_argument, "-n: 0 needs --listen, so that other hosts can join"}};
  }
  if (flags.processes > 0) {  // Before this host takes ranks that it could not fill.
    checking_input([&] { check_can_run(flags.command.front()); });
  }
  launcher job{flags.launch, "run", flags.processes};
  if (flags.processes == 0 && !flags.command.empty()) {
    job.await_trainers();
  }
  job.take_ranks();
  const std::vector<std::string> variables = default_variables(flags.processes);
  for (int rank = 0; rank < flags.processes; ++rank) {
    try {
      job.start({.program = flags.command.front(),
                 .arguments = flags.command,
                 .variables = variables,
                 .capture_output = true});
    } catch (const error& failure) {
      if (failure.code() == errc::not_found) {
        throw usage_error{failure};
      }
      throw;
    }
  }
  job_watch watch{job, flags};
  watch.follow();
  return watch.conclude();
}

}  // namespace troupe::cli
