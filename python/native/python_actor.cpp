// The C++ actor beneath a `troupe.Actor`. It has a thread of its own, on which it hands each message to the
// `Host` of python/troupe/_host.py.

#include <troupe/messages/schemas/wire.pb.h>
#include <troupe/python/native/bindings.hpp>
#include <troupe/python/native/busy_actors.hpp>
#include <troupe/python/native/calls.pb.h>
#include <troupe/python/native/handles.hpp>
#include <troupe/runtime/loop/environment.hpp>
#include <troupe/runtime/node/untyped.hpp>
#include <troupe/runtime/supervision.hpp>

namespace troupe::python {
namespace {

/// A call that Python has yet to answer.
struct open_call {
  std::shared_ptr<node> home;
  detail::open_call call;
  std::uint64_t caller;

  void answer(caf::message content) const {
    const node_lock lock{*home};
    call.answer(std::move(content));
  }
};

using held_open_call = held<open_call>;

/// What the `Host` has of its actor. It may outlive that.
class actor_link : public std::enable_shared_from_this<actor_link> {
public:
  explicit actor_link(actor_context& self)
      : home{self.node().share()},
        place{self.place()},
        address{detail::to_bytes(detail::address_of(self, detail::own_handle(self, {}), {}))},
        self_{&self},
        post_{self.mailbox()} {}

  void start(payload value, bool is_supervised) {
    callbacks = std::make_shared<callback_queue>([post = post_, self = weak_from_this()] {
      post([self] { self.lock()->with_host([](nb::handle host) { host.attr("wake")(); }); });
    });
    post_([self = shared_from_this(), is_supervised, value = std::make_shared<payload>(std::move(value))] {
      self->with_host([&](nb::handle /*none*/) {
        const nb::object host = nb::module_::import_("troupe._host").attr("Host")(held<actor_link>{self});
        self->host_ = keep(host);
        host.attr("start")(to_python(std::move(*value)), is_supervised);
      });
    });
  }

  /// A node that has lost its threads runs the actor's last turns with the loop lock, and so without Python.
  template <class Work>
  void with_host(const Work& work) {
    if (environment::held() != nullptr) {
      throw untyped::node_has_left();
    }
    in_python([&] {
      const busy_actor busy{*home};
      work(kept_object(host_));
    });
  }

  void end() {
    if (const auto host = std::exchange(host_, nullptr); host && environment::held() == nullptr) {
      const result<void> ended =
          detail::attempt([&] { in_python([&] { kept_object(host).attr("end")(); }); });
      if (!ended && !environment_of(*home).halted()) {
        home->log(log_level::warning, ended.failure().what());
      }
    }
  }

  /// Without the GIL, on any thread.
  void inside(std::function<void(actor_context&)> work) const {
    if (detail::running_actor() == self_) {
      work(*self_);
    } else {
      post_([self = self_, work = std::move(work)] { work(*self); });
    }
  }

  /// Replaces the last such timer.
  void wake_after(duration delay) {
    inside([this, delay](actor_context& self) {
      cancel_timer_();
      cancel_timer_ = self.after(delay, [this] { with_host([](nb::handle host) { host.attr("wake")(); }); });
    });
  }

  void stop_timer() { cancel_timer_(); }

  std::shared_ptr<node> home;
  actor_place place;
  std::string address;
  std::shared_ptr<callback_queue> callbacks;

private:
  actor_context* self_;
  std::function<void(actor_context::task)> post_;
  std::function<void()> cancel_timer_ = [] {};
  std::shared_ptr<const void> host_;
};

class python_actor {
public:
  using interface = actor<takes<Call, Reply>, takes<proto::Foreign, proto::Foreign>>;

  python_actor(actor_context& self, payload value, bool is_supervised)
      : self_{self}, link_{std::make_shared<actor_link>(self)} {
    link_->start(std::move(value), is_supervised);
  }

  interface::behavior_type make_behavior() {
    return {[this](message<Call>& in) {
              pass_on(in.body.method(), in.body.caller(),
                      {{}, std::move(*in.body.mutable_pickle()), std::move(in.arrays), {}});
              return later<Reply>;
            },
            [this](message<proto::Foreign>& in) {
              pass_on({}, 0, {in.body.type(), std::move(*in.body.mutable_body()), std::move(in.arrays), {}});
              return later<proto::Foreign>;
            }};
  }

