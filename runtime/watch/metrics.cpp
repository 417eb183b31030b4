#include <troupe/runtime/links/link_table.hpp>
#include <troupe/runtime/watch/http_endpoint.hpp>
#include <troupe/runtime/watch/metrics.hpp>
#include <troupe/runtime/watch/observer.hpp>

#include <prometheus/metric_family.h>
#include <prometheus/text_serializer.h>

#include <algorithm>
#include <optional>
#include <sstream>
#include <string_view>
#include <vector>

namespace troupe {
namespace {

/// Anyone may ask for the page, and must not make all nodes work for it more often than this.
constexpr duration page_life = std::chrono::milliseconds{500};

struct kept_page {
  std::string text;
  time_point stale_at;
};

class metric_list {
public:
  using labels = std::vector<prometheus::ClientMetric::Label>;

  /// A name that ends in _total is a counter's.
  template <class Number>
  void add(std::string_view name, const char* help, Number value, const labels& tags = {}) {
    const std::string whole_name = fmt::format("troupe_{}", name);
    auto family = std::ranges::find(families_, whole_name, &prometheus::MetricFamily::name);
    if (family == families_.end()) {
      const auto type =
          name.ends_with("_total") ? prometheus::MetricType::Counter : prometheus::MetricType::Gauge;
      family = families_.insert(family, {whole_name, help, type, {}});
    }
    prometheus::ClientMetric& sample = family->metric.emplace_back();
    sample.label = tags;
    sample.counter.value = sample.gauge.value = static_cast<double>(value);
  }

  [[nodiscard]] std::string text() const {
    std::ostringstream out;
    prometheus::TextSerializer{}.Serialize(out, families_);
    return std::move(out).str();
  }

private:
  std::vector<prometheus::MetricFamily> families_;
};

void add_node(metric_list& all, const proto::NodeStatus& node) {
  const metric_list::labels own{{"rank", std::to_string(node.member().rank())},
                                {"host", node.member().host()}};
  all.add("node_up", "Whether the node has answered within a second.", node.answered(), own);
  for (const proto::NodeStatus::Lane& way : node.lanes()) {
    metric_list::labels tags = own;
    tags.push_back({"lane", way.name()});
    all.add("node_sent_bytes_total", "Bytes given to links.", way.sent_bytes(), tags);
    all.add("node_received_bytes_total", "Bytes taken from links.", way.received_bytes(), tags);
    all.add("node_sent_messages_total", "Messages and chunks given to links.", way.sent_messages(), tags);
  }
  if (node.has_training()) {
    const proto::NodeStatus::Training& loop = node.training();
    all.add("node_step", "Steps that the trainer has seen applied.", loop.step(), own);
    all.add("node_samples_total", "Samples that the trainer has computed.", loop.samples(), own);
    all.add("node_compute_seconds_total", "Time in the training loop's own code.", loop.compute_seconds(),
            own);
    all.add("node_wait_seconds_total", "Time until the next step was ready.", loop.wait_seconds(), own);
    if (loop.has_loss()) {
      all.add("node_loss", "Mean loss of the trainer's last step.", loop.loss(), own);
    }
  }
}

std::string to_metrics(const proto::JobStatus& job) {
  metric_list all;
  all.add("nodes", "Members of the job.", job.nodes_size());
  all.add("missing_ranks", "Ranks that have not joined yet.", job.missing_size());
  all.add("missing_hosts", "Launchers that have not joined yet.", job.missing_hosts());
  all.add("nodes_lost_total", "Members that the job has dropped.", job.lost());
  all.add("refused_connections_total", "Connections that did not authenticate.", job.refused_connections());
  if (job.has_step()) {
    all.add("step", "Steps that all trainers have seen applied.", job.step());
    all.add("total_steps", "Steps of the whole run.", job.total_steps());
    all.add("samples_per_second", "Over the last few seconds.", job.samples_per_second());
  }
  for (const proto::NodeStatus& node : job.nodes()) {
    add_node(all, node);
  }
  return all.text();
}

}  // namespace

std::unique_ptr<http_endpoint> serve_metrics(node_core& head) {
  const auto render = [&head, kept = std::make_shared<kept_page>()] {
    if (head.loop()->now() < kept->stale_at) {
      return ready_future<std::string>(kept->text);
    }
    return call_async(head.handle(), observer_on(head.handle(), head.job().head()),
                      message<proto::DescribeJob>{})
        .then_result([&head, kept](const result<message<proto::JobStatus>>& job) {
          *kept = {to_metrics(job.value().body), head.loop()->now() + page_life};
          return kept->text;
        });
  };
  auto endpoint = std::make_unique<http_endpoint>(
      *head.loop(), head.job().settings().metrics, head.links().certificates(),
      http_endpoint::page{"/metrics", "text/plain; version=0.0.4; charset=utf-8", render});
  head.log(log_level::info, "metrics are served on " + endpoint->address(), "observer");
  return endpoint;
}

}  // namespace troupe
