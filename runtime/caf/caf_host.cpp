// CAF's scheduler, clock and network back end, replaced by the node's event loop.

#include <troupe/runtime/caf/caf_host.hpp>
#include <troupe/runtime/caf/logger_guard.hpp>
#include <troupe/runtime/caf/loop_clock.hpp>
#include <troupe/runtime/loop/future_state.hpp>

#include <caf/actor_system.hpp>
#include <caf/actor_system_config.hpp>
#include <caf/event_based_actor.hpp>
#include <caf/io/datagram_servant.hpp>
#include <caf/io/doorman.hpp>
#include <caf/io/middleman.hpp>
#include <caf/io/network/multiplexer.hpp>
#include <caf/io/scribe.hpp>
#include <caf/scheduler/abstract_coordinator.hpp>
#include <caf/send.hpp>

#include <cstring>
#include <iostream>
#include <map>

namespace troupe {
namespace {

namespace network = caf::io::network;

/// Runs actors as tasks. It opens no sockets: links carry what the network layer writes.
class loop_backend final : public network::multiplexer {
public:
  loop_backend(caf::actor_system& system, environment& home) : multiplexer{&system}, home_{home} {}

  void exec_later(caf::resumable* job) override {
    const detail::loop_guard guard{&home_};
    auto* actor =
        job->subtype() == caf::resumable::scheduled_actor ? static_cast<caf::scheduled_actor*>(job) : nullptr;
    if (actor != nullptr && !actor->getf(caf::abstract_actor::is_initialized_flag)) {
      on_spawned(*actor);
    }
    home_.loop().post([this, job, actor] {
      const logger_guard spawns;
      // One message a turn, so that a paused actor stops at once and a simulation can interleave finely.
      if ((actor == nullptr || !actor->getf(caf::abstract_actor::is_terminated_flag)) &&
          job->resume(this, 1) == caf::resumable::resume_later) {
        exec_later(job);
      } else {
        intrusive_ptr_release(job);
      }
    });
  }

  void end_plain_actors(const caf::error& reason) {
    while (!plain_actors_->empty()) {
      if (const auto alive = plain_actors_->extract(plain_actors_->begin()).mapped().lock()) {
        auto& actor = static_cast<caf::scheduled_actor&>(*alive->get());
        actor.quit(reason);
        actor.finalize();
      }
    }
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

  using actor_list = std::map<caf::actor_id, caf::weak_actor_ptr>;

  void on_spawned(caf::scheduled_actor& actor) {
    const logger_guard spawner;
    if (actor.getf(caf::abstract_actor::is_registered_flag) &&
        plain_actors_->emplace(actor.id(), actor.ctrl()).second) {
      actor.attach_functor([&home = home_, list = std::weak_ptr{plain_actors_}, id = actor.id()] {
        if (const auto alive = list.lock()) {
          const detail::loop_guard guard{&home};
          alive->erase(id);
        }
      });
    }
  }

  environment& home_;
  std::shared_ptr<actor_list> plain_actors_ = std::make_shared<actor_list>();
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
    const_cast<caf::node_id&>(system().node()) = to_caf_node(node_id_);
  }

private:
  loop_backend backend_;
  std::uint64_t node_id_;
};

/// What `caf::aout` writes to. CAF's own would need a thread.
caf::behavior print_text(caf::event_based_actor* self, std::ostream* out) {
  self->set_default_handler(caf::drop);
  return {[out](caf::add_atom, caf::actor_id, const std::string& text) { *out << text << std::flush; }};
}

class loop_scheduler final : public caf::scheduler::abstract_coordinator {
public:
  loop_scheduler(caf::actor_system& system, environment& home) : abstract_coordinator{system}, clock_{home} {}

  void enqueue(caf::resumable* job) override { system().middleman().backend().exec_later(job); }
  caf::actor_clock& clock() noexcept override { return clock_; }
  [[nodiscard]] bool detaches_utility_actors() const override { return false; }

  void start() override {
    utility_actors_[printer_id] = system().spawn<caf::hidden + caf::lazy_init>(print_text, &std::cout);
  }

  void stop() override {
    caf::anon_send_exit(std::exchange(utility_actors_[printer_id], nullptr), caf::exit_reason::kill);
    do {
      clock_.cancel_all();
      system().middleman().backend().run();
    } while (!clock_.schedule().empty());
  }

private:
  loop_clock clock_;
};

}  // namespace

caf::node_id to_caf_node(std::uint64_t node) {
  caf::node_id::default_data::host_id_type host{};
  std::memcpy(host.data(), &node, sizeof node);
  return caf::make_node_id(1, host);
}

std::uint64_t from_caf_node(const caf::node_id& node) {
  std::uint64_t id = 0;
  if (node && node->implementation_id() == caf::node_id::default_data::class_id) {
    std::memcpy(&id, static_cast<const caf::node_id::default_data&>(*node).host_id().data(), sizeof id);
  }
  return id;
}

caf_host::caf_host(environment& home, std::uint64_t node_id)
    : config_{std::make_unique<caf::actor_system_config>()} {
  config_->set("middleman.manual-multiplexing", true)
      .set("middleman.attach-utility-actors", true)
      .set("middleman.workers", 0);
  config_->module_factories.emplace_back(
      [&home](caf::actor_system& system) { return new loop_scheduler{system, home}; });
  config_->module_factories.emplace_back(
      [&home, node_id](caf::actor_system& system) { return new loop_middleman{system, home, node_id}; });
  const logger_guard spawns;
  system_ = std::make_unique<caf::actor_system>(*config_);
  system_->await_actors_before_shutdown(false);
}

caf_host::~caf_host() {
  system_->middleman().backend().run();
}

void caf_host::end_plain_actors(const caf::error& reason) {
  static_cast<loop_backend&>(system_->middleman().backend()).end_plain_actors(reason);
}

caf::execution_unit& caf_host::executor() {
  return system_->middleman().backend();
}

}  // namespace troupe
