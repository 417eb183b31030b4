#include <troupe/actors/devices/actor/device_actor.hpp>
#include <troupe/actors/devices/actor/operator_list.hpp>
#include <troupe/actors/devices/client/array_copier.hpp>
#include <troupe/actors/devices/device.hpp>
#include <troupe/messages/arrays/array_header.hpp>
#include <troupe/messages/arrays/array_sharing.hpp>
#include <troupe/messages/arrays/overlap.hpp>
#include <troupe/messages/text/fail.hpp>

#include <absl/container/flat_hash_set.h>

#include <algorithm>
#include <numeric>

namespace troupe {
namespace {

using name_set = absl::flat_hash_set<std::string_view>;
using request = message<proto::DeviceWork>;
using outcome = result<message<proto::DeviceDone>>;

constexpr std::uint64_t per_thread_stream = 2;

using session_pointer = std::shared_ptr<const device_session>;

/// Submits work that gives nothing. Its error names the device, and is kept in case nobody looks at it.
future<void> change(const session_pointer& session, const device_name& name, request work) {
  const auto is_seen = std::make_shared<bool>();
  future<void> changed =
      session->submit(std::move(work))
          .then_result([held = std::weak_ptr{session}, name, is_seen](const outcome& done) {
            if (const session_pointer alive = done ? nullptr : held.lock()) {
              const node_lock lock{alive->home()};
              alive->note_failure(done.failure(), is_seen);
            }
            return done ? result<void>{} : done.failure().during(to_string(name));
          });
  changed.flag_when_taken(is_seen);
  return changed;
}

/// Submits `work`, and gives what `pick` takes from the answer, unless an earlier call has failed unseen.
template <class Pick>
auto query(const session_pointer& session, const device_name& name, request work, Pick pick) {
  return session->submit(std::move(work)).then_result([session, name, pick](const outcome& done) {
    const node_lock lock{session->home()};
    return explain_failure([&] { return to_string(name); },
                           [&] {
                             session->check_earlier_calls();
                             return pick(done.value());
                           });
  });
}

using operator_pointers = std::span<const operator_descriptor* const>;

std::vector<const operator_descriptor*> pointers_to(std::span<const operator_descriptor> operators) {
  std::vector<const operator_descriptor*> all(operators.size());
  std::iota(all.begin(), all.end(), operators.data());
  return all;
}

request work_of(operator_pointers operators) {
  request work;
  add_operators(work.body, operators);
  return work;
}

name_set outputs_of(operator_pointers operators) {
  name_set names;
  for (const operator_descriptor* descriptor : operators) {
    names.insert(descriptor->outputs().begin(), descriptor->outputs().end());
  }
  return names;
}

/// In the order of their addresses, a binding need only be compared with those that start before it ends.
void check_apart(std::span<const binding> bindings, const name_set& written) {
  std::vector<const binding*> sorted;
  for (const binding& entry : bindings) {
    if (entry.memory.contiguous() && entry.memory.size() > 0) {
      sorted.push_back(&entry);
    }
  }
  std::ranges::stable_sort(sorted, {}, [](const binding* entry) { return entry->memory.data(); });
  for (auto one = sorted.begin(); one != sorted.end(); ++one) {
    for (auto other = one + 1; other != sorted.end() && overlap((*one)->memory, (*other)->memory); ++other) {
      for (const auto& [target, rest] : {std::pair{*one, *other}, {*other, *one}}) {
        if (written.contains(target->name)) {
          refuse("the memory bound to '{}' is written, and overlaps that of '{}'", target->name, rest->name);
        }
      }
    }
  }
}

}  // namespace

future<void> device::allocate_async(const std::string& name, const array_spec& spec) const {
  return future_from([&] {
    request work;
    proto::DeviceWork::Allocation& allocation = *work.body.add_allocate();
    allocation.set_name(name);
    write_spec(spec, *allocation.mutable_spec());
    return change(session_, info_.name, std::move(work));
  });
}

future<void> device::write_async(const std::string& name, const array_view& value) const {
  return future_from([&] {
    request work{{}, {array_copier{session_->home()}.copy_of(value)}};
    work.body.add_write(name);
    return change(session_, info_.name, std::move(work));
  });
}

void device::read(const std::string& name, const array_view& target) const {
  array_copier{session_->home()}.copy(read(name), target);
}

future<array> device::read_async(const std::string& name) const {
  request work;
  work.body.add_read(name);
  return query(session_, info_.name, std::move(work),
               [](const message<proto::DeviceDone>& done) { return array_sharing::thaw(done.arrays.at(0)); });
}

future<void> device::release_async(const std::string& name) const {
  request work;
  work.body.add_release(name);
  return change(session_, info_.name, std::move(work));
}

future<void> device::run_async(std::span<const operator_descriptor> operators) const {
  return future_from([&] { return change(session_, info_.name, work_of(pointers_to(operators))); });
}

future<std::int64_t> device::sync_async() const {
  return query(session_, info_.name, {},
               [](const message<proto::DeviceDone>& done) { return done.body.bytes_in_use(); });
}

void device::run(std::span<const operator_descriptor> operators, std::span<const binding> bindings) const {
  run_each(pointers_to(operators), bindings);
}

void device::run_each(operator_pointers operators, std::span<const binding> bindings) const {
  // The caller's memory is lent below, so this call must not return before the device has done with it.
  detail::check_may_block().value();
  const time_limit limit = session_->is_local() ? no_time_limit : time_limit::usual;

  const name_set written = bindings.empty() ? name_set{} : outputs_of(operators);
  check_apart(bindings, written);
  request work = work_of(operators);
  std::vector<const array_view*> returned;
  const array_copier carrier{session_->home()};
  for (const auto& [name, memory] : bindings) {
    proto::DeviceWork::Binding& entry = *work.body.add_bind();
    entry.set_name(name);
    const bool reachable =
        !memory.on_gpu() || (info_.name.type == "GPU" && carrier.place_of(memory) == info_.name.id);
    if (session_->is_local() && memory.contiguous() && reachable) {
      if (memory.stream() == per_thread_stream) {
        carrier.wait_for(memory);  // On the actor's thread that number would mean another stream.
      }
      work.arrays.push_back(array_sharing::lend(array::adopt(memory, nullptr)));
      continue;
    }
    work.arrays.push_back(carrier.copy_of(memory));
    if (!memory.read_only() && written.contains(name)) {
      entry.set_returned(true);
      returned.push_back(&memory);
    }
  }
  const outcome done = session_->submit(std::move(work), limit).get_result();
  if (!done) {
    throw done.failure().during(to_string(info_.name));
  }
  for (std::size_t i = 0; i < returned.size(); ++i) {
    carrier.copy(done.value().arrays.at(i), *returned[i]);
  }
}

}  // namespace troupe
