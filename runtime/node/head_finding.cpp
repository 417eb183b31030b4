#include <troupe/runtime/membership/job_log.hpp>
#include <troupe/runtime/membership/job_record.hpp>
#include <troupe/runtime/membership/membership.hpp>
#include <troupe/runtime/node/head_finding.hpp>
#include <troupe/runtime/node/node_core.hpp>

#include <algorithm>
#include <array>
#include <system_error>

namespace troupe {
namespace {

constexpr duration redirection_pause = std::chrono::seconds{1};

bool says_nothing_of_peer(const error& failure) {
  const std::string_view text = failure.what();
  return failure.code() == errc::not_found ||
         std::ranges::any_of(
             std::array{std::errc::network_unreachable, std::errc::host_unreachable, std::errc::network_down},
             [&](std::errc cause) {
               return text.find(std::make_error_code(cause).message()) != std::string_view::npos;
             });
}

void keep_redirecting(node_core& head) {
  node& own = head.handle();
  const proto::JobRecord record = outline_record(head);
  message<proto::JobHasMoved> notice;
  notice.body.set_job(head.job().settings().id);
  notice.body.set_address(head_address_in(record));
  reach(own, record.first_address())
      .then([&own, notice](std::uint64_t other) {
        return call_async(own, service_on<membership_actor>(own, other, "membership"), notice);
      })
      .on_ready([&head](const result<void>&) {
        if (!head.job().cut_off()) {
          head.loop()->after(
              redirection_pause,
              [&head] {
                if (!head.job().cut_off()) {
                  keep_redirecting(head);
                }
              },
              event_loop::timer_kind::backstop);
        }
      });
}

}  // namespace

probe_result probe(node& home, const std::string& address, duration limit) {
  const node_lock lock{home};
  environment& here = environment_of(home);
  const std::unique_ptr<stream> connection = here.connect(address);
  std::optional<probe_result> found;
  const auto listen = [&] {  // Whoever accepts a connection speaks first.
    std::array<std::byte, 1> byte{};
    if (const result<std::size_t> count = connection->read(byte); !found && (!count || count.value() > 0)) {
      found = count                                   ? probe_result::answers
              : says_nothing_of_peer(count.failure()) ? probe_result::unknown
                                                      : probe_result::has_ended;
    }
  };
  connection->on_ready(listen);
  listen();
  here.wait_at_most(limit, [&] { return found.has_value(); });
  return found.value_or(probe_result::unknown);
}

void take_office(node& head) {
  const node_access core{head};
  if (const result<void> served = detail::attempt([&] { core->start_metrics(); }); !served) {
    core->log(log_level::warning, served.failure().during("serving the metrics").what(), "observer");
  }
  if (!core->job().settings().heritage->first_address().empty()) {
    keep_redirecting(node_core::of(head));
  }
}

}  // namespace troupe
