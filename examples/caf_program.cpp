// A program of plain CAF actors that keeps its weights on Troupe's shards. Each worker wants them at its own
// rank + 1, so they end at the mean.
//
//     troupe run -n 3 -- build/bin/caf_program

#include <troupe/actors/parameters/parameter_client.hpp>
#include <troupe/runtime/directory.hpp>

#include <caf/all.hpp>
#include <google/protobuf/wrappers.pb.h>

#include <iomanip>
#include <iostream>

namespace {

using Result = google::protobuf::FloatValue;
using collector = troupe::actor<troupe::takes<Result, Result>>;
using step_atom = caf::atom_constant<caf::atom("step")>;

/// Answers once it has heard from all workers.
collector::behavior_type collect(collector::pointer self, std::size_t workers) {
  auto waiting = std::make_shared<std::vector<caf::response_promise>>();
  return {[=](const troupe::message<Result>& result) {
    auto promise = self->make_response_promise<troupe::message<Result>>();
    waiting->push_back(promise);
    if (waiting->size() == workers) {
      std::ranges::for_each(*waiting, [&](caf::response_promise& each) { each.deliver(result); });
    }
    return promise;
  }};
}

caf::behavior work(caf::event_based_actor* self, troupe::parameter_client* shards, float goal,
                   const collector& results) {
  return {[=](step_atom, float weight, std::int64_t version) {
    if (version == 200) {
      troupe::message<Result> result;
      result.body.set_value(weight);
      self->request(results, caf::infinite, result).then([=](const troupe::message<Result>&) {
        self->quit();
      });
      return;
    }
    // A future's outcome reaches a CAF actor as a message.
    shards->push_pull_async({{"w", std::vector{weight - goal}}}, {"w"})
        .on_ready([me = caf::actor_cast<caf::actor>(self)](troupe::result<troupe::round_trip> trip) {
          if (!trip) {
            caf::anon_send(me, caf::exit_msg{nullptr, troupe::reject(trip.failure())});
            return;
          }
          const troupe::pulled& w = trip.value().parameters.front();
          caf::anon_send(me, step_atom::value, w.values.values<float>()[0], w.version);
        });
  }};
}

}  // namespace

int main() {
  auto node = troupe::node::join();
  troupe::serve_parameters_async(node);
  troupe::parameter_client shards{node};
  if (shards.begin_init()) {
    shards.init("w", std::vector{0.0F}, troupe::optimizer_options{.rate = 0.1});
    shards.finish_init();
  }

  caf::actor_system& system = node.actor_system();
  if (node.rank() == 0) {
    troupe::give_name(node, system.spawn(collect, static_cast<std::size_t>(node.size())), "results");
  }
  const caf::actor worker = system.spawn(work, &shards, static_cast<float>(node.rank() + 1),
                                         troupe::find<collector>(node, "results"));
  const troupe::promise<> ended{node};
  worker->attach_functor([ended](const caf::error& reason) {
    ended.complete(reason ? troupe::from_caf(reason) : troupe::result<void>{});
  });
  caf::anon_send(worker, step_atom::value, 0.0F, std::int64_t{0});
  ended.get_future().get();

  std::cout << "w[0] = " << std::fixed << std::setprecision(3)
            << shards.pull({"w"}).front().values.values<float>()[0] << '\n';
  node.barrier();
}
