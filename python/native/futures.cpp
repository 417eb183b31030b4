#include <troupe/python/native/bindings.hpp>
#include <troupe/python/native/futures.hpp>
#include <troupe/runtime/loop/environment.hpp>

#include <sys/eventfd.h>

namespace troupe::python {
namespace {

/// The others come of a loss or of leaving, which are reported by themselves.
constexpr std::array logged_codes{errc::exception, errc::invalid_argument, errc::timed_out};

void log_if_failed(const node& home, const result<payloads>& outcome) {
  std::string cause;
  if (outcome && !outcome.value().empty()) {
    cause = outcome.value().front().raised;
  } else if (!outcome && std::ranges::count(logged_codes, outcome.failure().code()) > 0) {
    cause = outcome.failure().what();
  }
  if (!cause.empty()) {
    home.log(log_level::warning, "nobody has asked for the outcome of a call: " + cause, "calls");
  }
}

}  // namespace

callback_queue::callback_queue()
    : file_{checked(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "making an eventfd")},
      wake_{[this] { eventfd_write(file_.get(), 1); }} {}

void callback_queue::add(std::shared_ptr<const void> kept_callback) {
  std::unique_lock lock{mutex_};
  callbacks_.push_back(std::move(kept_callback));
  if (callbacks_.size() == 1) {
    lock.unlock();
    wake_();
  }
}

void callback_queue::run() {
  if (eventfd_t count = 0; file_) {
    eventfd_read(file_.get(), &count);
  }
  std::unique_lock lock{mutex_};
  const auto due = std::exchange(callbacks_, {});
  lock.unlock();
  for (const std::shared_ptr<const void>& callback : due) {
    kept_object(callback)();
  }
}

pending::~pending() {
  if (!is_taken_) {
    future_.leave_to([home = home_](const result<payloads>& outcome) { log_if_failed(*home, outcome); });
  }
}

bool pending::wait(std::optional<duration> limit) {
  if (!limit) {
    future_.wait();
  }
  const node_lock lock{*home_};
  return wait_for(*home_, limit, [this] { return future_.poll(); });
}

void pending::on_ready(std::function<void()> listener) {
  const node_lock lock{*home_};
  future_.on_ready(std::move(listener));
}

nb::list pending::take() {
  is_taken_ = true;
  nb::list all;
  for (payload& part : future_.outcome().value()) {
    all.append(to_python(std::move(part)));
  }
  return all;
}

void bind_futures(nb::module_& module) {
  using held_queue = std::shared_ptr<callback_queue>;
  nb::class_<held_queue>(module, "CallbackQueue")
      .def("__init__", [](held_queue* self) { new (self) held_queue{std::make_shared<callback_queue>()}; })
      .def("fileno", [](const held_queue& self) { return self->file(); })
      .def("run", [](const held_queue& self) { self->run(); });
  nb::class_<held_future>(module, "Future")
      .def(
          "wait",
          [](const held_future& self, std::optional<double> seconds) {
            return self.use([limit = to_duration(seconds)](pending& own) { return own.wait(limit); });
          },
          nb::arg().none())
      .def("take", [](const held_future& self) { return self.with_gil().take(); })
      .def("notify", [](const held_future& self, const held_queue& queue, nb::object callback) {
        self.use([queue, kept = keep(std::move(callback))](pending& own) {
          own.on_ready([queue, kept] { queue->add(kept); });
        });
      });
}

}  // namespace troupe::python
