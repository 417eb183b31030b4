#include <troupe/runtime/links/link_table.hpp>
#include <troupe/runtime/membership/job_log.hpp>
#include <troupe/runtime/membership/job_record.hpp>
#include <troupe/runtime/node/node_core.hpp>

#include <algorithm>
#include <tuple>

namespace troupe {
namespace {

template <class Field, class Predicate>
void erase_from(Field& field, const Predicate& is_unwanted) {
  field.erase(std::remove_if(field.begin(), field.end(), is_unwanted), field.end());
}

}  // namespace

proto::JobRecord outline_record(node_core& head) {
  const job_view& job = head.job();
  const job_settings& settings = job.settings();
  proto::JobRecord record;
  record.set_lineage(job.lineage());
  record.set_term(job.term());
  *record.mutable_head() = job.self();
  record.set_size(settings.size);
  record.set_failure_timeout_nanoseconds(job.failure_timeout().count());
  record.set_metrics(settings.metrics);
  record.set_public_host(job.self().host());
  record.set_first_address(settings.heritage ? settings.heritage->first_address() : settings.first_address);
  for (const auto& [node, route] : head.links().member_links()) {
    if (!is_loopback(route->terms().local_host)) {
      record.set_public_host(route->terms().local_host);
    }
  }
  return record;
}

void add_member(proto::JobRecord& record, proto::Member member) {
  if (is_wildcard(host_of(member.address()))) {
    member.set_address(make_address(record.public_host(), port_of(member.address())));
  }
  *record.add_members() = std::move(member);
}

std::vector<std::uint64_t> heirs_in_order(const proto::JobRecord& record) {
  std::vector<proto::Member> heirs;
  std::ranges::copy_if(record.members(), std::back_inserter(heirs), [&](const proto::Member& member) {
    return std::ranges::count(record.heirs(), member.node()) > 0 && !holds_head_of(record, member);
  });
  std::ranges::stable_sort(heirs, {}, [&](const proto::Member& heir) {
    return std::tuple{heir.rank() != launcher_rank, heir.host() == record.head().host()};
  });
  std::vector<std::uint64_t> nodes;
  std::ranges::transform(heirs, std::back_inserter(nodes), &proto::Member::node);
  return nodes;
}

proto::JobRecord next_term(proto::JobRecord record, const error& cause) {
  record.set_term(record.term() + 1);
  std::vector<std::uint64_t> gone{record.head().node()};
  for (const proto::Member& member : record.members()) {
    if (!holds_head_of(record, member)) {
      continue;
    }
    gone.push_back(member.node());
    if (member.rank() != launcher_rank) {
      proto::Departure& departure = *record.add_departures();
      *departure.mutable_member() = member;
      departure.set_reason(cause.what());
    }
  }
  const auto is_gone = [&](std::uint64_t node) { return std::ranges::count(gone, node) > 0; };
  const auto has_gone = [&](const auto& entry) { return is_gone(entry.node()); };
  erase_from(*record.mutable_heirs(), is_gone);
  erase_from(*record.mutable_members(), has_gone);
  erase_from(*record.mutable_hosts()->mutable_launchers(), has_gone);
  return record;
}

}  // namespace troupe
