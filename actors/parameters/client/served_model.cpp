#include <troupe/actors/checkpoints/format/stored_model.hpp>
#include <troupe/actors/checkpoints/saving/folder.hpp>
#include <troupe/actors/checkpoints/saving/warm_start.hpp>
#include <troupe/actors/parameters/client/catalog_builder.hpp>
#include <troupe/actors/parameters/client/served_model.hpp>
#include <troupe/messages/arrays/array_header.hpp>
#include <troupe/messages/text/fail.hpp>

namespace troupe {
namespace {

using std::filesystem::path;

bool is_folder(disk& files, const path& given) {
  return files.exists(given / ".");
}

}  // namespace

bool is_only_for_reading(disk& files, const path& given) {
  if (!is_folder(files, given)) {
    return given.extension() == ".safetensors";
  }
  for (const path& one : is_checkpoint(files, given) ? std::vector{given} : list_checkpoints(files, given)) {
    if (const auto contents = detail::attempt([&] { return manifest::read(files, one); })) {
      return contents.value().slices > 0;
    }
  }
  return false;
}

served_model open_served(disk& files, const path& given, const operator_registry& operators) {
  const path place = locate_weights(files, given);
  const stored_model stored{files, place};
  catalog_builder builder{operators, {}, std::nullopt};
  for (const auto& [name, entry] : stored.weights()) {
    builder.add(name, entry.spec, std::nullopt);
  }
  for (const auto& [name, entry] : stored.tables()) {
    builder.add({.name = name, .width = entry.spec.shape.at(1), .seed = entry.seed, .bound = entry.bound});
  }
  return {place, stored.step(), builder.finish({}, std::nullopt, non_finite::error), stored.user_state()};
}

bool has_newer(disk& files, const path& given, std::int64_t step) {
  const std::vector<path> found =
      is_folder(files, given) ? list_checkpoints(files, given) : std::vector<path>{};
  return !found.empty() && step_of(found.front()) > step;
}

void check_has_all(const served_model& stored, const proto::Catalog& wanted) {
  const catalog contents{stored.contents};
  explain_failure(
      [&] { return "serving " + stored.place.string(); },
      [&] {
        for (const proto::Catalog::Parameter& entry : wanted.parameters()) {
          if (const array_spec& spec = contents.spec(contents.parameter_named(entry.name()));
              spec != read_spec(entry.spec())) {
            refuse("'{}' is {} there, not {}", entry.name(), to_string(spec),
                   to_string(read_spec(entry.spec())));
          }
        }
        for (const proto::Catalog::Table& entry : wanted.tables()) {
          if (const std::int64_t width = stored.contents.tables(contents.table_named(entry.name())).width();
              width != entry.width()) {
            refuse("table '{}' has width {} there, not {}", entry.name(), width, entry.width());
          }
        }
      });
}

}  // namespace troupe
