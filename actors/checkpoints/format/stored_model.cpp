#include <troupe/actors/checkpoints/format/stored_model.hpp>
#include <troupe/actors/parameters/placement/catalog.hpp>
#include <troupe/kernels/cpu/simd.hpp>
#include <troupe/messages/text/fail.hpp>

#include <charconv>

namespace troupe {
namespace {

/// How the header of a user's state starts if that lists a model, and the names of the model's entries.
constexpr std::string_view model_mark = R"({"__metadata__":{"troupe":"model")";
constexpr std::string_view model_prefix = "model/";

/// From a setting such as "float32[5]; adam, rate 0.05".
std::string optimizer_in(const run_settings& settings, std::string_view kind, const std::string& name) {
  const auto found = settings.find(fmt::format("{} '{}'", kind, name));
  const std::size_t start = found != settings.end() ? found->second.find("; ") : std::string::npos;
  return start == std::string::npos
             ? ""
             : found->second.substr(start + 2, found->second.find(',', start) - start - 2);
}

/// The number that follows `label` in a text about a table.
template <class T>
T number_after(std::string_view label, std::string_view text, const std::string& table) {
  T number{};
  const std::size_t at = text.find(label);
  if (at == std::string_view::npos ||
      std::from_chars(text.data() + at + label.size(), text.data() + text.size(), number).ec != std::errc{}) {
    refuse("'{}' does not give the seed or the bound of table '{}'", text, table);
  }
  return number;
}

stored_model::weight weight_in(const tensor_file& file, const std::string& name) {
  return {.spec = file.spec(name), .code = std::string{file.code(name)}, .source = name};
}

}  // namespace

stored_model::stored_model(disk& files, const std::filesystem::path& place) {
  if (!is_checkpoint(files, place)) {
    plain_.emplace(files, place);
    list_file();
    return;
  }
  const manifest contents = manifest::read(files, place);
  step_ = contents.step;
  shards_.emplace(files, contents.shard_files(place));
  plain_ = state_.emplace(files, place / manifest::state_file).inner("user", model_mark);
  list_checkpoint(contents);
  if (plain_) {
    list_inner_model();
  }
}

void stored_model::list_file() {
  const tensor_file& file = plain_.value();
  for (const std::string& name : file.names()) {
    weights_.emplace(name, weight_in(file, name));
  }
  for (const std::string& name : file.names()) {  // A table, as an export has it.
    const auto keys = weights_.find(name + ".keys");
    if (const array_spec& rows = file.spec(name);
        keys != weights_.end() && rows.type == element_type::float32 && rows.shape.size() == 2 &&
        (keys->second.spec == array_spec{element_type::uint64, {rows.shape[0]}} ||
         (keys->second.spec == array_spec{element_type::int64, {rows.shape[0]}}))) {
      weights_.erase(keys);
      weight& table = tables_.insert(weights_.extract(name)).position->second;
      tensor_metadata given = file.metadata();
      table.seed = number_after<std::uint64_t>("", given.emplace(name + ".seed", "0").first->second, name);
      table.bound = number_after<float>("", given.emplace(name + ".bound", "0").first->second, name);
    }
  }
}

void stored_model::list_checkpoint(const manifest& contents) {
  for (const auto& [kind, entries, listed] :
       {std::tuple{"parameter", &contents.parameters, &weights_}, {"table", &contents.tables, &tables_}}) {
    for (const auto& [name, spec, version] : *entries) {
      listed->emplace(name, weight{spec, std::string{type_code(spec.type)}, name, true, version,
                                   optimizer_in(contents.settings, kind, name)});
    }
  }
  for (auto& [name, table] : tables_) {
    const std::string& definition = contents.settings.at(fmt::format("table '{}'", name));
    table.seed = number_after<std::uint64_t>("seed ", definition, name);
    table.bound = number_after<float>("bound ", definition, name);
  }
}

void stored_model::list_inner_model() {
  const tensor_file& file = plain_.value();
  const std::map<std::string, weight> parameters = std::exchange(weights_, {});
  for (const std::string& name : file.names()) {
    if (name.starts_with(model_prefix)) {
      weights_.emplace(name.substr(model_prefix.size()), weight_in(file, name));
    }
  }
  for (const auto& [name, source] : file.metadata()) {
    if (name.starts_with(model_prefix)) {
      const auto sharded = parameters.find(source);
      weights_.emplace(name.substr(model_prefix.size()),
                       sharded != parameters.end() ? sharded->second : weight_in(file, source));
    }
  }
}

void stored_model::read(const std::string& slot, const weight& entry, std::int64_t first,
                        const array& target) const {
  const element_type kept = entry.is_sharded ? master_type(entry.spec.type) : entry.spec.type;
  const array values = kept == target.type() ? target : array::allocate({kept, {target.size()}});
  if (entry.is_sharded) {
    shards_.value().read(slot, entry.source, first, values);
  } else {
    plain_.value().read(entry.source, first, values.writable());
  }
  if (kept != target.type()) {
    cpu::cast(kept, values.bytes().data(), target.type(), target.writable().writable_data(), target.size());
  }
}

stored_rows stored_model::rows_of(const row_names& names) const {
  if (shards_) {
    return shards_->rows_of(names);
  }
  const auto name = [names](const std::string& part) {
    if (names.of_candidates || (part != "Weights" && part != row_names::keys)) {
      return names(part);
    }
    return part == "Weights" ? names.table : names.table + ".keys";
  };
  return stored_rows{{{&plain_.value(), name}}};
}

tensor_metadata stored_model::metadata() const {
  tensor_metadata made;
  for (const auto& [name, table] : tables_) {
    made[name + ".seed"] = std::to_string(table.seed);
    made[name + ".bound"] = fmt::format("{}", table.bound);
  }
  return made;
}

array stored_model::user_state() const {
  return state_ ? state_->read("user") : array::copy_of(std::string{});
}

}  // namespace troupe
