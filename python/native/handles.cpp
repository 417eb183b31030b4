// Handles, and what a node does with them.

#include <troupe/messages/schemas/wire.pb.h>
#include <troupe/python/native/bindings.hpp>
#include <troupe/python/native/calls.pb.h>
#include <troupe/python/native/handles.hpp>
#include <troupe/runtime/actor_group.hpp>
#include <troupe/runtime/node/untyped.hpp>

#include <unordered_map>

namespace troupe::python {
namespace {

const node_local<std::unordered_map<const actor_handle*, detail::any_actor>> actors_by_handle;

std::string address_bytes(node& home, const detail::any_actor& actor) {
  return detail::to_bytes(detail::address_of(home, actor, {}));
}

held_handle handle_at(const held_node& home, const nb::bytes& bytes) {
  proto::ActorAddress address;
  if (!address.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()))) {
    refuse("that is not a troupe.proto.ActorAddress");
  }
  return held_handle{home.use(
      [&](node& own) { return std::make_shared<actor_handle>(own, detail::handle_at(own, address, {})); })};
}

nb::bytes find(const held_node& home, const std::string& name, std::optional<int> rank) {
  const std::string address = home.use([&](node& own) {
    return address_bytes(own, detail::find(own, rank ? detail::node_scoped(name, *rank) : name, rank, {}));
  });
  return nb::bytes{address.data(), address.size()};
}

detail::spawn_request request_for(node& home, const std::string& name, const outgoing& value,
                                  bool is_supervised) {
  Start start;
  start.set_is_supervised(is_supervised);
  start.set_name(name);
  start.set_pickle(value.data);
  return {python_actor_type, {}, detail::to_bytes(start), value.copy_arrays(home), false, std::nullopt};
}

/// Gives their addresses.
held_future spawn(const held_node& home, const std::vector<int>& ranks, const std::string& name,
                  const nb::bytes& pickle, const nb::list& arrays) {
  const outgoing value{pickle, arrays};
  return start_future(home, [&](node& own) {
    return detail::spawn_group(own, ranks, request_for(own, name, value, false))
        .then([kept = own.share()](const std::vector<detail::any_actor>& members) {
          payloads addresses;
          for (const detail::any_actor& member : members) {
            addresses.push_back({.data = address_bytes(*kept, member)});
          }
          return addresses;
        });
  });
}

void supervise(const held_node& home, const std::string& name, std::vector<int> ranks, int max_restarts,
               const std::string& class_name, const nb::bytes& pickle, const nb::list& arrays) {
  const outgoing value{pickle, arrays};
  home.use([&](node& own) {
    actor_context* const parent = detail::running_actor();
    detail::supervise(own, parent != nullptr && parent->node().id() == own.id() ? parent : nullptr, name,
                      request_for(own, class_name, value, true), {std::move(ranks), max_restarts});
  });
}

template <class Start>
held_future start_on(const held_handle& self, const Start& start) {
  return held_future{self.use([&](const actor_handle& own) {
    return std::make_shared<pending>(own.home(), without_payloads(start(own.home(), own.actor())));
  })};
}

}  // namespace

const detail::codec_list& python_codecs() {
  static const detail::codec_list all{&detail::codec_of<Call>(), &detail::codec_of<Reply>(),
                                      &detail::codec_of<proto::Foreign>()};
  return all;
}

actor_handle::actor_handle(node& home, detail::any_actor actor) : home_{home.share()} {
  const node_lock lock{home};
  actors_by_handle.on(home).emplace(this, std::move(actor));
}

actor_handle::~actor_handle() {
  std::ignore = detail::attempt([this] {  // A node that has left holds none.
    const node_lock lock{*home_};
    actors_by_handle.on(*home_).erase(this);
  });
}

detail::any_actor actor_handle::actor() const {
  const node_lock lock{*home_};
  return actors_by_handle.on(*home_).at(this);
}

std::uint64_t actor_handle::receiver() const {
  const node_lock lock{*home_};
  return untyped::host_of(*home_, actor());
}

std::vector<const actor_handle*> handles_in(const nb::list& members) {
  std::vector<const actor_handle*> all;
  for (const nb::handle member : members) {
    all.push_back(&nb::cast<const held_handle&>(member).with_gil());
  }
  return all;
}

void bind_handles(nb::module_& module) {
  using nb::arg;
  module.def("handle_at", handle_at);
  module.def("find", find, arg(), arg(), arg().none());
  module.def("spawn", spawn);
  module.def("supervise", supervise);
  module.def("give_name", [](const held_handle& self, const std::string& name, bool on_node) {
    return start_on(self, [&](node& home, const detail::any_actor& actor) {
      return detail::give_name(home, actor, on_node ? detail::node_scoped(name, home.rank()) : name, {});
    });
  });
  module.def("stop", [](const held_node& home, const nb::list& members) {
    return start_future(home, [all = handles_in(members)](node&) {
      std::vector<future<void>> ends;
      ends.reserve(all.size());
      for (const actor_handle* one : all) {
        ends.push_back(one->home().has_left() ? ready_future() : detail::stop(one->home(), one->actor()));
      }
      return without_payloads(when_all(std::move(ends)));
    });
  });
  module.def("await_end", [](const held_handle& self) { return start_on(self, detail::await_end); });
  nb::class_<held_handle>(module, "Handle").def("label", [](const held_handle& self) {
    return self.use([](const actor_handle& own) {
      const node_lock lock{own.home()};
      return untyped::label_of(own.home(), own.actor());
    });
  });
}

}  // namespace troupe::python