  void end() { link_->end(); }

private:
  void pass_on(const std::string& method, std::uint64_t caller, payload request) {
    const auto call = std::make_shared<open_call>(link_->home, detail::open_call{self_}, caller);
    link_->with_host([&](nb::handle host) {
      host.attr("take")(held_open_call{call}, method, to_python(std::move(request)));
    });
  }

  actor_context& self_;
  std::shared_ptr<actor_link> link_;
};

detail::any_actor start_actor(node& home, std::string_view arguments, std::vector<array> arrays,
                              std::optional<actor_place> place) {
  Start start;
  if (!start.ParseFromArray(arguments.data(), static_cast<int>(arguments.size()))) {
    refuse("the arguments are not those of a Python actor");
  }
  const auto make = [&](actor_context& self) {
    detail::actor_parts parts = detail::make_parts<python_actor>(
        self, payload{{}, start.pickle(), std::move(arrays), {}}, start.is_supervised());
    parts.last_words = [state = static_cast<python_actor*>(parts.state.get())] { state->end(); };
    return parts;
  };
  return detail::spawn(home,
                       {start.name(), python_codecs(), make, true, std::move(place), idle_thread::serves});
}

void bind_open_call(nb::module_& module) {
  nb::class_<held_open_call>(module, "OpenCall")
      .def("reply",
           [](const held_open_call& self, const nb::bytes& pickle, const nb::list& arrays,
              const nb::bytes& raised) {
             message<Reply> reply;
             reply.body.set_raised(raised.c_str(), raised.size());
             self.use([&reply, value = outgoing{pickle, arrays}](const open_call& own) {
               reply.body.set_pickle(value.data);
               reply.arrays = value.copy_arrays(*own.home, own.caller);
               own.answer(caf::make_message(std::move(reply)));
             });
           })
      .def("reply_with_message",
           [](const held_open_call& self, const std::string& type, const nb::bytes& data,
              const nb::list& arrays) {
             self.use([&type, value = outgoing{data, arrays}](const open_call& own) {
               message<proto::Foreign> reply{{}, value.copy_arrays(*own.home)};
               reply.body.set_type(type);
               reply.body.set_body(value.data);
               own.answer(type.empty() ? caf::message{} : caf::make_message(std::move(reply)));
             });
           })
      .def("fail",
           [](const held_open_call& self, const nb::bytes& text, int code) {
             self.use([failure = error{static_cast<errc>(code), {text.c_str(), text.size()}}](
                          const open_call& own) { own.answer(caf::make_message(reject(failure))); });
           })
      .def("close", &held_open_call::close);
}

}  // namespace

void offer_python_actors(node& home) {
  untyped::learn(home, python_codecs());
  detail::offer(home, python_actor_type, typeid(python_actor), start_actor);
}

void bind_python_actor(nb::module_& module) {
  using held_link = held<actor_link>;
  bind_open_call(module);
  nb::class_<held_link>(module, "ActorLink")
      .def("node", [](const held_link& self) { return held_node{self.with_gil().home}; })
      .def("callbacks", [](const held_link& self) { return self.with_gil().callbacks; })
      .def("place",
           [](const held_link& self) {
             const actor_link& own = self.with_gil();
             return nb::make_tuple(own.place.index, own.place.ranks, own.place.group,
                                   nb::bytes{own.address.data(), own.address.size()});
           })
      .def(
          "wake_after",
          [](const held_link& self, std::optional<double> seconds) {
            self.use([delay = to_duration(seconds)](actor_link& own) {
              delay ? own.wake_after(*delay) : own.stop_timer();
            });
          },
          nb::arg().none())
      .def(
          "wake",
          [](const held_link& self, nb::object callback) {
            self.use([kept = keep(std::move(callback))](const actor_link& own) { own.callbacks->add(kept); });
          })
      .def("offload",
           [](const held_link& self, nb::object work) {
             self.use([kept = keep(std::move(work))](const actor_link& own) {
               std::ignore = own.home->offload([kept] { in_python([&] { kept_object(kept)(); }); });
             });
           })
      .def("quit", [](const held_link& self, const nb::bytes& cause) {
        const result<void> outcome =
            cause.size() > 0 ? error{errc::exception, {cause.c_str(), cause.size()}} : result<void>{};
        self.use(
            [&](const actor_link& own) { own.inside([outcome](actor_context& in) { in.quit(outcome); }); });
      });
}

}  // namespace troupe::python
