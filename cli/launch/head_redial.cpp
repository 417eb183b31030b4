#include <troupe/assembly/start_node.hpp>
#include <troupe/cli/launch/head_redial.hpp>
#include <troupe/runtime/membership/job_log.hpp>
#include <troupe/runtime/os/os_disk.hpp>
#include <troupe/runtime/os/os_environment.hpp>

#include <chrono>
#include <string_view>
#include <system_error>

namespace troupe::cli {
namespace {

/// The kernel waits longer before each time that it sends a request again, so a new one is quicker.
constexpr duration attempt_limit = std::chrono::seconds{1};

bool may_be_there(const error& failure) {
  const std::string refusal = std::make_error_code(std::errc::connection_refused).message();
  return failure.code() == errc::not_found ||  // The name server may be out of reach too.
         (failure.code() == errc::timed_out &&
          std::string_view{failure.what()}.find(refusal) == std::string_view::npos);
}

std::unique_ptr<node> come_back(job_settings job, const proto::LogPlace& log) {
  os_disk files;
  const auto newest = detail::attempt([&] { return read_newest(files, log); });
  if (newest && newest.value() && newest.value().value().record.term() > log.term()) {
    job.address = head_address_in(newest.value().value().record);
  }
  return std::make_unique<node>(start_node(make_os_environment(), std::move(job)));
}

}  // namespace

head_redial::head_redial(job_settings job, proto::LogPlace log, duration limit,
                         std::function<void()> on_end) {
  job.connect_timeout = attempt_limit;
  job.head = false;
  thread_ = std::jthread{[this, job = std::move(job), log = std::move(log), limit,
                          on_end = std::move(on_end)](const std::stop_token& stop) {
    const time_point start = std::chrono::steady_clock::now();
    for (time_point next = start + attempt_limit; !stop.stop_requested(); next += attempt_limit) {
      const result<void> tried = detail::attempt([&] { linked_ = come_back(job, log); });
      if (tried || !may_be_there(tried.failure()) || std::chrono::steady_clock::now() - start >= limit) {
        break;
      }
      std::this_thread::sleep_until(next);
    }
    has_ended_ = true;
    on_end();
  }};
}

}  // namespace troupe::cli
