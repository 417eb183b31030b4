#include <troupe/actors/checkpoints/format/manifest.hpp>
#include <troupe/messages/text/fail.hpp>
#include <troupe/messages/text/json.hpp>

#include <set>

namespace troupe {
namespace {

using nlohmann::json;

/// It is the file's first line, so it can cover every other byte.
std::string checksum_line(std::string_view rest) {
  return fmt::format(R"({{"checksum": "{:016x}",)", checksum_of(std::as_bytes(std::span{rest})));
}

json encode_entries(const std::vector<manifest::entry>& entries) {
  json list = json::array();
  for (const auto& [name, spec, version] : entries) {
    list.push_back(
        {{"name", name}, {"type", to_string(spec.type)}, {"shape", spec.shape}, {"version", version}});
  }
  return list;
}

std::vector<manifest::entry> decode_entries(const json& list) {
  std::vector<manifest::entry> entries;
  for (const json& item : list) {
    entries.push_back(
        {item.at("name"),
         {parse_element_type(item.at("type").get<std::string>()), read_integers(item.at("shape"), "shape")},
         read_integer(item.at("version"), "version")});
    std::ignore = entries.back().spec.size();
  }
  return entries;
}

}  // namespace

std::vector<std::string> manifest::shard_files(const std::filesystem::path& folder) const {
  std::vector<std::string> paths;
  for (const auto& [name, digest] : files) {
    if (name != state_file) {
      paths.push_back(folder / name);
    }
  }
  return paths;
}

std::string manifest::encode() const {
  json listed = json::object();
  for (const auto& [name, digest] : files) {
    listed[name] = {{"bytes", digest.bytes}, {"xxh3", fmt::format("{:016x}", digest.checksum)}};
  }
  const json whole{{"format", format_version},
                   {"step", step},
                   {"slices", slices},
                   {"settings", settings},
                   {"parameters", encode_entries(parameters)},
                   {"tables", encode_entries(tables)},
                   {"files", listed}};
  const std::string rest = whole.dump(1).substr(1) + "\n";
  std::string text = checksum_line(rest) + rest;
  explain_failure([] { return std::string{file_name}; }, [&] { check_json_limits(text); });
  return text;
}

manifest manifest::decode(std::string_view text) {
  const std::size_t line_end = std::min(text.find('\n'), text.size());
  if (text.substr(0, line_end) != checksum_line(text.substr(line_end))) {
    refuse("its checksum is wrong");
  }
  const json whole = parse_json_object(text);
  if (const std::int64_t format = read_integer(whole.at("format"), "format");
      format < 1 || format > format_version) {
    fail(errc::invalid_state, "it has format {}, and this release of Troupe reads formats 1 to {}", format,
         format_version);
  }
  manifest read{.step = read_integer(whole.at("step"), "step"),
                .slices = read_integer(whole.at("slices"), "slices"),
                .settings = whole.at("settings"),
                .parameters = decode_entries(whole.at("parameters")),
                .tables = decode_entries(whole.at("tables"))};
  for (const auto& [name, digest] : whole.at("files").items()) {
    if (name.find('/') != std::string::npos) {
      refuse("it lists '{}', which is outside its folder", name);
    }
    read.files[name] = {read_integer(digest.at("bytes"), "bytes"),
                        std::stoull(digest.at("xxh3").get<std::string>(), nullptr, 16)};
  }
  if (read.step < 0 || read.slices < 0 || read.files.size() < 2 ||
      !read.files.contains(std::string{state_file})) {
    refuse("it lacks a file, or has a negative count");
  }
  return read;
}

manifest manifest::read(disk& files, const std::filesystem::path& own_folder) {
  const std::filesystem::path listing = own_folder / file_name;
  if (const std::int64_t size = files.size(listing); size > max_json_bytes) {
    refuse("{}: it has {} bytes, and the limit is {}", listing.string(), size, max_json_bytes);
  }
  const std::vector<std::byte> text = files.read_all(listing);
  return explain_failure([&] { return listing.string(); },
                         [&] { return decode({reinterpret_cast<const char*>(text.data()), text.size()}); });
}

void check_same_settings(const run_settings& stored, const run_settings& wanted) {
  constexpr std::size_t most_named = 3;
  std::set<std::string> names;
  for (const run_settings* settings : {&stored, &wanted}) {
    std::ranges::transform(*settings, std::inserter(names, names.end()),
                           [](const auto& entry) { return entry.first; });
  }
  const auto value_in = [](const run_settings& settings, const std::string& name) {
    const auto found = settings.find(name);
    return found == settings.end() ? "absent" : fmt::format("\"{}\"", found->second);
  };
  std::vector<std::string> changes;
  for (const std::string& name : names) {
    if (value_in(stored, name) != value_in(wanted, name)) {
      changes.push_back(
          fmt::format("{} was {} and is now {}", name, value_in(stored, name), value_in(wanted, name)));
    }
  }
  if (changes.size() > most_named) {
    changes[most_named] = fmt::format("and {} more", changes.size() - most_named);
    changes.resize(most_named + 1);
  }
  if (!changes.empty()) {
    refuse("these settings would change the result: {}. Restore them, or use another folder",
           fmt::join(changes, "; "));
  }
}

}  // namespace troupe
