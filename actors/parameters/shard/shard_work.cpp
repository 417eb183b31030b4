#include <troupe/actors/parameters/shard/shard_work.hpp>
#include <troupe/kernels/arithmetic/sum_tree.hpp>
#include <troupe/kernels/operators/optimizer_kernels.hpp>
#include <troupe/messages/arrays/array_header.hpp>
#include <troupe/messages/arrays/array_sharing.hpp>

namespace troupe {

std::vector<std::string> shard_work::operator_types(const catalog& contents) {
  std::vector<std::string> types{"cast"};
  for (const proto::Optimizer& optimizer : contents.wire().optimizers()) {
    if (!is_row_wise(optimizer.type())) {
      types.push_back(optimizer.type());
    }
  }
  if (contents.wire().clip_norm() > 0) {
    types.emplace_back("square_sums");
  }
  if (std::ranges::any_of(contents.wire().parameters(),
                          [](const auto& entry) { return entry.optimizer() < 0; })) {
    types.emplace_back("reduce");
  }
  return types;
}

std::string shard_work::bind(const array& memory) {
  work_.body.add_bind()->set_name(std::to_string(work_.arrays.size()));
  work_.arrays.push_back(array_sharing::lend(memory));
  return work_.body.bind().rbegin()->name();
}

std::string shard_work::bind_part(const shard_layout::segment& home, const std::string& slot,
                                  const range& part) {
  if (part.size() == home.elements.size()) {
    return home.variable(slot);
  }
  proto::DeviceWork::Part& added = *work_.body.add_parts();
  added.set_name(fmt::format("part {}", work_.body.parts_size()));
  added.set_variable(home.variable(slot));
  added.set_first(part.first - home.elements.first);
  added.set_count(part.size());
  return added.name();
}

void shard_work::cast(const std::string& source, const std::string& target, element_type type) {
  *work_.body.add_operators() =
      operators_.describe("cast", {{"X", source}, {"Out", target}, {"to", to_string(type)}});
}

shard_work::terms shard_work::add_in_pairs(const stretch& part) {
  std::vector<std::string> stack;
  sum_tree{part.positions}.walk(
      [&](std::size_t input, std::size_t /*depth*/) { stack.push_back(bind(part.gradients[input])); },
      [&](std::size_t depth, bool is_last) {
        if (!is_last) {
          const std::string total = fmt::format("partial {}", depth);
          *work_.body.add_operators() =
              operators_.describe("reduce", {{"X", std::vector{stack[depth], stack.back()}}, {"Out", total}});
          stack.pop_back();
          stack.back() = total;
        }
      });
  return {stack, stack.size() == 1 ? std::vector<std::int64_t>{0} : std::vector<std::int64_t>{0, 1}};
}

shard_work::terms shard_work::bind_gradients(const stretch& part) {
  terms bound{.positions = part.positions};
  if (layout_.contents().rounds_sums() && part.gradients.size() > 1) {
    *work_.body.add_operators() =
        operators_.describe("reduce", {{"X", add_in_pairs(part).names}, {"Out", "partial 0"}});
    bound = {{"partial 0"}, {0}};
  } else {
    std::ranges::transform(part.gradients, std::back_inserter(bound.names),
                           [this](const array& gradient) { return bind(gradient); });
  }
  const element_type type = part.gradients.front().type();
  for (std::size_t i = 0; i < bound.names.size() && master_type(type) != type; ++i) {
    // One name for each place in the list, so that the next stretch reuses or frees the memory.
    const std::string widened = fmt::format("gradient {}", i);
    cast(std::exchange(bound.names[i], widened), widened, master_type(type));
  }
  return bound;
}

void shard_work::load(const piece_values& values) {
  if (!values.segments.empty()) {
    work_.body.set_adopts_writes(values.is_own && (work_.body.write().empty() || work_.body.adopts_writes()));
  }
  auto slots = values.segments.begin();
  for (const shard_layout::segment& home : layout_.segments_of(values.piece)) {
    for (std::size_t slot = 0; slot < home.slots.size(); ++slot) {
      if (slot < slots->size()) {
        work_.body.add_write(home.variable(home.slots[slot]));
        work_.arrays.push_back(array_sharing::lend((*slots)[slot]));
      } else {
        proto::DeviceWork::Allocation& zeros = *work_.body.add_allocate();
        zeros.set_name(home.variable(home.slots[slot]));
        write_spec(home.spec, *zeros.mutable_spec());
      }
    }
    ++slots;
  }
}

void shard_work::release(int piece) {
  for (const shard_layout::segment& home : layout_.segments_of(piece)) {
    std::ranges::for_each(home.slots,
                          [&](const std::string& slot) { work_.body.add_release(home.variable(slot)); });
  }
}

void shard_work::sum(const stretch& part, const array& target, std::span<const array> copies) {
  const terms bound = layout_.contents().rounds_sums() ? add_in_pairs(part) : bind_gradients(part);
  std::vector<argument> arguments{{"X", bound.names}, {"positions", bound.positions}, {"Out", bind(target)}};
  std::vector<std::string> names;
  std::ranges::transform(copies, std::back_inserter(names), [this](const array& copy) { return bind(copy); });
  arguments.push_back({"Copies", names});
  *work_.body.add_operators() = operators_.describe("reduce", arguments);
}

array shard_work::find_non_finite(const array& values) {
  array position = array::allocate({element_type::int64, {1}});
  const std::string name = bind(values);
  *work_.body.add_operators() =
      operators_.describe("find_non_finite", {{"X", name}, {"Out", bind(position)}});
  return position;
}

array shard_work::add_square_sums(std::vector<argument> arguments, std::int64_t blocks) {
  array sums = array::allocate({element_type::float64, {blocks}});
  arguments.push_back({"Out", bind(sums)});
  *work_.body.add_operators() = operators_.describe("square_sums", arguments);
  return sums;
}

array shard_work::measure(const stretch& part) {
  constexpr std::int64_t block = catalog::block_size;
  const terms bound = bind_gradients(part);
  return add_square_sums({{"Gradients", bound.names},
                          {"positions", bound.positions},
                          {"divisor", part.weight},
                          {"block", block},
                          {"offset", part.elements.first}},
                         ((part.elements.end - 1) / block) - (part.elements.first / block) + 1);
}

array shard_work::measure(const table_update& rows) {
  const extents& shape = rows.sums.values.shape();
  return add_square_sums(
      {{"Gradients", bind(rows.sums.values)}, {"divisor", rows.weight}, {"block", shape[1]}}, shape[0]);
}

void shard_work::add_optimizer(int optimizer, const optimizer_step& step, const proto::Record& record) {
  *work_.body.add_operators() = step.describe(
      layout_.schema(optimizer), layout_.contents().wire().optimizers(optimizer), record.settings(optimizer));
}

void shard_work::update(const stretch& part, optimizer_step step, const proto::Record& record,
                        std::span<const array> copies) {
  const shard_layout::segment& home = layout_.segments_in(part.elements).front();
  for (const std::string& slot : home.slots) {
    step.variables.push_back(bind_part(home, slot, part.elements));
  }
  terms bound = bind_gradients(part);
  step.gradients = std::move(bound.names);
  if (!is_float(home.spec.type)) {
    step.gradients.push_back(step.variables.front());
    *work_.body.add_operators() =
        operators_.describe("reduce", {{"X", step.gradients}, {"Out", step.variables.front()}});
    return;
  }
  step.positions = std::move(bound.positions);
  for (const array& copy : copies) {
    step.copies.push_back(bind(copy));
  }
  add_optimizer(layout_.contents().wire().parameters(part.first).optimizer(), step, record);
}

void shard_work::update(int optimizer, std::span<const array> slots, const array& gradients,
                        optimizer_step step, const proto::Record& record) {
  for (const array& slot : slots) {
    step.variables.push_back(bind(slot));
  }
  step.gradients = {bind(gradients)};
  add_optimizer(optimizer, step, record);
}

const cpu::row_update* shard_work::row_update_of(int optimizer, const optimizer_step& step,
                                                 const proto::Record& record) {
  const operator_schema& schema = layout_.schema(optimizer);
  const std::optional<update_rule> rule = built_in_rule(schema.type());
  if (!rule) {
    return nullptr;
  }
  const auto [entry, is_new] = row_updates_.try_emplace({optimizer, step.divisor, step.number});
  if (is_new) {
    const proto::Optimizer& given = layout_.contents().wire().optimizers(optimizer);
    optimizer_step named = step;
    named.variables = optimizer_slots(schema);
    named.gradients = {"gradient"};
    entry->second = update_of_rows(
        *rule, operators_.instantiate(named.describe(schema, given, record.settings(optimizer))));
    entry->second.is_row_wise = is_row_wise(given.type());
  }
  return &entry->second;
}

void shard_work::copy(const array& source, const array& target) {
  const std::string name = bind(source);
  cast(name, bind(target), target.type());
}

void shard_work::read(const range& elements, const array& target) {
  for (const shard_layout::segment& home : layout_.segments_in(elements)) {
    const range part = home.elements.within(elements);
    const std::string weights = bind_part(home, "Weights", part);
    cast(weights, bind(part.of(target, elements)), target.type());
  }
}

void shard_work::write(const range& elements, const array& values) {
  for (const shard_layout::segment& home : layout_.segments_in(elements)) {
    const range part = home.elements.within(elements);
    const std::string weights = bind_part(home, "Weights", part);
    cast(bind(part.of(values, elements)), weights, home.spec.type);
  }
}

std::vector<std::vector<array>> shard_work::read_slots(int piece) {
  std::vector<std::vector<array>> copies;
  for (const shard_layout::segment& home : layout_.segments_of(piece)) {
    std::vector<array>& slots = copies.emplace_back();
    for (const std::string& slot : home.slots) {
      cast(home.variable(slot), bind(slots.emplace_back(array::allocate(home.spec))), home.spec.type);
    }
  }
  return copies;
}

void shard_work::share_slots(int piece) {
  work_.body.set_shares_reads(true);
  for (const shard_layout::segment& home : layout_.segments_of(piece)) {
    std::ranges::for_each(home.slots,
                          [&](const std::string& slot) { work_.body.add_read(home.variable(slot)); });
  }
}

}  // namespace troupe
