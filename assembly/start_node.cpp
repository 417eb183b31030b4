#include <troupe/actors/collectives/coordinator/registrar.hpp>
#include <troupe/actors/recovery/service_controller.hpp>
#include <troupe/actors/training/director/director.hpp>
#include <troupe/assembly/start_node.hpp>
#include <troupe/runtime/node/node_core.hpp>
#include <troupe/runtime/os/os_environment.hpp>
#include <troupe/runtime/settings/secret.hpp>
#include <troupe/runtime/settings/settings.hpp>

#include <cstdio>

namespace troupe {

node start_node(std::shared_ptr<environment> loop, job_settings job, const node_options& options) {
  return node_core::start(std::move(loop), std::move(job), options,
                          {spawn_registrar, offer_service_controllers, offer_directors});
}

std::function<node(const node_options&)>& join_override() {
  thread_local std::function<node(const node_options&)> join;
  return join;
}

node node::join(const node_options& options) {
  if (const auto& simulated = join_override()) {
    return simulated(options);
  }
  job_settings job = read_settings(process_variables(), options);
  if (!job.address.empty()) {
    ensure_secret(job);
  }
  if (!job.head) {  // A launcher reads it through a pipe, where lines would wait, and be lost with the
                    // process.
    std::ignore = std::setvbuf(stdout, nullptr, _IOLBF, 0);
  }
  return start_node(make_os_environment(), std::move(job), options);
}

}  // namespace troupe
