// Calling actors from Python, and publishing values.

#include <troupe/messages/schemas/wire.pb.h>
#include <troupe/python/native/bindings.hpp>
#include <troupe/python/native/calls.pb.h>
#include <troupe/python/native/handles.hpp>
#include <troupe/runtime/latest.hpp>
#include <troupe/runtime/node/untyped.hpp>

#include <map>

namespace troupe::python {
namespace {

const node_local<std::map<std::pair<const std::type_info*, std::string>, detail::message_codec>> named_codecs;

/// Errors and lists of waits name a call by its codec. This one has the name of the method or the message.
template <class Body>
const detail::message_codec& codec_named(node& home, const std::string& name) {
  const node_lock lock{home};
  const auto [entry, is_new] =
      named_codecs.on(home).try_emplace({&typeid(Body), name}, detail::codec_of<Body>());
  if (is_new) {
    entry->second.name = name;
    entry->second.is_built_in = false;
  }
  return entry->second;
}

payload read_reply(node& home, caf::message reply) {
  if (reply.match_elements<message<Reply>>()) {
    auto& [body, arrays] = reply.get_mutable_as<message<Reply>>(0);
    return {{}, std::move(*body.mutable_pickle()), std::move(arrays), std::move(*body.mutable_raised())};
  }
  if (reply.match_elements<message<proto::Foreign>>()) {
    auto& [body, arrays] = reply.get_mutable_as<message<proto::Foreign>>(0);
    return {body.type(), std::move(*body.mutable_body()), std::move(arrays), {}};
  }
  const detail::open_message known = untyped::open(home, reply);
  if (known.body == nullptr) {
    return {};
  }
  return {known.body->GetTypeName(),
          detail::to_bytes(*known.body),
          {known.arrays.begin(), known.arrays.end()},
          {}};
}

template <class Body>
future<payloads> start_call(const actor_handle& handle, const std::string& name, Body body,
                            const outgoing& value) {
  node& home = handle.home();
  message<Body> request{std::move(body)};
  if (!value.arrays.empty()) {
    request.arrays = value.copy_arrays(home, handle.receiver());
  }
  return detail::call(home, handle.actor(), caf::make_message(std::move(request)),
                      {&codec_named<Body>(home, name), nullptr}, time_limit::usual)
      .then([&home](caf::message reply) {
        payloads one;
        one.push_back(read_reply(home, std::move(reply)));
        return one;
      });
}

future<payloads> call_method(const actor_handle& handle, const std::string& method, const outgoing& value) {
  Call body;
  body.set_method(method);
  body.set_pickle(value.data);
  body.set_caller(handle.home().id());
  return start_call(handle, method, std::move(body), value);
}

template <class Start>
held_future start_calling(const held_handle& handle, const Start& start) {
  return held_future{handle.use([&](const actor_handle& own) {
    return std::make_shared<pending>(own.home(), future_from([&] { return start(own); }));
  })};
}

/// All replies in order, or only the first that is an exception, as soon as there is one.
future<payloads> join_replies(std::vector<future<payloads>> calls) {
  const auto raised = std::make_shared<payloads>();
  for (future<payloads>& call : calls) {
    call = call.then([raised](payloads reply) {
      if (!reply.front().raised.empty()) {
        *raised = std::move(reply);
        fail(errc::exception, "a member has raised an exception");
      }
      return reply;
    });
  }
  return when_all(std::move(calls)).then_result([raised](result<std::vector<payloads>> replies) {
    payloads all = std::move(*raised);
    if (all.empty()) {
      std::ranges::for_each(replies.value(),
                            [&](payloads& reply) { all.push_back(std::move(reply.front())); });
    }
    return all;
  });
}

held_future call_all(const held_node& home, const nb::list& members, const std::string& method,
                     const nb::bytes& pickle, const nb::list& arrays) {
  const outgoing value{pickle, arrays};
  const std::vector<const actor_handle*> handles = handles_in(members);
  return start_future(home, [&](node&) {
    std::vector<future<payloads>> calls;
    calls.reserve(handles.size());
    for (const actor_handle* handle : handles) {
      calls.push_back(call_method(*handle, method, value));
    }
    return join_replies(std::move(calls));
  });
}

struct publication {
  std::shared_ptr<node> home;
  std::function<void(detail::published_value)> publish;
};

struct subscription {
  std::shared_ptr<node> home;
  std::function<future<detail::published_value>()> read;
};

void bind_latest(nb::module_& module) {
  nb::class_<held<publication>>(module, "Publisher")
      .def("publish",
           [](const held<publication>& self, const std::string& type, const nb::bytes& data,
              const nb::list& arrays) {
             self.use([&type, value = outgoing{data, arrays}](const publication& own) {
               own.publish({type, value.data, value.copy_arrays(*own.home)});
             });
           })
      .def("close", &held<publication>::close);
  module.def("start_publishing", [](const held_node& home, const std::string& name) {
    return held<publication>{home.use([&](node& own) {
      const promise<> claimed{own};
      auto made = std::make_shared<publication>(
          own.share(), detail::start_publishing(own, name, [claimed](result<void> outcome) {
            claimed.complete(std::move(outcome));
          }));
      claimed.get_future().get();
      return made;
    })};
  });
  nb::class_<held<subscription>>(module, "Subscriber")
      .def("next",
           [](const held<subscription>& self) {
             return held_future{self.use([](const subscription& own) {
               return std::make_shared<pending>(*own.home, own.read().then([](detail::published_value value) {
                 payloads one;
                 one.push_back({std::move(value.type), std::move(value.body), std::move(value.arrays), {}});
                 return one;
               }));
             })};
           })
      .def("close", &held<subscription>::close);
  module.def("start_reading", [](const held_node& home, const std::string& name) {
    return held<subscription>{home.use([&](node& own) {
      return std::make_shared<subscription>(own.share(), detail::start_reading(own, name));
    })};
  });
}

}  // namespace

void bind_calls(nb::module_& module) {
  module.def("call", [](const held_handle& handle, const std::string& method, const nb::bytes& pickle,
                        const nb::list& arrays) {
    const outgoing value{pickle, arrays};
    return start_calling(handle, [&](const actor_handle& own) { return call_method(own, method, value); });
  });
  module.def("call_with_message", [](const held_handle& handle, const std::string& type,
                                     const nb::bytes& data, const nb::list& arrays) {
    const outgoing value{data, arrays};
    proto::Foreign body;
    body.set_type(type);
    body.set_body(value.data);
    return start_calling(handle, [&](const actor_handle& own) { return start_call(own, type, body, value); });
  });
  module.def("call_all", call_all);
  bind_latest(module);
}

}  // namespace troupe::python
