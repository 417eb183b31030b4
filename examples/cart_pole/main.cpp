// Custom actors on several nodes. Any rank but 0 may be killed: its rollout worker starts again on rank 0.
//
//     troupe run -n 3 -- build/bin/cart_pole

#include "actors.hpp"

#include <unistd.h>

#include <iostream>

namespace cart_pole {
namespace {

void lead(troupe::node& node) {
  const buffer_actor buffer = troupe::spawn<replay_buffer>(node);
  troupe::give_name(node, buffer, "buffer");
  const auto brain = troupe::spawn<learner>(node, buffer);

  std::vector<rollout_worker::interface> workers;
  for (int rank = node.size() > 1 ? 1 : 0; rank < node.size(); ++rank) {
    workers.push_back(
        troupe::supervise<rollout_worker>(node, "rollout " + std::to_string(rank), {}, {.ranks = {rank}}));
  }
  const Solved solved = troupe::call(node, brain, message<Train>{}).body;
  std::cout << "solved: the pole stays up for " << solved.mean_steps() << " of " << max_steps << " steps\n";
  for (const auto& worker : workers) {
    troupe::stop(node, worker);
  }
}

}  // namespace
}  // namespace cart_pole

int main() try {
  auto node = troupe::node::join();
  troupe::offer<cart_pole::rollout_worker>(node);
  std::cout << "pid " << getpid() << '\n' << std::flush;
  if (node.rank() == 0) {
    cart_pole::lead(node);
  }
  node.barrier();
} catch (const std::exception& failure) {
  std::cerr << failure.what() << '\n';
  return 1;
}
