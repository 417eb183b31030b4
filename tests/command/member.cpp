// A program for `troupe run` to start. Its argument says how it behaves; rank 1 is the one that fails.

#include <troupe/actors/collectives/group.hpp>
#include <troupe/runtime/supervision.hpp>

#include <google/protobuf/empty.pb.h>
#include <unistd.h>

#include <csignal>
#include <iostream>
#include <string>

namespace {

struct idler {
  using arguments = google::protobuf::Empty;
  using nothing = troupe::message<arguments>;
  using interface = troupe::actor<troupe::takes<arguments>>;

  idler(troupe::actor_context& /*self*/, const nothing& /*given*/) {}

  static interface::behavior_type make_behavior() {
    return {[](const nothing& /*call*/) {}};
  }
};

int behave(const std::string& mode) {
  troupe::node home = troupe::node::join();
  std::cout << "rank " << home.rank() << " of " << home.size() << ", local " << home.local_rank() << ", pid "
            << getpid() << '\n'
            << std::flush;
  if (mode == "lag" && home.rank() == 1) {
    home.log(troupe::log_level::warning, "lagging");
    home.sleep(std::chrono::minutes{5});
  }
  home.barrier();
  if (mode == "outlast" && home.rank() > 0) {
    troupe::group rest{home, {.ranks = {1, 2}}};
    home.barrier();  // It returns when rank 0 has left.
    rest.barrier();
  }
  if (mode == "lag-in-group") {
    troupe::group world{home};
    home.sleep(std::chrono::minutes{home.rank() == 1 ? 5 : 0});
    world.barrier();
  }
  if (mode == "linger" && home.rank() == 0) {  // So that the others have started their next programs.
    home.sleep(std::chrono::milliseconds{500});
  }
  if (mode == "greet" || mode == "outlast" || mode == "linger") {
    return 0;
  }
  if (mode == "excuse") {
    home.barrier();
    if (home.rank() != 1) {
      home.barrier();
      home.recovered(1);
    }
    return home.rank() == 1 ? 4 : 0;
  }
  if (home.rank() == 1 && mode == "throw") {
    throw std::runtime_error{"the first cause"};
  }
  if (home.rank() == 1 && mode != "wait" && mode != "hear") {
    std::ignore = raise(SIGKILL);
  }
  if (mode == "throw") {
    home.barrier();
    throw std::runtime_error{"a consequence"};
  }
  if (mode == "wait" || mode == "ignore") {
    home.sleep(std::chrono::minutes{5});
  }
  const troupe::loss lost = home.next_loss();
  std::cout << "heard: " << lost.reason << '\n';
  if (mode == "recover") {
    home.recovered(lost.rank);
  }
  if (mode == "supervise" && home.rank() == 0) {
    troupe::call(home, troupe::supervise<idler>(home, "idler", {}, {.ranks = {1}}), idler::nothing{});
  }
  return 0;
}

}  // namespace

int main(int argc, char** argv) {
  try {
    return behave(argc > 1 ? argv[1] : "greet");
  } catch (const std::exception& thrown) {
    std::cerr << thrown.what() << '\n';
    return 3;
  }
}
