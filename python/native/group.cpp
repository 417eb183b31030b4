// Groups. Their calls are made beneath `troupe::group`, so that one under way can hold a strided view, and so
// that an argument which is no array fails the call on all ranks.

#include <troupe/actors/collectives/client/calls.hpp>
#include <troupe/messages/arrays/overlap.hpp>
#include <troupe/python/native/bindings.hpp>
#include <troupe/runtime/loop/environment.hpp>

#include <nanobind/stl/string_view.h>

#include <variant>

namespace troupe::python {
namespace {

using held_group = held<group>;

constexpr std::array<std::string_view, 12> collective_names{
    "barrier", "allreduce", "reduce",     "reduce_scatter", "broadcast",   "scatter",
    "gather",  "allgather", "allgatherv", "all_to_all",     "all_to_allv", "transfer"};

struct group_call {
  collective kind = collective::barrier;
  loan input;
  loan output;
  bool in_place = false;
  bool sending = false;
  reduce_op op = reduce_op::sum;
  int peer = 0;  ///< The root, or the other end of a transfer.
  bool from_anyone = false;
  int tag = 0;
  std::vector<std::int64_t> lengths;
  std::optional<error> refusal;

  [[nodiscard]] bool has_parts() const {
    return kind == collective::allgatherv || kind == collective::all_to_allv;
  }

  [[nodiscard]] request make(const request_maker& maker, const array_view& in, const array_view& out) const {
    switch (kind) {
        // clang-format off
      case collective::barrier: return {};
      case collective::allreduce: return maker.allreduce(in, op);
      case collective::reduce: return maker.reduce(in, peer, op);
      case collective::reduce_scatter: return maker.reduce_scatter(in, out, op);
      case collective::broadcast: return maker.broadcast(in, peer);
      case collective::scatter: return maker.scatter(in, out, peer);
      case collective::gather: return maker.gather(in, out, peer);
      case collective::allgather: return in_place ? maker.allgather(in) : maker.allgather(in, out);
      case collective::allgatherv: return maker.allgatherv(in);
      case collective::all_to_all: return maker.all_to_all(in, out);
      case collective::all_to_allv: return maker.all_to_allv(in, lengths);
      case collective::transfer: break;
        // clang-format on
    }
    return sending ? maker.send(in, peer, tag)
                   : maker.receive(in, from_anyone ? std::nullopt : std::optional{peer}, tag);
  }

