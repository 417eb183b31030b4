#include <troupe/python/native/options.hpp>

#include <cmath>

namespace troupe::python {
namespace {

/// The first of the types that the value has.
template <class First, class... Rest>
std::optional<argument_value> first_fit(nb::handle value) {
  // Integers must not pass as bools, nor floats as integers. NumPy's floats need converting.
  constexpr bool converts = std::is_same_v<First, double> || std::is_same_v<First, std::vector<double>>;
  if (First exact{}; nb::try_cast(value, exact, converts)) {
    return argument_value(exact);
  }
  if constexpr (sizeof...(Rest) > 0) {
    return first_fit<Rest...>(value);
  }
  return std::nullopt;
}

void check_class(nb::handle given, const char* name) {
  if (!nb::isinstance(given, nb::module_::import_("troupe").attr(name))) {
    refuse("{} is given where a troupe.{} belongs", nb::repr(given).c_str(), name);
  }
}

}  // namespace

duration to_duration(double seconds) {
  if (std::isnan(seconds) || seconds < 0) {
    refuse("{} is no number of seconds", seconds);
  }
  constexpr double longest = 1e9;
  return std::chrono::round<duration>(std::chrono::duration<double>{std::min(seconds, longest)});
}

std::optional<duration> to_duration(std::optional<double> seconds) {
  return seconds ? std::optional{to_duration(*seconds)} : std::nullopt;
}

std::optional<duration> seconds_field(nb::handle options, const char* name) {
  const auto seconds = field<std::optional<double>>(options, name);
  return seconds
             ? std::optional{explain_failure([name] { return name; }, [&] { return to_duration(*seconds); })}
             : std::nullopt;
}

std::string name_in(nb::handle given) {
  std::string name;
  if (!nb::try_cast(nb::str(given), name)) {
    refuse("{} cannot be a name: a name is UTF-8", nb::repr(given).c_str());
  }
  return name;
}

std::vector<argument> read_arguments(nb::handle mapping) {
  std::vector<argument> arguments;
  for (const nb::handle key : mapping) {
    const std::string name = name_in(key);
    nb::object value = mapping[key];
    if (nb::hasattr(value, "tolist")) {
      value = value.attr("tolist")();
    }
    std::optional<argument_value> read =
        first_fit<bool, std::int64_t, std::string, double, std::vector<std::int64_t>,
                  std::vector<std::string>, std::vector<double>>(value);
    if (!read) {
      refuse("'{}' cannot be {}", name, nb::repr(value).c_str());
    }
    arguments.push_back({name, *std::move(read)});
  }
  return arguments;
}

std::optional<optimizer_options> read_optimizer(nb::handle optimizer) {
  if (optimizer.is_none()) {
    return std::nullopt;
  }
  check_class(optimizer, "Optimizer");
  return optimizer_options{
      .type = field<std::string>(optimizer, "type"),
      .rate = field<std::optional<double>>(optimizer, "rate"),
      .schedule = choice<rate_schedule>("schedule", field<std::string>(optimizer, "schedule"),
                                        {"constant", "cosine", "linear", "step"}),
      .warm_up = field<std::int64_t>(optimizer, "warm_up"),
      .period = field<std::int64_t>(optimizer, "period"),
      .factor = field<double>(optimizer, "factor"),
      .settings = read_arguments(optimizer.attr("settings")),
      .group = field<std::string>(optimizer, "group")};
}

row_requests::row_requests(const nb::list& given) {
  for (const nb::handle entry : given) {
    all.push_back({name_in(entry[0]), key_span::of(keys.emplace_back(borrow(entry[1])).view)});
  }
}

table_options read_table(nb::handle table) {
  check_class(table, "Table");
  return {.name = field<std::string>(table, "name"),
          .width = field<std::int64_t>(table, "width"),
          .seed = field<std::uint64_t>(table, "seed"),
          .bound = field<float>(table, "bound"),
          .optimizer = read_optimizer(table.attr("optimizer")),
          .memory_limit = field<std::int64_t>(table, "memory_limit"),
          .admit_after = field<std::int64_t>(table, "admit_after"),
          .evict_after = field<std::int64_t>(table, "evict_after"),
          .max_rows = field<std::int64_t>(table, "max_rows")};
}

checkpoint_options read_checkpoints(nb::handle checkpoints) {
  if (checkpoints.is_none()) {
    return {};
  }
  check_class(checkpoints, "Checkpoints");
  const auto path =
      nb::cast<nb::bytes>(nb::module_::import_("os").attr("fsencode")(checkpoints.attr("folder")));
  return {.folder = std::string{path.c_str(), path.size()},
          .keep = field<int>(checkpoints, "keep"),
          .settings = field<std::map<std::string, std::string>>(checkpoints, "settings")};
}

non_finite read_non_finite(nb::handle options) {
  return choice<non_finite>("non_finite", field<std::string>(options, "non_finite"),
                            {"error", "skip", "ignore"});
}

}  // namespace troupe::python
