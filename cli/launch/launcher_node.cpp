#include <troupe/assembly/start_node.hpp>
#include <troupe/cli/launch/launcher_node.hpp>
#include <troupe/cli/output.hpp>
#include <troupe/runtime/links/address.hpp>
#include <troupe/runtime/links/link_table.hpp>
#include <troupe/runtime/membership/job_log.hpp>
#include <troupe/runtime/node/launcher_calls.hpp>
#include <troupe/runtime/node/node_core.hpp>
#include <troupe/runtime/os/os_disk.hpp>
#include <troupe/runtime/os/os_environment.hpp>
#include <troupe/runtime/settings/schedulers.hpp>
#include <troupe/runtime/settings/secret.hpp>

namespace troupe::cli {
namespace {

job_settings settings_from(const launch_flags& flags, environment& home, int processes) {
  const bool is_local = flags.listen.empty() && flags.join.empty();
  job_settings job = read_settings(process_variables(), flags.settings);
  job.head = flags.join.empty();
  job.address = is_local ? "127.0.0.1:0" : job.head ? flags.listen : flags.join;
  explain_failure([&] { return job.head ? "--listen" : "--join"; },
                  [&] {
                    job.head ? check_address(job.address)
                             : static_cast<void>(job.address = address_of_job(job.address));
                  });
  if (flags.hosts > 1 && is_local) {
    refuse("--hosts needs --listen on the first host, and --join on the others");
  }
  job.rank = launcher_rank;
  job.hosts = std::max(flags.hosts, 1);
  job.size = job.hosts == 1 ? processes : 0;
  // A head that is alone may be given to the processes of another launcher, which name their job themselves.
  job.id = value_of(process_variables(), "TROUPE_JOB");
  if (job.id.empty() && job.head && (job.hosts > 1 || processes > 0)) {
    job.id = fmt::format("{:016x}", home.random_number());
  }
  if (const int ports = job.ports.last - job.ports.first + 1; job.ports.first != 0 && ports < processes) {
    refuse("--ports has {}, and this host {} processes, which need one each", counted(ports, "port"),
           processes);
  }
  is_local ? ensure_local_secret(job, home) : ensure_secret(job);
  return job;
}

/// As after `srun -n 4 troupe train`.
void warn_of_twins(node& home) {
  job_settings outer;
  std::ignore = detail::attempt([&] { place_in_job(outer, process_variables()); });
  if (outer.size > 1) {
    home.log(log_level::warning,
             fmt::format("this is one of {} launchers, and each makes a job of its own; --listen, --join and "
                         "--hosts make them one",
                         outer.size));
  }
}

void check_against_head(node& home, const launch_flags& flags) {
  const node_access core{home};
  const auto seconds = [](duration length) { return std::chrono::duration<double>{length}.count(); };
  if (flags.settings.contains("--failure-timeout") &&
      core->job().settings().failure_timeout != core->links().failure_timeout()) {
    refuse("--failure-timeout is '{}' here, and '{}' in the job; a host that joins can leave it out",
           seconds(core->job().settings().failure_timeout), seconds(core->links().failure_timeout()));
  }
  for (const auto& [flag, where] :
       {std::pair{"--metrics", "the job's head"}, {"--trace", "the host that has --listen"}}) {
    if (flags.settings.contains(flag)) {
      core->log(log_level::warning, fmt::format("{} counts only on {}", flag, where));
    }
  }
}

/// Where rank 0 can put PyTorch's store, if it is on this host. A wildcard stands for the head's host.
std::string propose_meeting_point(node& home) {
  const node_access core{home};
  const link* to_head = core->links().link_to(core->job().head());
  const std::string host = to_head == nullptr ? host_of(core->job().settings().address)
                           : is_loopback(to_head->terms().local_host) ? std::string{any_host}
                                                                      : to_head->terms().local_host;
  const std::string port = value_of(process_variables(), "MASTER_PORT");
  return make_address(
      host, !port.empty() ? port : port_of(core->loop()->listen("127.0.0.1:0", [](auto) {})->address()));
}

}  // namespace

std::string address_of_job(const std::string& given) {
  if (std::error_code ignored; !std::filesystem::is_directory(given, ignored)) {
    if (given.find(':') == std::string::npos || given.find('/') != std::string::npos) {
      refuse("'{}' is not HOST:PORT, nor a folder", given);
    }
    check_address(given);
    return given;
  }
  os_disk files;
  const proto::JobRecord newest = read_newest(files, given).record;
  if (!newest.is_open()) {
    refuse("no training run is writing checkpoints to {}", given);
  }
  if (newest.head().address().empty()) {
    refuse("the job that writes to {} is one process, and listens nowhere", given);
  }
  return head_address_in(newest);
}

node start_launcher_node(const launch_flags& flags, const std::string& command, int processes) {
  const auto home = make_os_environment();
  job_settings job = checking_input([&] { return settings_from(flags, *home, processes); });
  job.command = command;
  return blaming_flags([&] {
    node started = start_node(home, job);
    if (!job.head) {
      check_against_head(started, flags);
    } else if (flags.listen.empty()) {
      warn_of_twins(started);
    }
    return started;
  });
}

proto::Reserved fetch_ranks(node& home, const launch_flags& flags, int processes, int trainers) {
  node_core& core = node_core::of(home);
  proto::Reserve request;
  request.set_ranks(processes);
  request.set_trainers(trainers);
  request.set_hosts(flags.hosts);
  request.set_meeting_point(propose_meeting_point(home));
  proto::Reserved ranks;
  ranks.set_size(processes);
  ranks.set_trainers(trainers);
  if (core.job().settings().head && flags.hosts > 1) {
    fmt::print(stderr, "troupe: waiting at {} for {}\n", core.job().settings().address,
               counted(flags.hosts - 1, "more host"));
  }
  if (!core.job().settings().head || flags.hosts > 1) {
    ranks = blaming_flags([&] {
      return explain_failure([] { return "meeting the job's other hosts"; },
                             [&] { return reserve_ranks(home, request); });
    });
  }
  const std::string point = ranks.meeting_point().empty() ? request.meeting_point() : ranks.meeting_point();
  const std::string host = host_of(is_wildcard(host_of(point)) ? core.job().settings().address : point);
  ranks.set_meeting_point(make_address(is_wildcard(host) ? "127.0.0.1" : host, port_of(point)));
  return ranks;
}

std::vector<std::string> torchrun_variables(const proto::Reserved& ranks, int local_rank, int processes) {
  std::string host = host_of(ranks.meeting_point());
  std::erase_if(host, [](char letter) { return letter == '[' || letter == ']'; });
  return {fmt::format("RANK={}", ranks.first() + local_rank), fmt::format("WORLD_SIZE={}", ranks.size()),
          fmt::format("LOCAL_RANK={}", local_rank),           fmt::format("LOCAL_WORLD_SIZE={}", processes),
          fmt::format("GROUP_RANK={}", ranks.host()),         "MASTER_ADDR=" + host,
          "MASTER_PORT=" + port_of(ranks.meeting_point()),    "TORCHELASTIC_USE_AGENT_STORE=False"};
}

}  // namespace troupe::cli
