// The smallest actor: troupe run -n 3 -- build/bin/counter

#include <troupe/runtime/directory.hpp>

#include <counter/messages.pb.h>

#include <iostream>

namespace {

using counter_actor = troupe::actor<troupe::takes<Add, Total>>;  // Takes an Add, and answers with a Total.

struct counter {
  using interface = counter_actor;

  explicit counter(troupe::actor_context& /*self*/) {}

  interface::behavior_type make_behavior() {
    return {[this](const troupe::message<Add>& add) {
      total.body.set_value(total.body.value() + add.body.amount());
      return total;
    }};
  }

  troupe::message<Total> total;
};

}  // namespace

int main() {
  auto node = troupe::node::join();
  if (node.rank() == 0) {
    troupe::give_name(node, troupe::spawn<counter>(node), "counter");
  }
  troupe::message<Add> add;
  add.body.set_amount(10);
  const auto reply = troupe::call(node, troupe::find<counter_actor>(node, "counter"), add);
  std::cout << "the total is " << reply.body.value() << '\n';
  node.barrier();  // The counter ends with rank 0, so stay until every rank has called it.
}
