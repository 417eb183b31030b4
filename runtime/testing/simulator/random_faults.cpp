#include <troupe/messages/text/fail.hpp>
#include <troupe/runtime/testing/simulator/random_faults.hpp>

namespace troupe::testing {

void plan_faults(cluster& target, world& chance, const cluster_options& options, const bool& spares_rank_0) {
  const random_faults& faults = options.faults;
  if (faults.from < duration{} || faults.until < faults.from || faults.longest < duration{}) {
    refuse("random faults need 0 <= from <= until, and 0 <= longest");
  }
  struct strike {
    int rank;
    int other;  // Another rank, if there is one.
    duration length;
  };
  const auto plan = [&](int count, const std::function<void(const strike&)>& fault) {
    for (int i = 0; i < count; ++i) {
      const auto rank = static_cast<int>(chance.random_below(options.nodes));
      const auto distance = static_cast<int>(1 + chance.random_below(std::max(options.nodes - 1, 1)));
      const strike chosen{rank, (rank + distance) % options.nodes, chance.random_up_to(faults.longest)};
      target.at(faults.from + chance.random_up_to(faults.until - faults.from),
                [fault, chosen] { fault(chosen); });
    }
  };
  plan(faults.delays,
       [&target](const strike& at) { target.delay(at.rank, at.other, at.length / 4, at.length); });
  plan(faults.partitions, [&target, &chance](const strike& at) {
    target.partition(chance.random_below(2) == 0 ? std::vector{at.rank} : std::vector{at.rank, at.other},
                     at.length);
  });
  plan(faults.freezes, [&target](const strike& at) { target.freeze(at.rank, at.length); });
  plan(faults.broken_links, [&target](const strike& at) { target.break_link(at.rank, at.other); });
  const auto mortal = [&spares_rank_0](const strike& at) {
    return spares_rank_0 && at.rank == 0 ? at.other : at.rank;
  };
  plan(faults.crashes, [&target, mortal](const strike& at) { target.crash(mortal(at)); });
  plan(faults.restarts, [&target, mortal](const strike& at) {
    target.crash(mortal(at));
    target.at(target.elapsed() + at.length, [&target, rank = mortal(at)] { target.restart(rank); });
  });
  plan(faults.terminations, [&target, mortal](const strike& at) { target.terminate(mortal(at)); });
  plan(faults.failed_writes, [&target](const strike& at) { target.fail_writes(at.rank); });
}

}  // namespace troupe::testing
