#include <troupe/actors/devices/actor/device_actor.hpp>
#include <troupe/actors/devices/client/gpu_reducer.hpp>
#include <troupe/kernels/cpu/simd.hpp>
#include <troupe/messages/arrays/array_sharing.hpp>

#include <algorithm>

namespace troupe {
namespace {

message<proto::DeviceWork> describe_reduction(const gpu_reduction& reduction) {
  static const operator_registry operators = operator_registry::built_in();
  message<proto::DeviceWork> work;
  const auto bind = [&](const array& memory) {
    work.arrays.push_back(array_sharing::lend(memory));
    work.body.add_bind()->set_name(std::to_string(work.arrays.size()));
    return work.body.bind().rbegin()->name();
  };
  const auto cast = [&](const std::string& from, std::string to, element_type type) {
    *work.body.add_operators() =
        operators.describe("cast", {{"X", from}, {"Out", to}, {"to", to_string(type)}});
    return to;
  };

  // With a partial result on either side, 16-bit terms are widened first, as the kernel itself would.
  const auto is_partial = [&](const array& memory) { return memory.type() != reduction.type; };
  const element_type type =
      std::ranges::any_of(reduction.terms, is_partial) || std::ranges::any_of(reduction.outputs, is_partial)
          ? cpu::partial_type(reduction.type)
          : reduction.type;
  std::vector<std::string> terms;
  terms.reserve(reduction.terms.size());
  for (const array& term : reduction.terms) {
    terms.push_back(term.type() == type ? bind(term)
                                        : cast(bind(term), fmt::format("term {}", terms.size()), type));
  }
  const bool is_direct = reduction.outputs.front().type() == type;
  const std::string total = is_direct ? bind(reduction.outputs.front()) : "total";
  *work.body.add_operators() = operators.describe(
      "reduce", {{"X", terms},
                 {"Out", total},
                 {"op", detail::reduce_op_names.at(static_cast<std::size_t>(reduction.op))},
                 {"positions", reduction.positions},
                 {"divisor", reduction.divisor}});
  for (const array& output : std::span{reduction.outputs}.subspan(is_direct ? 1 : 0)) {
    cast(total, bind(output), output.type());
  }
  return work;
}

}  // namespace

void gpu_reducer::start(const gpu_reduction& work, std::function<void(const result<void>&)> on_end) {
  const node_lock lock{carrier_.home()};
  const device_session& session =
      device_session::of(device_ ? *device_ : device_.emplace(carrier_.open(gpu_)));
  auto submitted = session.submit(describe_reduction(work), no_time_limit);
  ++backlog_->running;
  submitted.on_ready([all = backlog_, gpu = gpu_, on_end = std::move(on_end)](const auto& done) {
    const result<void> outcome = done ? result<void>{} : done.failure().during(fmt::format("GPU {}", gpu));
    all->outcome = all->outcome ? outcome : all->outcome;
    if (--all->running == 0 && all->waiting) {
      std::exchange(all->waiting, std::nullopt)->complete(std::exchange(all->outcome, {}));
    }
    if (on_end) {
      on_end(outcome);
    }
  });
}

future<void> gpu_reducer::idle() const {
  const node_lock lock{carrier_.home()};
  if (backlog_->running == 0) {
    return ready_future<void>(std::exchange(backlog_->outcome, {}));
  }
  return backlog_->waiting.emplace(carrier_.home()).get_future();
}

}  // namespace troupe
