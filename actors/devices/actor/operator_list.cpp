#include <troupe/actors/devices/actor/operator_list.hpp>
#include <troupe/kernels/programs/attribute.hpp>
#include <troupe/messages/text/fail.hpp>

#include <algorithm>
#include <deque>

namespace troupe {
namespace {

/// With how many of the latest distinct operators a new one is compared.
constexpr int look_back = 8;

bool differ_only_in_variables(const operator_descriptor& left, const operator_descriptor& right) {
  return left.inputs_size() == right.inputs_size() && left.outputs_size() == right.outputs_size() &&
         left.type() == right.type() && std::ranges::equal(left.attributes(), right.attributes(), is_same);
}

/// The position of an operator like `wanted`, or else the number of those that are `known`.
int find_like(const operator_descriptor& wanted,
              const google::protobuf::RepeatedPtrField<operator_descriptor>& known, int guess) {
  if (guess < known.size() && differ_only_in_variables(known[guess], wanted)) {
    return guess;
  }
  for (int position = known.size() - 1; position >= std::max(known.size() - look_back, 0); --position) {
    if (position != guess && differ_only_in_variables(known[position], wanted)) {
      return position;
    }
  }
  return known.size();
}

}  // namespace

void add_operators(proto::DeviceWork& work, std::span<const operator_descriptor* const> operators) {
  proto::DeviceWork::Uses& uses = *work.mutable_uses();
  std::string& names = *uses.mutable_names();
  std::vector<int> followers{
      0};  // What came after each the last time, since groups of parameters take turns.
  int last = 0;
  for (const operator_descriptor* next : operators) {
    last = followers[last] = find_like(*next, work.operators(), followers[last]);
    uses.add_operators(last);
    if (last == work.operators_size()) {
      *work.add_operators() = *next;
      followers.push_back(0);
      continue;
    }
    for (const auto* side : {&next->inputs(), &next->outputs()}) {
      for (const std::string& name : *side) {
        names += name;
        uses.add_name_lengths(static_cast<std::uint32_t>(name.size()));
      }
    }
  }
}

void run_operators(workspace& variables, proto::DeviceWork& work) {
  const proto::DeviceWork::Uses& uses = work.uses();
  if (uses.names().empty() && uses.name_lengths().empty() && uses.operators_size() <= work.operators_size()) {
    for (operator_descriptor& descriptor : *work.mutable_operators()) {
      variables.run(std::move(descriptor));
    }
    return;
  }
  std::deque<workspace::series> known;
  std::string_view rest = uses.names();
  auto length = uses.name_lengths().begin();
  std::vector<std::string_view> names;
  for (const int position : uses.operators()) {
    if (position < 0 || position > std::ssize(known) || position >= work.operators_size()) {
      refuse("the message has no operator {}", position);
    }
    if (position == std::ssize(known)) {
      variables.run(known.emplace_back(std::move(*work.mutable_operators(position))).descriptor());
      continue;
    }
    names.resize(known[position].variables());
    for (std::string_view& name : names) {
      if (length == uses.name_lengths().end() || *length > rest.size()) {
        refuse("the message lacks variables for its operators");
      }
      name = rest.substr(0, *length);
      rest.remove_prefix(*length++);
    }
    variables.run(known[position], names);
  }
}

}  // namespace troupe
