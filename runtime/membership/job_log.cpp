#include <troupe/messages/text/fail.hpp>
#include <troupe/runtime/links/address.hpp>
#include <troupe/runtime/membership/job_log.hpp>

#include <algorithm>
#include <vector>

namespace troupe {
namespace {

using std::filesystem::path;

constexpr std::size_t number_digits = 12;
constexpr std::int64_t kept_records = 16;
constexpr const char* knock_name = "knock";

/// Each failed write has shown a newer record, so few are needed.
constexpr int max_tries = 32;

path log_in(const path& folder) {
  return folder / "job-log";
}

path record_file(const path& folder, std::int64_t number) {
  return log_in(folder) / fmt::format("{:0{}}", number, number_digits);
}

/// In rising order.
std::vector<std::int64_t> list_numbers(disk& files, const path& folder) {
  std::vector<std::int64_t> numbers;
  for (const std::string& name : files.list(log_in(folder))) {
    if (name.size() == number_digits && name.find_first_not_of("0123456789") == std::string::npos) {
      numbers.push_back(std::stoll(name));
    }
  }
  return numbers;
}

/// `next` gives the record that is to follow the newest, or null if none is.
template <class Next>
tenure write_if_held(disk& files, const path& folder, const proto::JobRecord& own, const Next& next) {
  for (int tried = 0; tried < max_tries; ++tried) {
    const log_entry newest = read_newest(files, folder);
    const tenure found = tenure_in(newest, own);
    const proto::JobRecord* record = found == tenure::holds ? next(newest) : nullptr;
    if (record == nullptr || write_after(files, newest, *record)) {
      return found;
    }
  }
  fail(errc::system, "{} does not list its newest record", log_in(folder).string());
}

}  // namespace

log_entry read_newest(disk& files, const path& folder) {
  log_entry newest{folder};
  if (const std::vector<std::int64_t> numbers = list_numbers(files, folder); !numbers.empty()) {
    newest.number = numbers.back();
    const std::vector<std::byte> bytes = files.read_all(record_file(folder, newest.number));
    if (!newest.record.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()))) {
      newest.record.Clear();
    }
  }
  return newest;
}

std::optional<log_entry> read_newest(disk& files, const proto::LogPlace& place) {
  for (const std::string& folder : place.folders()) {
    if (log_entry newest = read_newest(files, folder);
        newest.record.is_open() && newest.record.lineage() == place.lineage()) {
      return newest;
    }
  }
  return std::nullopt;
}

bool write_after(disk& files, const log_entry& last, const proto::JobRecord& record) {
  const std::string bytes = record.SerializeAsString();
  if (!files.create(record_file(last.folder, last.number + 1), std::as_bytes(std::span{bytes}))) {
    return false;
  }
  // A writer that was frozen for long finds its number free again, since old records are removed.
  const std::vector<std::int64_t> numbers = list_numbers(files, last.folder);
  const std::int64_t oldest_kept = numbers.empty() ? 0 : numbers.back() - kept_records + 1;
  for (const std::int64_t number : numbers) {
    if (number < oldest_kept) {
      files.remove(record_file(last.folder, number));
    }
  }
  return last.number + 1 >= oldest_kept;
}

tenure tenure_in(const log_entry& newest, const proto::JobRecord& own) {
  const proto::JobRecord& record = newest.record;
  if (newest.number > 0 && record.lineage() != own.lineage()) {
    return tenure::evicted;
  }
  return newest.number == 0 || record.head().node() == own.head().node() ? tenure::holds : tenure::deposed;
}

tenure append_record(disk& files, const path& folder, const proto::JobRecord& own) {
  // Closing must not bring back a folder that the user has removed.
  return write_if_held(files, folder, own, [&](const log_entry& newest) {
    return newest.number > 0 || own.is_open() ? &own : nullptr;
  });
}

tenure repeat_record(disk& files, const path& folder, const proto::JobRecord& own) {
  return write_if_held(files, folder, own, [](const log_entry& newest) {
    return newest.record.is_open() ? &newest.record : nullptr;
  });
}

bool lacks_log(disk& files, const path& folder) {
  return list_numbers(files, folder).empty() && files.exists(folder);
}

void remove_log(disk& files, const path& folder) {
  files.remove(log_in(folder));
}

void knock(disk& files, const path& folder) {
  std::ignore = files.create(log_in(folder) / knock_name, {});
}

// NFS remembers for a minute that a name was missing, and checks a folder whenever that is opened.
bool has_knock(disk& files, const path& folder) {
  return std::ranges::count(files.list(log_in(folder)), knock_name) > 0;
}

void remove_knock(disk& files, const path& folder) {
  if (has_knock(files, folder)) {
    files.remove(log_in(folder) / knock_name);
  }
}

std::string head_address_in(const proto::JobRecord& record) {
  const std::string& address = record.head().address();
  return is_wildcard(host_of(address)) ? make_address(record.public_host(), port_of(address)) : address;
}

}  // namespace troupe
