// CAF's scheduler, clock and network back end, replaced by the node's event loop.

#include <troupe/runtime/caf/caf_host.hpp>
#include <troupe/runtime/caf/logger_guard.hpp>
#include <troupe/runtime/future_state.hpp>

#include <caf/actor_system.hpp>
#include <caf/actor_system_config.hpp>
#include <caf/detail/simple_actor_clock.hpp>
#include <caf/io/datagram_servant.hpp>
#include <caf/io/doorman.hpp>
#include <caf/io/middleman.hpp>
#include <caf/io/network/multiplexer.hpp>
#include <caf/io/scribe.hpp>
#include <caf/scheduler/abstract_coordinator.hpp>

#include <cstring>

namespace troupe {
namespace {

namespace network = caf::io::network;

/// Runs actors and brokers as tasks. It opens no sockets: links bring their own streams.
class loop_backend final : public network::multiplexer {
public:
  loop_backend(caf::actor_system& system, environment& home) : multiplexer{&system}, home_{home} {}

  void exec_later(caf::resumable* job) override {
    const detail::baton_guard guard{&home_};
    home_.loop().post([this, job] {
      const logger_guard spawns;
      // One message a turn, so that a paused actor stops at once and a simulation can interleave finely.
      if (job->resume(this, 1) == caf::resumable::resume_later) {
        exec_later(job);
      } else {
        intrusive_ptr_release(job);
      }
    });
  }

  bool try_run_once() override {
    const bool ready = home_.loop().ready_tasks() > 0;
    if (ready) {
      home_.loop().run_task();
    }
    return ready;
  }

  void run_once() override { try_run_once(); }

  void run() override {
    while (try_run_once()) {
    }
  }

  supervisor_ptr make_supervisor() override { return nullptr; }

  // NOLINTBEGIN(readability-named-parameter)
  caf::io::scribe_ptr new_scribe(network::native_socket) override { return nullptr; }
  caf::io::doorman_ptr new_doorman(network::native_socket) override { return nullptr; }
  caf::io::datagram_servant_ptr new_datagram_servant(network::native_socket) override { return nullptr; }
  caf::io::datagram_servant_ptr new_datagram_servant_for_endpoint(network::native_socket,
                                                                  const network::ip_endpoint&) override {
    return nullptr;
  }
  caf::expected<caf::io::scribe_ptr> new_tcp_scribe(const std::string&, std::uint16_t) override {
    return refusal;
  }
  caf::expected<caf::io::doorman_ptr> new_tcp_doorman(std::uint16_t, const char*, bool) override {
    return refusal;
  }
  caf::expected<caf::io::datagram_servant_ptr> new_remote_udp_endpoint(const std::string&,
                                                                       std::uint16_t) override {
    return refusal;
  }
  caf::expected<caf::io::datagram_servant_ptr> new_local_udp_endpoint(std::uint16_t, const char*,
                                                                      bool) override {
    return refusal;
  }
  // NOLINTEND(readability-named-parameter)

private:
  static constexpr caf::sec refusal = caf::sec::cannot_open_port;

  environment& home_;
};

class loop_middleman final : public caf::io::middleman {
public:
  loop_middleman(caf::actor_system& system, environment& home, std::uint64_t node_id)
      : middleman{system}, backend_{system, home}, node_id_{node_id} {}

  network::multiplexer& backend() override { return backend_; }

  void init(caf::actor_system_config& config) override {
    middleman::init(config);
    // CAF's own id is the process id and a hash of the MAC addresses, which containers can share, and it
    // allows a process 256 nodes. There is no setter, but the id has not been used yet.
    caf::node_id::default_data::host_id_type host{};
    std::memcpy(host.data(), &node_id_, sizeof node_id_);
    const_cast<caf::node_id&>(system().node()) = caf::make_node_id(1, host);
  }

private:
  loop_backend backend_;
  std::uint64_t node_id_;
};

/// Tells the time, and never fires a timeout. Troupe's actors use the loop's timers, and CAF's only timeout
/// here is on a helper that ends with its connection.
class loop_clock final : public caf::detail::simple_actor_clock {
public:
  explicit loop_clock(const environment& home) : home_{home} {}

  [[nodiscard]] time_point now() const noexcept override { return home_.now(); }

private:
  const environment& home_;
};

class loop_scheduler final : public caf::scheduler::abstract_coordinator {
public:
  loop_scheduler(caf::actor_system& system, environment& home) : abstract_coordinator{system}, clock_{home} {}

  void enqueue(caf::resumable* job) override { system().middleman().backend().exec_later(job); }
  caf::actor_clock& clock() noexcept override { return clock_; }
  [[nodiscard]] bool detaches_utility_actors() const override { return false; }

  void start() override {}  // The base class starts a printer, for a facility that CAF has since removed.

  void stop() override {
    do {
      clock_.cancel_all();
      system().middleman().backend().run();
    } while (!clock_.schedule().empty());
  }

private:
  loop_clock clock_;
};

}  // namespace

caf_host::caf_host(environment& home, std::uint64_t node_id)
    : config_{std::make_unique<caf::actor_system_config>()} {
  config_->set("middleman.manual-multiplexing", true)
      .set("middleman.attach-utility-actors", true)
      .set("middleman.workers", 0);
  config_->module_factories.emplace_back(
      [&home](caf::actor_system& system) { return new loop_scheduler{system, home}; });
  config_->module_factories.emplace_back(
      [&home, node_id](caf::actor_system& system) { return new loop_middleman{system, home, node_id}; });
  register_channel_types(*config_);
  const logger_guard spawns;
  system_ = std::make_unique<caf::actor_system>(*config_);
  system_->await_actors_before_shutdown(false);
}

caf_host::~caf_host() {
  system_->middleman().backend().run();
}

caf::execution_unit& caf_host::executor() {
  return system_->middleman().backend();
}

}  // namespace troupe
