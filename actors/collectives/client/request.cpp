#include <troupe/actors/collectives/algorithms/elements.hpp>
#include <troupe/actors/collectives/client/request.hpp>
#include <troupe/kernels/cpu/simd.hpp>
#include <troupe/messages/arrays/overlap.hpp>
#include <troupe/messages/text/fail.hpp>

#include <algorithm>

namespace troupe {
namespace {

void check_readable(const array_view& view) {
  if (view.on_gpu() && !view.contiguous()) {
    refuse("{} is in GPU memory and strided; make it contiguous", to_string(view.spec()));
  }
}

void check_writable(const array_view& view) {
  check_readable(view);
  std::ignore = view.writable_data();
  if (!view.contiguous() && std::ranges::count(view.strides(), 0) > 0) {
    refuse("cannot write to a view with a stride of 0: its elements share memory");
  }
}

/// `check` throws if the arguments are bad.
template <class Check>
request checked(const signature& call, const array_view* input, const array_view* output,
                const Check& check) {
  request made{.call = call, .input = input, .output = output};
  try {
    if (call.reduces()) {
      cpu::check_reduction(call.op, call.type);
    }
    if (input != nullptr) {
      check_readable(*input);
    }
    if (output != nullptr) {
      check_writable(*output);
    }
    check(made);
  } catch (const error& failure) {
    made = {.call = {.kind = call.kind, .refused = true}, .refusal = failure};
  }
  return made;
}

}  // namespace

void request_maker::check_root(int root) const {
  if (root < 0 || root >= ranks_) {
    refuse("the root is {}, and the group has ranks 0 to {}", root, ranks_ - 1);
  }
}

std::int64_t request_maker::part_of(const array_view& whole) const {
  if (whole.size() % ranks_ != 0) {
    refuse("{} does not divide into {} equal parts", to_string(whole.spec()), ranks_);
  }
  return whole.size() / ranks_;
}

void request_maker::check_part(const array_view& part, const array_view& whole) const {
  if (part.type() != whole.type() || whole.size() % ranks_ != 0 || part.size() != whole.size() / ranks_) {
    refuse("{} is not {} times {}", to_string(whole.spec()), ranks_, to_string(part.spec()));
  }
  if (overlap(part, whole) && !is_part_of(part, whole, rank_ * part.size())) {
    refuse("the input and the output overlap, and neither is this rank's part of the other");
  }
}

request request_maker::allreduce(const array_view& values, reduce_op op) const {
  return checked({.kind = collective::allreduce, .type = values.type(), .op = op, .count = values.size()},
                 &values, &values, [](request&) {});
}

request request_maker::reduce(const array_view& values, int root, reduce_op op) const {
  return checked(
      {.kind = collective::reduce, .type = values.type(), .op = op, .root = root, .count = values.size()},
      &values, root == rank_ ? &values : nullptr, [&](request&) { check_root(root); });
}

request request_maker::reduce_scatter(const array_view& input, const array_view& output, reduce_op op) const {
  return checked({.kind = collective::reduce_scatter, .type = input.type(), .op = op, .count = output.size()},
                 &input, &output, [&](request&) { check_part(output, input); });
}

request request_maker::broadcast(const array_view& values, int root) const {
  return checked({.kind = collective::broadcast, .type = values.type(), .root = root, .count = values.size()},
                 root == rank_ ? &values : nullptr, root == rank_ ? nullptr : &values,
                 [&](request&) { check_root(root); });
}

request request_maker::scatter(const array_view& input, const array_view& output, int root) const {
  return checked({.kind = collective::scatter, .type = output.type(), .root = root, .count = output.size()},
                 root == rank_ ? &input : nullptr, &output, [&](request&) {
                   check_root(root);
                   if (root == rank_) {
                     check_part(output, input);
                   }
                 });
}

request request_maker::gather(const array_view& input, const array_view& output, int root) const {
  return checked({.kind = collective::gather, .type = input.type(), .root = root, .count = input.size()},
                 &input, root == rank_ ? &output : nullptr, [&](request&) {
                   check_root(root);
                   if (root == rank_) {
                     check_part(input, output);
                   }
                 });
}

request request_maker::allgather(const array_view& input, const array_view& output) const {
  return checked({.kind = collective::allgather, .type = input.type(), .count = input.size()}, &input,
                 &output, [&](request&) { check_part(input, output); });
}

request request_maker::allgather(const array_view& values) const {
  return checked({.kind = collective::allgather, .type = values.type()}, &values, &values,
                 [&](request& made) { made.call.count = part_of(values); });
}

request request_maker::allgatherv(const array_view& input) const {
  return checked({.kind = collective::allgatherv, .type = input.type()}, &input, nullptr,
                 [&](request& made) { made.lengths = {input.size()}; });
}

request request_maker::all_to_all(const array_view& input, const array_view& output) const {
  return checked({.kind = collective::all_to_all, .type = input.type()}, &input, &output, [&](request& made) {
    made.call.count = part_of(input);
    if (output.type() != input.type() || output.size() != input.size()) {
      refuse("the input is {}, and the output {}", to_string(input.spec()), to_string(output.spec()));
    }
    if (overlap(input, output)) {
      refuse("the input and the output overlap");
    }
  });
}

request request_maker::all_to_allv(const array_view& input, std::span<const std::int64_t> lengths) const {
  return checked({.kind = collective::all_to_allv, .type = input.type()}, &input, nullptr,
                 [&](request& made) {
                   std::int64_t rest = input.size();
                   for (const std::int64_t length : lengths) {
                     rest = length < 0 || length > rest ? -1 : rest - length;
                   }
                   if (std::ssize(lengths) != ranks_ || rest != 0) {
                     refuse("the lengths [{}] do not cut {} into {} parts", fmt::join(lengths, ", "),
                            to_string(input.spec()), ranks_);
                   }
                   made.lengths.assign(lengths.begin(), lengths.end());
                 });
}

request request_maker::transfer(const array_view& values, std::optional<int> partner, bool sending,
                                int tag) const {
  if (partner ? *partner < 0 || *partner >= ranks_ || *partner == rank_ : ranks_ == 1) {
    refuse("rank {} of a group of {} cannot {} {}", rank_, ranks_, sending ? "send to" : "receive from",
           partner ? fmt::format("rank {}", *partner) : "another");
  }
  if (tag < 0) {
    refuse("a tag cannot be negative, as {} is", tag);
  }
  request made = checked({.kind = collective::transfer, .type = values.type(), .count = values.size()},
                         sending ? &values : nullptr, sending ? nullptr : &values, [](request&) {});
  made.partner = partner.value_or(request::anyone);
  made.sending = sending;
  made.tag = tag;
  return made;
}

request request_maker::send(const array_view& values, int partner, int tag) const {
  return transfer(values, partner, true, tag);
}

request request_maker::receive(const array_view& values, std::optional<int> partner, int tag) const {
  return transfer(values, partner, false, tag);
}

}  // namespace troupe
