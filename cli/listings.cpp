// `troupe devices` and `troupe ops`.

#include <troupe/actors/devices/device_manager.hpp>
#include <troupe/assembly/start_node.hpp>
#include <troupe/cli/commands.hpp>
#include <troupe/kernels/cpu/simd.hpp>
#include <troupe/kernels/programs/attribute.hpp>
#include <troupe/runtime/os/os_environment.hpp>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

namespace troupe::cli {
namespace {

struct argument_row {
  std::string name;
  std::string kind;
  std::string meaning;
};

std::string kind_of(const operator_schema::Slot& slot, std::string_view side) {
  return fmt::format("{}{}{}{}{}", slot.optional() ? "optional " : "", slot.temporary() ? "temporary " : "",
                     side, slot.list() ? " list" : "", slot.in_place() ? ", in place" : "");
}

std::string meaning_of(const attribute_rule& rule) {
  std::string text = rule.comment();
  if (rule.has_at_least()) {
    text += fmt::format(" At least {:g}.", rule.at_least());
  }
  if (rule.has_at_most()) {
    text += fmt::format(" At most {:g}.", rule.at_most());
  }
  if (rule.has_below()) {
    text += fmt::format(" Below {:g}.", rule.below());
  }
  if (!rule.allowed().empty()) {
    text += fmt::format(" One of {}.", fmt::join(rule.allowed(), ", "));
  }
  return text + (rule.has_default_value()
                     ? fmt::format(" Default {}.", to_string(value_of(rule.default_value())))
                     : " Required.");
}

std::vector<argument_row> rows_of(const operator_schema& schema) {
  std::vector<argument_row> rows;
  for (const auto& slot : schema.inputs()) {
    rows.push_back({slot.name(), kind_of(slot, "input"), slot.comment()});
  }
  for (const auto& slot : schema.outputs()) {
    rows.push_back({slot.name(), kind_of(slot, "output"), slot.comment()});
  }
  for (const attribute_rule& rule : schema.attributes()) {
    rows.push_back({rule.name(), std::string{to_string(rule.type())}, meaning_of(rule)});
  }
  return rows;
}

std::string abilities_of(const operator_definition& definition) {
  std::vector<std::string> types;
  types.reserve(definition.kernels.size());
  for (const auto& [type, kernel] : definition.kernels) {
    types.push_back(type);
  }
  return fmt::format("Runs on: {}. {}", fmt::join(types, ", "),
                     definition.gradient ? "Has a gradient." : "Has no gradient.");
}

void print_page(const operator_registry& operators) {
  fmt::print(
      "# Operators\n\n`troupe ops --markdown` writes this page from the operators' schemas. "
      "[Devices and operators](devices.md) shows how to run them and how to add your own.\n");
  for (const operator_schema& schema : operators.schemas()) {
    fmt::print("\n## {}\n\n{} {}\n\n| Argument | Kind | Meaning |\n|---|---|---|\n", schema.type(),
               schema.comment(), abilities_of(operators.at(schema.type())));
    for (const auto& [name, kind, meaning] : rows_of(schema)) {
      fmt::print("| `{}` | {} | {} |\n", name, kind, meaning);
    }
  }
}

}  // namespace

int list_operators(const std::string& name, bool markdown) {
  const operator_registry operators = all_operators();
  if (markdown) {
    print_page(operators);
  } else if (name.empty()) {
    for (const operator_schema& schema : operators.schemas()) {
      const std::size_t stop = schema.comment().find(". ");
      fmt::print("{:<23} {}\n", schema.type(),
                 schema.comment().substr(0, stop == std::string::npos ? stop : stop + 1));
    }
  } else {
    const operator_definition definition = checking_input([&] { return operators.at(name); });
    fmt::print("{}: {}\n{}\n\n", name, definition.schema.comment(), abilities_of(definition));
    for (const argument_row& row : rows_of(definition.schema)) {
      fmt::print("  {:<15} {:<21} {}\n", row.name, row.kind, row.meaning);
    }
  }
  return status_done;
}

int list_devices(bool json) {
  node alone = start_node(make_os_environment(), {});
  const device_manager manager{alone};
  auto list = nlohmann::ordered_json::array();
  if (!json) {
    fmt::print("{:<44} {:>8} {:>10}  {}\n", "NAME", "PRIORITY", "MEMORY", "DESCRIPTION");
  }
  for (const device_info& device : manager.local().devices()) {
    list.push_back({{"name", to_string(device.name)},
                    {"type", device.name.type.value_or("")},
                    {"priority", device.priority},
                    {"memory_bytes", device.memory_bytes},
                    {"description", device.description}});
    if (device.name.type == "CPU") {
      list.back()["instruction_set"] = cpu::instruction_set();
    }
    if (!json) {
      fmt::print("{:<44} {:>8} {:>6.1f} GiB  {}\n", to_string(device.name), device.priority,
                 static_cast<double>(device.memory_bytes) / (1U << 30U), device.description);
    }
  }
  for (const auto& [type, reason] : manager.local().absent()) {
    fmt::print(json ? stderr : stdout, "No {}: {}\n", type, reason);
  }
  if (json) {
    fmt::print("{}\n", list.dump());
  }
  return status_done;
}

}  // namespace troupe::cli