  [[nodiscard]] request make_or_refuse(const request_maker& maker, const array_view& in,
                                       const array_view& out) const {
    request made = make(maker, in, out);
    if (has_parts() && output.owner && out.contiguous() && !out.read_only() && !out.on_gpu() &&
        !in.on_gpu() && !overlap(in, out)) {
      made.received = array::adopt(out.reshaped({out.size()}), output.owner);
    }
    if (!refusal) {
      return made;
    }
    return {.call = {.kind = kind, .refused = true},
            .refusal = refusal,
            .partner = made.partner,
            .sending = sending,
            .tag = tag};
  }
};

reduce_op read_op(std::string_view name) {
  const auto* found = std::ranges::find(detail::reduce_op_names, name);
  return found != detail::reduce_op_names.end()
             ? static_cast<reduce_op>(found - detail::reduce_op_names.begin())
             : choice<reduce_op>("op", std::string{name},
                                 {detail::reduce_op_names.begin(), detail::reduce_op_names.end()});
}

/// What a call gives: the parts if the ranks declare lengths, or the sender of a receive from any.
using parts = std::variant<std::monostate, std::pair<loan, std::vector<std::int64_t>>, int>;

parts lend_parts(node& home, const unequal_parts& received) {
  return std::pair{lend(home, received.values), received.offsets};
}

nb::object parts_to_python(const parts& given) {
  if (const auto* received = std::get_if<1>(&given)) {
    return nb::make_tuple(to_python(received->first), received->second);
  }
  return std::holds_alternative<int>(given) ? nb::cast(std::get<int>(given)) : nb::object{nb::none()};
}

/// A call that has been started. Unlike a future, any number of threads may wait for it, and often.
struct started_call {
  std::shared_ptr<node> home;
  std::optional<result<parts>> outcome;  ///< Under the loop lock.
};
using held_call = held<started_call>;

std::shared_ptr<started_call> start(group_client& client, const group_call& call) {
  const auto make = [&](owning_request& own) {
    const array_view& in = own.keep(call.input.view, call.input.owner);
    return call.make_or_refuse(client.make(), in, own.keep(call.output.view, call.output.owner));
  };
  auto started = std::make_shared<started_call>(client.home().share());
  if (call.has_parts()) {
    launch<unequal_parts>(client, make).on_ready([started](const auto& ended) {
      started->outcome = detail::attempt([&] { return lend_parts(*started->home, ended.value()); });
    });
  } else if (call.from_anyone) {
    launch<int>(client, make).on_ready([started](const result<int>& ended) {
      started->outcome = detail::attempt([&] { return parts{ended.value()}; });
    });
  } else {
    launch(client, make).on_ready([started](const result<void>& ended) {
      started->outcome = ended ? result<parts>{parts{}} : ended.failure();
    });
  }
  return started;
}

parts carry_out(group_client& client, const group_call& call) {
  request made = call.make_or_refuse(client.make(), call.input.view, call.output.view);
  if (call.has_parts()) {
    return lend_parts(client.home(), finish<unequal_parts>(client, std::move(made)));
  }
  const int partner = finish<int>(client, std::move(made));
  return call.from_anyone ? parts{partner} : parts{};
}

nb::object call_group(const held_group& self, std::string_view name, nb::handle input, nb::handle output,
                      std::string_view op, int peer, int tag, std::vector<std::int64_t> lengths,
                      bool returns_early) {
  const auto* known = std::ranges::find(collective_names, name);  // Else it is a transfer.
  group_call call{.kind = known != collective_names.end()
                              ? static_cast<collective>(known - collective_names.begin())
                              : collective::transfer,
                  .in_place = output.is_none(),
                  .sending = name == "send",
                  .peer = peer,
                  .from_anyone = name == "receive_any",
                  .tag = tag,
                  .lengths = std::move(lengths)};
  try {
    call.op = read_op(op);
    if (input.is_none() && call.kind != collective::barrier && call.kind != collective::scatter) {
      refuse("None is no array");
    }
    call.input = borrow(input);
    call.output = borrow(output);
  } catch (const error& failure) {
    call.refusal = failure;
  }
  // The loans go inside the call, so that Python has its arrays back when that returns.
  if (returns_early) {
    return nb::cast(held_call{
        self.use([&](group& own) { return start(group_client::of(own), std::exchange(call, {})); })});
  }
  return parts_to_python(
      self.use([&](group& own) { return carry_out(group_client::of(own), std::exchange(call, {})); }));
}

bool wait_for_call(const held_call& self, std::optional<double> seconds) {
  return self.use([seconds](started_call& call) {
    const node_lock lock{*call.home};
    return wait_for(*call.home, to_duration(seconds), [&] { return call.outcome.has_value(); });
  });
}

held_group form(const held_node& home, std::vector<int> ranks, std::string name,
                std::optional<double> seconds, std::optional<int> position) {
  const group_options options{std::move(ranks), std::move(name), to_duration(seconds), position};
  return held_group{home.use([&](node& own) { return std::make_shared<group>(own, options); })};
}

}  // namespace

void bind_group(nb::module_& module) {
  using nb::arg;
  module.def("form_group", form, arg(), arg(), arg(), arg().none(), arg().none());
  nb::class_<held_call>(module, "Call")
      .def("wait", wait_for_call, arg().none())
      .def("result", [](const held_call& self) {
        return parts_to_python(
            self.use([](const started_call& call) { return call.outcome.value().value(); }));
      });
  nb::class_<held_group>(module, "Group")
      .def("place",
           [](const held_group& self) {
             return self.use(
                 [](group& own) { return std::tuple{own.rank(), own.members(), own.generation()}; });
           })
      .def("call", call_group, arg(), arg().none(), arg().none(), arg(), arg(), arg(), arg(), arg())
      .def("shrink",
           [](const held_group& self) {
             return held_group{self.use([](group& own) { return std::make_shared<group>(own.shrink()); })};
           })
      .def("allocate",
           [](const held_group& self, const std::string& type, const extents& shape) {
             return to_python(self.use([&](group& own) {
               return lend(group_client::of(own).home(), own.allocate({parse_element_type(type), shape}));
             }));
           })
      .def("close", &held_group::close);
}

}  // namespace troupe::python
