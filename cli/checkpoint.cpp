// `troupe checkpoint inspect` and `export`.

#include <troupe/actors/checkpoints/format/table_file.hpp>
#include <troupe/actors/checkpoints/saving/folder.hpp>
#include <troupe/cli/commands.hpp>
#include <troupe/cli/data/holding_disk.hpp>
#include <troupe/cli/data/weights_file.hpp>
#include <troupe/cli/output.hpp>
#include <troupe/messages/text/fail.hpp>
#include <troupe/runtime/loop/future_state.hpp>

#include <nlohmann/json.hpp>

#include <cstdio>

namespace troupe::cli {
namespace {

using std::filesystem::path;

/// The elements that are read from a file at once.
constexpr std::int64_t chunk_size = std::int64_t{1} << 18;

/// Newest first. `given` is one checkpoint, or a folder of them.
std::vector<path> checkpoints_at(disk& files, const path& given) {
  if (is_checkpoint(files, given)) {
    return {given};
  }
  std::vector<path> found = list_checkpoints(files, given);
  if (found.empty()) {
    refuse("{} {}", given.string(), files.exists(given) ? "holds no checkpoint" : "does not exist");
  }
  return found;
}

/// As a job that is still running does with its old checkpoints.
bool has_been_removed(const path& own_folder) {
  std::error_code ignored;
  return std::filesystem::symlink_status(own_folder, ignored).type() == std::filesystem::file_type::not_found;
}

nlohmann::ordered_json to_report(const path& folder, const result<checkpoint>& verified) {
  nlohmann::ordered_json report{{"path", folder.string()}, {"whole", static_cast<bool>(verified)}};
  if (!verified) {
    report["error"] = verified.failure().what();
    return report;
  }
  const manifest& contents = verified.value().contents;
  report["step"] = contents.step;
  report["slices"] = contents.slices;
  report["settings"] = contents.settings;
  for (const auto& [key, entries] :
       {std::pair{"parameters", &contents.parameters}, {"tables", &contents.tables}}) {
    report[key] = nlohmann::ordered_json::array();
    for (const auto& [name, spec, version] : *entries) {
      report[key].push_back(
          {{"name", name}, {"type", to_string(spec.type)}, {"shape", spec.shape}, {"version", version}});
    }
  }
  return report;
}

void print_checkpoint(const checkpoint& whole, bool in_full) {
  const manifest& contents = whole.contents;
  std::int64_t bytes = 0;
  for (const auto& [name, digest] : contents.files) {
    bytes += digest.bytes;
  }
  fmt::print("{}: whole; step {}, {:.1f} MB\n", printable(whole.folder.string()), contents.step,
             static_cast<double>(bytes) / 1e6);
  if (in_full) {
    for (const auto& [name, value] : contents.settings) {
      fmt::print("  {}: {}\n", printable(name), printable(value));
    }
    for (const manifest::entry& table : contents.tables) {
      fmt::print("  rows of '{}': {}\n", printable(table.name), table.spec.shape.at(0));
    }
  }
}

tensor_source export_weight(const stored_model& stored, const std::string& name,
                            const stored_model::weight& entry) {
  const auto produce = [&](const byte_sink& sink) {
    for (std::int64_t first = 0; first < entry.spec.size(); first += chunk_size) {
      const array values =
          array::allocate({entry.spec.type, {std::min(chunk_size, entry.spec.size() - first)}});
      stored.read("Weights", entry, first, values);
      sink(values.bytes());
    }
  };
  return {name, entry.spec, produce, entry.code};
}

}  // namespace

int inspect_checkpoints(const std::string& folder, bool json) {
  holding_disk files;
  std::vector<std::pair<path, result<checkpoint>>> all;
  while (all.empty()) {
    for (const path& own_folder : checking_input([&] { return checkpoints_at(files, folder); })) {
      result<checkpoint> verified = detail::attempt([&] { return verify_checkpoint(files, own_folder); });
      if (verified || !has_been_removed(own_folder)) {
        all.emplace_back(own_folder, std::move(verified));
      }
    }
  }
  int status = status_done;
  bool shown = false;
  for (const auto& [own_folder, verified] : all) {
    status = verified ? status : status_failed;
    if (json) {
      fmt::print(
          "{}\n",
          to_report(own_folder, verified).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace));
    } else if (verified) {
      print_checkpoint(verified.value(), !std::exchange(shown, true));
    } else {
      fmt::print("{}: not usable; {}\n", printable(own_folder.string()),
                 printable(verified.failure().what()));
    }
  }
  return status;
}

int export_checkpoint(const std::string& folder, const std::string& file) {
  holding_disk files;
  const bool is_one = checking_input([&] {
    check_can_save(file);
    if (std::error_code ignored; files.exists(
            std::filesystem::weakly_canonical(std::filesystem::absolute(file), ignored).parent_path() /
            manifest::state_file)) {
      refuse("{} is inside the checkpoint of a run; choose another place", file);
    }
    return checkpoints_at(files, folder).front() == folder;
  });
  const folder_survey survey =
      is_one ? folder_survey{verify_checkpoint(files, folder)} : survey_while_written(files, folder);
  for (const std::string& warning : folder_survey{.damaged = survey.damaged}.warnings()) {
    warn(warning);
  }
  if (!survey.newest) {
    refuse("{} holds no checkpoint", folder);
  }
  const auto& [own_folder, contents] = *survey.newest;
  const stored_model stored{files, own_folder};
  std::vector<tensor_source> tensors;
  for (const auto& [name, entry] : stored.weights()) {
    tensors.push_back(export_weight(stored, name, entry));
  }
  // In the run's order, which is that of `weights_sha256`.
  std::map<std::string_view, std::size_t> places;
  for (const manifest::entry& parameter : contents.parameters) {
    places.emplace(parameter.name, places.size());
  }
  std::ranges::stable_sort(tensors, {}, [&](const tensor_source& tensor) {
    return places.contains(tensor.name) ? places.at(tensor.name) : places.size();
  });
  for (const auto& [name, entry] : stored.tables()) {
    add_exported_table(tensors, stored, name);
  }
  save_weights(file, std::move(tensors), stored.metadata());
  fmt::print(stderr, "wrote the weights of step {} to {}\n", contents.step, printable(file));
  return status_done;
}

}  // namespace troupe::cli
