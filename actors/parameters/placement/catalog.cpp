#include <troupe/actors/parameters/placement/catalog.hpp>
#include <troupe/messages/arrays/array_header.hpp>
#include <troupe/messages/text/spelling.hpp>

namespace troupe {
namespace {

template <class Map>
[[noreturn]] void fail_to_find(std::string_view kind, const std::string& name, const Map& among) {
  std::vector<std::string> known;
  std::ranges::transform(among, std::back_inserter(known), [](const auto& entry) { return entry.first; });
  std::ranges::sort(known);
  fail(errc::not_found, "unknown {} '{}'{}", kind, name, suggest(name, known));
}

}  // namespace

catalog::catalog(proto::Catalog wire) : wire_{std::move(wire)}, segment_ends_(parameters()) {
  parameters_.reserve(parameters());
  const std::int64_t unit = std::max<std::int64_t>(wire_.alignment(), 1);
  for (const proto::Catalog::Parameter& entry : wire_.parameters()) {
    parameters_.emplace(entry.name(), specs_.size());
    ends_.push_back(starts_.back() + specs_.emplace_back(read_spec(entry.spec())).size());
    starts_.push_back((ends_.back() + unit - 1) / unit * unit);
  }
  for (int i = parameters() - 1; i >= 0; --i) {
    const bool goes_on = i + 1 < parameters() && spec(i).type == spec(i + 1).type &&
                         wire_.parameters(i).optimizer() == wire_.parameters(i + 1).optimizer();
    segment_ends_[i] = goes_on ? segment_ends_[i + 1] : i + 1;
  }
  for (const proto::Catalog::Table& entry : wire_.tables()) {
    tables_.emplace(entry.name(), tables_.size());
  }
  for (int i = 0; i < wire_.optimizers_size(); ++i) {
    groups_[wire_.optimizers(i).group()].push_back(i);
  }
}

bool catalog::needs_votes() const {
  return wire_.clip_norm() > 0 ||
         std::ranges::any_of(wire_.tables(), [](const auto& table) { return table.memory_limit() > 0; });
}

void catalog::unknown(const std::string& name, bool table_wanted) const {
  if (parameters_.contains(name) || tables_.contains(name)) {
    refuse("'{}' is {}", name, table_wanted ? "not a table" : "a table, and its rows need keys");
  }
  fail_to_find(table_wanted ? "table" : "parameter", name, table_wanted ? tables_ : parameters_);
}

int catalog::parameter_named(std::string_view name) const {
  const auto found = parameters_.find(absl::string_view{name.data(), name.size()});
  if (found == parameters_.end()) {
    unknown(std::string{name}, false);
  }
  return found->second;
}

int catalog::table_named(const std::string& name) const {
  const auto found = tables_.find(name);
  if (found == tables_.end()) {
    unknown(name, true);
  }
  return found->second;
}

std::span<const int> catalog::optimizers_in(const std::string& group) const {
  const auto found = groups_.find(group);
  if (found == groups_.end()) {
    fail_to_find("group", group, groups_);
  }
  return found->second;
}

int catalog::parameter_at(std::int64_t position) const {
  return static_cast<int>(std::ranges::upper_bound(starts_, position) - starts_.begin()) - 1;
}

array catalog::part(const array& all, int parameter) const {
  return elements(parameter).of(all, all_elements()).reshaped(spec(parameter).shape);
}

std::vector<proto::Span> catalog::spans_of(std::span<const int> listed) const {
  std::vector<proto::Span> spans;
  for (const int parameter : listed) {
    if (spans.empty() || spans.back().end() < parameter ||
        spec(spans.back().first()).type != spec(parameter).type) {
      spans.emplace_back().set_first(parameter);
    }
    spans.back().set_end(parameter + 1);
  }
  return spans;
}

std::int64_t catalog::size_bytes() const {
  std::int64_t bytes = 0;
  for (int i = 0; i < parameters(); ++i) {
    bytes += elements(i, i + 1).size() * size_of(spec(i).type);
  }
  return bytes;
}

std::vector<range> catalog::split(int parts) const {
  const auto bytes_of = [this](int one) { return elements(one, one + 1).size() * size_of(spec(one).type); };
  const std::int64_t bytes = size_bytes();
  std::vector<range> made(parts, all_elements());
  int parameter = 0;
  std::int64_t bytes_before = 0;
  for (int part = 1; part < parts && bytes > 0; ++part) {
    const std::int64_t wanted = bytes * part / parts;
    for (; bytes_before + bytes_of(parameter) <= wanted; ++parameter) {
      bytes_before += bytes_of(parameter);
    }
    const std::int64_t position =
        starts_[parameter] + ((wanted - bytes_before) / size_of(spec(parameter).type));
    made[part - 1].end = made[part].first =
        std::min((position + (block_size / 2)) / block_size * block_size, starts_.back());
  }
  return made;
}

}  // namespace troupe
