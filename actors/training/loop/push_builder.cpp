#include <troupe/actors/training/loop/push_builder.hpp>
#include <troupe/kernels/cpu/simd.hpp>
#include <troupe/messages/arrays/array_sharing.hpp>
#include <troupe/messages/schemas/failure.hpp>
#include <troupe/messages/text/fail.hpp>

#include <cmath>

namespace troupe {
namespace {

void add_on_host(const array& term, const array& total, const range& part) {
  const range all{0, total.size()};
  const array target = part.of(total, all);
  static const sum_tree pair{2};
  cpu::reduce({.op = reduce_op::sum,
               .type = total.type(),
               .tree = pair,
               .inputs = std::array{part.of(term, all).bytes().data(), target.bytes().data()},
               .output = target.writable().writable_data()},
              0, part.size());
}

}  // namespace

push_builder::push_builder(const setup& given)
    : setup_{given}, sums_{setup_.allocate_gradients, std::bind_front(&push_builder::add, this)} {
  if (setup_.gpu && !setup_.layout.wire().shards_weights()) {
    reducer_.emplace(setup_.carrier, *setup_.gpu);
  }
}

void push_builder::start(std::int64_t slices) {
  sums_.start(slices);
  rest_ = {};
  omitted_.reset();
  early_.reset();
}

void push_builder::object(std::int64_t index, const std::string& fault) {
  *rest_.body.mutable_push()->mutable_objection() =
      to_proto(make_error(errc::not_finite,
                          "{} in slice {} on rank {}; try a lower learning rate, and look for "
                          "infinities, NaNs or unscaled values in the data",
                          fault, index, setup_.rank));
}

void push_builder::check_gradient(std::int64_t index, const std::string& name, const array_view& gradient) {
  if (!rest_.body.push().has_objection() && setup_.layout.on_non_finite() != non_finite::ignore) {
    if (const auto found = setup_.carrier.find_non_finite(gradient)) {
      object(index, fmt::format("the gradient of '{}' is not finite ({})", name, found->second));
    }
  }
}

void push_builder::move_to(std::int64_t index, std::string position) {
  (*rest_.body.mutable_push()->mutable_positions())[static_cast<int>(index)] = std::move(position);
}

void push_builder::overwrite(int parameter, const array_view& values) {
  const catalog& layout = setup_.layout;
  if (early_) {
    fail(errc::invalid_state, "'{}' is overwritten after gradients have left", layout.name(parameter));
  }
  if (values.spec() != layout.spec(parameter)) {
    refuse("'{}' is {}, and cannot be overwritten with {}", layout.name(parameter),
           to_string(layout.spec(parameter)), to_string(values.spec()));
  }
  rest_.overwrites.push_back(setup_.carrier.copy_of(values).reshaped({values.size()}));
  proto::Elements& added = *rest_.body.mutable_push()->add_overwritten();
  added.set_first(layout.elements(parameter).first);
  added.set_end(layout.elements(parameter).end);
}

const array& push_builder::memory_for_sums() {
  const std::map<std::int64_t, partial_sums::partial>& sums = early_ ? early_->ahead.sums : sums_.sums();
  return sums.empty() ? sums_.spare_buffer() : sums.begin()->second.gradients;
}

std::optional<exchange> push_builder::finish_parameter(const piece_map& pieces, std::int64_t index,
                                                       const array& buffer, int parameter) {
  if (!early_) {
    early_.emplace(early_pieces{pieces}, sums_.look_ahead(index, buffer));
  }
  const std::vector<int> complete = early_->pieces.finish(parameter);
  if (complete.empty()) {
    return std::nullopt;
  }
  for (const int piece : complete) {
    std::ranges::for_each(early_->ahead.additions, [&](const auto& one) {
      add_on_host(one.first, one.second, pieces.elements(piece));
    });
  }
  exchange push;
  push.body.mutable_push()->set_stage(proto::Push::EARLY);
  push.body.mutable_push()->mutable_pieces()->Add(complete.begin(), complete.end());
  add_partials(push, early_->ahead.sums);
  return push;
}

std::optional<std::string> push_builder::find_fault(const partial_sums::partial& leaf) const {
  if (setup_.layout.wire().returns_sums()) {  // The loop sees the sums, and judges them itself.
    return std::nullopt;
  }
  if (!std::isfinite(leaf.loss)) {
    return fmt::format("the loss is not finite ({})", leaf.loss);
  }
  const catalog& layout = setup_.layout;
  if (const auto found = layout.on_non_finite() == non_finite::ignore
                             ? std::nullopt
                             : setup_.carrier.find_non_finite(leaf.gradients)) {
    return fmt::format("the gradient of '{}' is not finite ({})",
                       layout.name(layout.parameter_at(found->first)), found->second);
  }
  return std::nullopt;
}

void push_builder::wait_for_stream() const {
  if (setup_.gpu) {
    setup_.carrier.driver_of(*setup_.gpu)->drain(gpu::stream_id{setup_.stream});
  }
}

void push_builder::add(const array& term, const array& total) {
  if (reducer_) {
    is_adding_ = true;
    reducer_->start({.type = total.type(), .terms = {term, total}, .outputs = {total}});
    return;
  }
  std::ranges::for_each(early_ ? early_->pieces.rest() : std::vector{range{0, total.size()}},
                        [&](const range& part) { add_on_host(term, total, part); });
}

future<void> push_builder::once_added() {
  is_adding_ = false;
  return reducer_.value().idle().then_result([this](const result<void>& added) {
    if (!added) {
      *rest_.body.mutable_push()->mutable_objection() =
          to_proto(added.failure().during(fmt::format("adding the slices on rank {}", setup_.rank)));
    }
  });
}

void push_builder::report(std::int64_t index, partial_sums::partial leaf, const std::set<int>& omitted) {
  wait_for_stream();
  if (const auto fault = rest_.body.push().has_objection() ? std::nullopt : find_fault(leaf)) {
    object(index, *fault);
  }
  std::erase_if(omitted_ ? *omitted_ : omitted_.emplace(omitted),
                [&](int parameter) { return !omitted.contains(parameter); });
  try {
    sums_.add(index, std::move(leaf));
    early_.reset();
    if (is_adding_ && detail::check_may_block()) {
      reducer_.value().idle().get();
      is_adding_ = false;
    }
    if (!is_adding_) {
      sums_.reuse_terms();
    }
  } catch (const error& failure) {  // Other slices have gone with it, so the step must not be applied.
    *rest_.body.mutable_push()->mutable_objection() =
        to_proto(failure.during(fmt::format("adding slice {} on rank {}", index, setup_.rank)));
    throw;
  }
}

void push_builder::add_partials(exchange& push,
                                const std::map<std::int64_t, partial_sums::partial>& sums) const {
  proto::Push& body = *push.body.mutable_push();
  if (setup_.layout.parameters() > 0 && !setup_.layout.wire().shards_weights()) {
    body.add_spans()->set_end(setup_.layout.parameters());
  }
  body.set_slices(sums_.slices());
  for (const auto& [first, sum] : sums) {
    proto::Push::Partial& partial = *body.add_partials();
    partial.set_position(first);
    partial.set_span(sum.span);
    partial.set_loss(sum.loss);
    partial.set_weight(sum.weight);
    push.gradients.insert(push.gradients.end(), body.spans_size(), array_sharing::lend(sum.gradients));
  }
}

exchange push_builder::whole_push() const {
  exchange push = rest_;
  add_partials(push, sums_.sums());
  proto::Push& body = *push.body.mutable_push();
  if (omitted_) {
    body.mutable_omitted()->Add(omitted_->begin(), omitted_->end());
  }
  for (int table = 0; table < setup_.layout.wire().tables_size(); ++table) {
    body.add_tables(table);
  }
  return push;
}

}  // namespace troupe
