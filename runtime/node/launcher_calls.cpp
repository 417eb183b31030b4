#include <troupe/runtime/links/link_table.hpp>
#include <troupe/runtime/membership/membership.hpp>
#include <troupe/runtime/node/joiner.hpp>
#include <troupe/runtime/node/launcher_calls.hpp>
#include <troupe/runtime/node/loss_tracker.hpp>
#include <troupe/runtime/node/node_core.hpp>

namespace troupe {

void report_exit(node& home, int rank, std::int64_t pid, const std::string& how) {
  const node_access core{home};
  proto::Departure departure;
  departure.mutable_member()->set_rank(rank);
  departure.mutable_member()->set_pid(pid);
  departure.mutable_member()->set_host(core->job().self().host());
  departure.set_reason(how);
  core->losses().report(std::move(departure));
}

void report_hung(node& home, const proto::Member& member, const std::string& reason) {
  proto::Departure departure;
  *departure.mutable_member() = member;
  departure.set_reason(reason);
  departure.set_hung(true);
  node_access(home)->losses().report(std::move(departure));
}

proto::Departures list_departures(node& home) {
  {
    // The last reports of processes that have ended may still be on their way.
    const node_access core{home};
    core->loop()->wait_at_most(std::chrono::seconds{1}, [&] { return core->links().member_links().empty(); });
  }
  return call_membership(home, message<proto::ListDepartures>{}).get().body;
}

proto::Reserved reserve_ranks(node& home, proto::Reserve request) {
  *request.mutable_launcher() = job_view::of(home).self();
  return call(home, membership_of(home), message<proto::Reserve>{std::move(request)}).body;
}

void stand_by(node& home, succession::hooks hooks) {
  node_access(home)->heads().set_hooks(std::move(hooks));
  node_core::of(home).joining().stand_by();
}

std::optional<node> take_held_head(node& home) {
  return node_access(home)->take_held_head();
}

}  // namespace troupe
