// `troupe status`.

#include <troupe/assembly/start_node.hpp>
#include <troupe/cli/commands.hpp>
#include <troupe/cli/launch/launcher_node.hpp>
#include <troupe/cli/output.hpp>
#include <troupe/messages/text/spelling.hpp>
#include <troupe/runtime/links/address.hpp>
#include <troupe/runtime/links/link_table.hpp>
#include <troupe/runtime/membership/job_log.hpp>
#include <troupe/runtime/membership/job_record.hpp>
#include <troupe/runtime/membership/services.hpp>
#include <troupe/runtime/node/loss_tracker.hpp>
#include <troupe/runtime/node/node_core.hpp>
#include <troupe/runtime/os/os_environment.hpp>
#include <troupe/runtime/watch/observer.hpp>

#include <nlohmann/json.hpp>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <vector>

namespace troupe::cli {
namespace {

using status_json = nlohmann::ordered_json;

constexpr duration status_interval = std::chrono::seconds{1};
constexpr duration successor_poll = std::chrono::milliseconds{100};
constexpr duration status_connect_limit = std::chrono::seconds{3};
constexpr duration status_answer_limit = std::chrono::seconds{10};

template <class T>
status_json if_known(bool is_known, const T& value) {
  return is_known ? status_json(value) : status_json(nullptr);
}

template <class Field>
std::vector<typename Field::value_type> list_of(const Field& repeated) {
  return {repeated.begin(), repeated.end()};
}

status_json node_as_json(const proto::NodeStatus& node) {
  status_json lanes = status_json::object();
  for (const proto::NodeStatus::Lane& way : node.lanes()) {
    lanes[way.name()] = {
        {"links", way.links()}, {"sent_bytes", way.sent_bytes()}, {"received_bytes", way.received_bytes()}};
  }
  const proto::NodeStatus::Training& loop = node.training();
  return {{"rank", node.member().rank()},
          {"host", node.member().host()},
          {"pid", node.member().pid()},
          {"address", node.member().address()},
          {"answered", node.answered()},
          {"devices", list_of(node.devices())},
          {"lanes", lanes},
          {"step", if_known(node.has_training(), loop.step())},
          {"slices", if_known(node.has_training(), loop.slices())},
          {"samples_per_second", if_known(node.has_training(), loop.samples_per_second())},
          {"compute_seconds_per_step", if_known(node.has_training(), loop.compute_seconds_per_step())},
          {"waits_in", if_known(!node.waits_in().empty(), node.waits_in())},
          {"waits_for", list_of(node.waits_for())}};
}

std::string as_json_line(const proto::JobStatus& job) {
  status_json nodes = status_json::array();
  std::ranges::transform(job.nodes(), std::back_inserter(nodes), node_as_json);
  const status_json whole{{"step", if_known(job.has_step(), job.step())},
                          {"total_steps", if_known(job.has_step(), job.total_steps())},
                          {"samples_per_second", if_known(job.has_step(), job.samples_per_second())},
                          {"slowest_rank", if_known(job.has_slowest_rank(), job.slowest_rank())},
                          {"missing_ranks", list_of(job.missing())},
                          {"missing_hosts", job.missing_hosts()},
                          {"lost", job.lost()},
                          {"tls", job.encrypted()},
                          {"refused_connections", job.refused_connections()},
                          {"nodes", nodes}};
  return whole.dump(-1, ' ', false, status_json::error_handler_t::replace) + "\n";
}

std::string state_of(const proto::NodeStatus& node) {
  if (!node.answered()) {
    return "no answer: frozen, cut off, or in a long handler";
  }
  if (node.waits_in().empty()) {
    return "running";
  }
  return node.waits_for().empty()
             ? "waits in " + node.waits_in()
             : fmt::format("waits for {} in {}", name_ranks(list_of(node.waits_for())), node.waits_in());
}

using status_row = std::array<std::string, 10>;

status_row row_of(const proto::NodeStatus& node) {
  std::vector<std::string> lanes;
  for (const proto::NodeStatus::Lane& way : node.lanes()) {
    if (way.links() > 0) {
      lanes.push_back(fmt::format("{}:{}", way.name(), way.links()));
    }
  }
  const auto figure = [&](double value, int decimals) {
    return node.has_training() ? fmt::format("{:.{}f}", value, decimals) : "";
  };
  return {std::to_string(node.member().rank()),
          node.member().host(),
          std::to_string(node.member().pid()),
          fmt::format("{}", fmt::join(node.devices(), ",")),
          fmt::format("{}", fmt::join(lanes, ",")),
          figure(static_cast<double>(node.training().step()), 0),
          figure(node.training().slices(), 0),
          figure(node.training().samples_per_second(), 0),
          figure(node.training().compute_seconds_per_step() * 1e3, 2),
          printable(state_of(node))};
}

std::string as_table(const proto::JobStatus& job) {
  std::string text = fmt::format("{}, {} lost, {}", counted(job.nodes_size(), "node"), job.lost(),
                                 job.encrypted() ? "TLS" : "no TLS");
  if (job.missing_hosts() > 0) {
    text += "; waiting for " + counted(job.missing_hosts(), "more host");
  }
  if (!job.missing().empty()) {
    text += "; waiting for " + name_ranks(list_of(job.missing())) + " to join";
  }
  if (job.has_step()) {
    text += fmt::format("; step {} of {}, {:.0f} samples/s", job.step(), job.total_steps(),
                        job.samples_per_second());
  }
  text += job.has_slowest_rank() ? fmt::format("; the slowest is rank {}\n", job.slowest_rank()) : "\n";

  std::vector<status_row> rows{
      {"RANK", "HOST", "PID", "DEVICES", "LINKS", "STEP", "SLICES", "SAMPLES/S", "COMPUTE MS", "STATE"}};
  std::ranges::transform(job.nodes(), std::back_inserter(rows), row_of);
  std::array<std::size_t, std::tuple_size_v<status_row>> widths{};
  for (const status_row& row : rows) {
    std::ranges::transform(row, widths, widths.begin(), [](const std::string& cell, std::size_t width) {
      return std::max(cell.size(), width);
    });
  }
  for (const status_row& row : rows) {
    for (std::size_t i = 0; i + 1 < row.size(); ++i) {
      text += fmt::format("{:<{}}  ", row[i].empty() ? "-" : row[i], widths[i]);
    }
    text += row.back() + "\n";
  }
  return text;
}

/// It is a guest of the job, and no member.
node start_visitor(const status_flags& flags) {
  job_settings own = read_settings(process_variables(), flags.settings);
  own.connect_timeout = status_connect_limit;
  own.rank = launcher_rank;
  own.label = "troupe status";
  own.lane = lane_choice::tcp;
  own.metrics.clear();
  own.trace.clear();
  return start_node(make_os_environment(), std::move(own));
}

/// The head that follows `lost` in the folder's log. Nothing if the job ends first.
std::optional<std::uint64_t> await_successor(node& home, const std::string& folder, std::uint64_t lost) {
  for (const time_point start = home.now();; home.sleep(successor_poll)) {
    const proto::JobRecord newest = read_newest(home.disk(), folder).record;
    const duration patience{heirs_in_order(newest).empty() ? 0 : newest.failure_timeout_nanoseconds()};
    if (!newest.is_open() || (home.now() - start - status_connect_limit) / 2 > patience) {
      return std::nullopt;
    }
    if (newest.head().node() != lost) {
      if (const result<std::uint64_t> next = reach(home, head_address_in(newest)).get_result()) {
        return next.value();
      }
    }
  }
}

}  // namespace

int show_status(const status_flags& flags) {
  bool said_goodbye = false;
  node home = checking_input([&] { return start_visitor(flags); });
  node_access(home)->losses().listen_for_guests([&](bool in_order) { said_goodbye = in_order; });
  const std::string address = checking_input([&] { return address_of_job(flags.address); });
  std::uint64_t head = blaming_flags([&] { return reach(home, address).get(); });
  const bool redraws = flags.watch && !flags.json && isatty(STDOUT_FILENO) == 1;
  for (bool is_first = true; is_first || flags.watch; is_first = false) {
    home.sleep(is_first ? duration{} : status_interval);
    const result<message<proto::JobStatus>> job =
        call_async(home, observer_on(home, head), message<proto::DescribeJob>{})
            .within(status_answer_limit)
            .get_result();
    if (!job && !is_first && !said_goodbye && std::filesystem::is_directory(flags.address)) {
      if (const std::optional<std::uint64_t> next = await_successor(home, flags.address, head)) {
        head = *next;
        continue;
      }
    }
    if (!job && job.failure().code() == errc::lost_peer) {
      const node_access core{home};
      if (const link* still = core->links().link_to(head)) {
        throw usage_error{make_error(errc::invalid_argument, "{} is {}; give the address of its job's head",
                                     flags.address, to_string(still->peer()))};
      }
      if (!is_first && said_goodbye) {
        fmt::print(stderr, "troupe: the job has ended\n");
        break;
      }
    }
    const char* before = redraws ? "\033[H\033[J" : is_first || flags.json ? "" : "\n";
    emit(before + (flags.json ? as_json_line(job.value().body) : as_table(job.value().body)));
  }
  return status_done;
}

}  // namespace troupe::cli
