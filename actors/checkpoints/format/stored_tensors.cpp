#include <troupe/actors/checkpoints/format/stored_tensors.hpp>
#include <troupe/messages/text/fail.hpp>

#include <algorithm>
#include <charconv>

namespace troupe {

std::string stored_tensors::piece_name(const std::string& slot, std::int64_t first,
                                       const std::string& parameter) {
  return fmt::format("{}/{}/{}", slot, first, parameter);
}

stored_tensors::stored_tensors(disk& files, std::vector<std::string> paths) {
  constexpr std::string_view prefix = "Weights/";
  const auto earlier = std::ranges::partition(paths, [](const std::filesystem::path& path) {
    return !path.filename().string().starts_with(earlier_prefix);
  });
  std::ranges::sort(earlier, std::greater{});
  own_files_ = paths.size() - earlier.size();
  for (const std::string& path : paths) {
    const tensor_file& file = files_.emplace_back(files, path);
    for (const std::string& name : files_.size() <= own_files_ ? file.names() : std::vector<std::string>{}) {
      std::int64_t first = 0;
      if (name.starts_with(prefix)) {
        const auto [end, failure] = std::from_chars(&name[prefix.size()], name.data() + name.size(), first);
        if (failure == std::errc{} && *end == '/') {
          pieces_[end + 1][first] = files_.size() - 1;
        }
      }
    }
  }
}

stored_rows stored_tensors::rows_of(const row_names& names) const {
  std::vector<stored_rows::source> sources;
  sources.reserve(files_.size());
  for (const tensor_file& file : files_) {
    if (sources.size() < own_files_ || !names.of_candidates) {
      sources.push_back({&file, names, sources.size() >= own_files_});
    }
  }
  return stored_rows{std::move(sources)};
}

void stored_tensors::read(const std::string& slot, const std::string& parameter, std::int64_t first,
                          const array& target) const {
  const auto known = pieces_.find(parameter);
  for (std::int64_t done = 0; done < target.size();) {
    std::int64_t count = 0;
    if (known != pieces_.end() && known->second.begin()->first <= first + done) {
      const auto [start, file] = *std::prev(known->second.upper_bound(first + done));
      const std::string name = piece_name(slot, start, parameter);
      count = std::min(files_[file].spec(name).size() - (first + done - start), target.size() - done);
      if (count > 0) {
        files_[file].read(name, first + done - start, target.part(done, count).writable());
      }
    }
    if (count <= 0) {
      fail(errc::not_found, "the checkpoint lacks element {} of '{}'", first + done, parameter);
    }
    done += count;
  }
}

}  // namespace troupe
