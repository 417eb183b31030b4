#include <troupe/actors/collectives/client/calls.hpp>
#include <troupe/actors/collectives/client/group_client.hpp>
#include <troupe/actors/collectives/group.hpp>
#include <troupe/messages/text/fail.hpp>

namespace troupe {
namespace {

template <class Result = void, class Make>
future<Result> launch(const group& members, const Make& make) {
  return future_from([&] { return troupe::launch<Result>(group_client::of(members), make); });
}

}  // namespace

group_options siblings(const actor_context& self) {
  const actor_place& place = self.place();
  return {.ranks = place.ranks, .name = place.group, .position = place.index};
}

group::group(node& home, const group_options& options)
    : group{detail::block_on([&] { return form_async(home, options); })} {}

group group::shrink() {
  return detail::block_on([&] { return shrink_async(); });
}

future<group> group::form_async(node& home, const group_options& options) {
  return future_from([&] { return group_client::form(home, options); });
}

future<group> group::shrink_async() {
  return future_from([&] { return client().shrink(); });
}

group_client& group::client() const {
  if (!client_) {
    fail(errc::invalid_state, "this group has been moved from");
  }
  return *client_;
}

int group::rank() const {
  return client().rank();
}

int group::size() const {
  return static_cast<int>(members().size());
}

const std::vector<int>& group::members() const {
  return client().members();
}

std::int64_t group::generation() const {
  return client().generation();
}

array group::allocate(array_spec spec) {
  return client().home().allocate(std::move(spec));
}

void group::barrier() {
  finish(client(), {});
}

// NOLINTNEXTLINE(readability-make-member-function-const): it acts on the group.
future<void> group::barrier_async() {
  return launch(*this, [](owning_request&) { return request{}; });
}

void group::allreduce(const array_view& values, reduce_op op) {
  finish(client(), client().make().allreduce(values, op));
}

future<void> group::allreduce_async(const array& values, reduce_op op) {
  return launch(*this, [&](owning_request& own) { return client().make().allreduce(own.keep(values), op); });
}

void group::reduce(const array_view& values, int root, reduce_op op) {
  finish(client(), client().make().reduce(values, root, op));
}

future<void> group::reduce_async(const array& values, int root, reduce_op op) {
  return launch(*this,
                [&](owning_request& own) { return client().make().reduce(own.keep(values), root, op); });
}

void group::reduce_scatter(const array_view& input, const array_view& output, reduce_op op) {
  finish(client(), client().make().reduce_scatter(input, output, op));
}

future<void> group::reduce_scatter_async(const array& input, const array& output, reduce_op op) {
  return launch(*this, [&](owning_request& own) {
    return client().make().reduce_scatter(own.keep(input), own.keep(output), op);
  });
}

void group::broadcast(const array_view& values, int root) {
  finish(client(), client().make().broadcast(values, root));
}

future<void> group::broadcast_async(const array& values, int root) {
  return launch(*this,
                [&](owning_request& own) { return client().make().broadcast(own.keep(values), root); });
}

void group::scatter(const array_view& input, const array_view& output, int root) {
  finish(client(), client().make().scatter(input, output, root));
}

future<void> group::scatter_async(const array& input, const array& output, int root) {
  return launch(*this, [&](owning_request& own) {
    return client().make().scatter(own.keep(input), own.keep(output), root);
  });
}

void group::gather(const array_view& input, const array_view& output, int root) {
  finish(client(), client().make().gather(input, output, root));
}

future<void> group::gather_async(const array& input, const array& output, int root) {
  return launch(*this, [&](owning_request& own) {
    return client().make().gather(own.keep(input), own.keep(output), root);
  });
}

void group::allgather(const array_view& input, const array_view& output) {
  finish(client(), client().make().allgather(input, output));
}

future<void> group::allgather_async(const array& input, const array& output) {
  return launch(*this, [&](owning_request& own) {
    return client().make().allgather(own.keep(input), own.keep(output));
  });
}

void group::allgather(const array_view& values) {
  finish(client(), client().make().allgather(values));
}

future<void> group::allgather_async(const array& values) {
  return launch(*this, [&](owning_request& own) { return client().make().allgather(own.keep(values)); });
}

unequal_parts group::allgatherv(const array_view& input) {
  return finish<unequal_parts>(client(), client().make().allgatherv(input));
}

future<unequal_parts> group::allgatherv_async(const array& input) {
  return launch<unequal_parts>(
      *this, [&](owning_request& own) { return client().make().allgatherv(own.keep(input)); });
}

void group::all_to_all(const array_view& input, const array_view& output) {
  finish(client(), client().make().all_to_all(input, output));
}

future<void> group::all_to_all_async(const array& input, const array& output) {
  return launch(*this, [&](owning_request& own) {
    return client().make().all_to_all(own.keep(input), own.keep(output));
  });
}

unequal_parts group::all_to_allv(const array_view& input, std::span<const std::int64_t> lengths) {
  return finish<unequal_parts>(client(), client().make().all_to_allv(input, lengths));
}

future<unequal_parts> group::all_to_allv_async(const array& input, std::span<const std::int64_t> lengths) {
  return launch<unequal_parts>(
      *this, [&](owning_request& own) { return client().make().all_to_allv(own.keep(input), lengths); });
}

void group::send(const array_view& values, int receiver, int tag) {
  finish(client(), client().make().send(values, receiver, tag));
}

future<void> group::send_async(const array& values, int receiver, int tag) {
  return launch(*this,
                [&](owning_request& own) { return client().make().send(own.keep(values), receiver, tag); });
}

void group::receive(const array_view& values, int sender, int tag) {
  finish(client(), client().make().receive(values, sender, tag));
}

future<void> group::receive_async(const array& values, int sender, int tag) {
  return launch(*this,
                [&](owning_request& own) { return client().make().receive(own.keep(values), sender, tag); });
}

int group::receive_any(const array_view& values, int tag) {
  return finish<int>(client(), client().make().receive(values, std::nullopt, tag));
}

future<int> group::receive_any_async(const array& values, int tag) {
  return launch<int>(*this, [&](owning_request& own) {
    return client().make().receive(own.keep(values), std::nullopt, tag);
  });
}

}  // namespace troupe
