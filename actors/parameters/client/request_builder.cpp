#include <troupe/actors/parameters/client/request_builder.hpp>
#include <troupe/actors/parameters/client/row_requests.hpp>
#include <troupe/messages/arrays/copy_bytes.hpp>
#include <troupe/messages/schemas/failure.hpp>
#include <troupe/messages/text/fail.hpp>

#include <map>

namespace troupe {
namespace {

/// A parameter of this size has a span of its own, so that it need not be copied next to its neighbours.
constexpr std::int64_t large_bytes = std::int64_t{1} << 20;

bool is_large(const catalog& contents, int parameter) {
  return contents.elements(parameter).size() * size_of(contents.spec(parameter).type) >= large_bytes;
}

/// Parameters come in rising order, perhaps more than once.
void extend(span_list& spans, const catalog& contents, int parameter) {
  const int end = spans.empty() ? -1 : spans.rbegin()->end();
  if (parameter > end ||
      (parameter == end && (contents.spec(parameter).type != contents.spec(end - 1).type ||
                            is_large(contents, parameter) || is_large(contents, end - 1)))) {
    spans.Add()->set_first(parameter);
  }
  spans.rbegin()->set_end(parameter + 1);
}

/// Memory for each span that `is_wanted`, all in one buffer. The others get an empty array.
template <class IsWanted>
std::vector<array> allocate_spans(const span_list& spans, const catalog& contents,
                                  const request_memory& memory, const IsWanted& is_wanted) {
  std::vector<array_spec> specs;
  specs.reserve(spans.size());
  for (const proto::Span& span : spans) {
    specs.push_back(
        {contents.spec(span.first()).type, {is_wanted(span) ? contents.elements(span).size() : 0}});
  }
  return carve(specs, [&](array_spec all) {
    return memory.gpu ? memory.carrier.allocate(memory.gpu, std::move(all))
                      : memory.buffers.take(std::move(all));
  });
}

void check_gradient(const gradient& given, const array_spec& wanted) {
  const array_view& values = given.values;
  if (values.type() != wanted.type || values.size() != wanted.size() ||
      (values.shape().size() > 1 && wanted.shape.size() > 1 && values.shape() != wanted.shape)) {
    refuse("the gradient of '{}' is {}, and the parameter is {}", given.name, to_string(values.spec()),
           to_string(wanted));
  }
  if (!given.keys.empty()) {
    refuse("the gradient of '{}' has keys, but that is not a table", given.name);
  }
}

void object_if_not_finite(exchange& request, const catalog& contents, int trainer,
                          const array_copier& carrier) {
  proto::Push& push = *request.body.mutable_push();
  const auto object = [&](const std::string& name, double value) {
    *push.mutable_objection() =
        to_proto(make_error(errc::not_finite, "trainer {} pushed a gradient of '{}' that is not finite ({})",
                            trainer, name, value));
  };
  for (int i = 0; i < push.spans_size() && !push.has_objection(); ++i) {
    if (const auto found = carrier.find_non_finite(request.gradients[i])) {
      object(contents.name(contents.parameter_at(contents.elements(push.spans(i)).first + found->first)),
             found->second);
    }
  }
  for (int i = 0; i < push.rows_size() && !push.has_objection(); ++i) {
    if (const auto found = carrier.find_non_finite(request.rows[i].values)) {
      object(contents.wire().tables(push.rows(i).table()).name(), found->second);
    }
  }
}

}  // namespace

void add_gradients(exchange& request, const catalog& contents, const std::vector<gradient>& gradients,
                   int trainer, const request_memory& memory) {
  proto::Push& push = *request.body.mutable_push();
  std::vector<std::pair<int, const array_view*>> dense;
  for (const gradient& given : gradients) {
    if (contents.is_table(given.name)) {
      std::ignore = row_adder{request, contents, trainer, memory.buffers, memory.carrier}.add_gradients(
          given.name, given.keys, given.values);
      push.add_tables(push.rows().rbegin()->table());
    } else {
      check_gradient(
          given,
          contents.spec(dense.emplace_back(contents.parameter_named(given.name), &given.values).first));
    }
  }
  const auto number = [](const auto& entry) { return entry.first; };
  std::ranges::sort(dense, {}, number);
  if (const auto twice = std::ranges::adjacent_find(dense, {}, number); twice != dense.end()) {
    refuse("the push has two gradients for '{}'", contents.name(twice->first));
  }
  for (const auto& [parameter, values] : dense) {
    extend(*push.mutable_spans(), contents, parameter);
  }

  std::map<int, array> borrowed;
  for (const auto& [parameter, values] : dense) {
    const bool may_borrow =
        memory.borrow && is_large(contents, parameter) && values->contiguous() && !values->on_gpu();
    if (auto loan = may_borrow ? memory.borrow(*values) : std::nullopt) {
      borrowed.emplace(parameter, std::move(*loan));
    }
  }
  const auto is_copied = [&](const proto::Span& span) { return !borrowed.contains(span.first()); };
  request.gradients = allocate_spans(push.spans(), contents, memory, is_copied);
  std::vector<array_copier::copy_request> requests;
  auto next = dense.begin();
  for (int i = 0; i < push.spans_size(); ++i) {
    if (!is_copied(push.spans(i))) {
      request.gradients[i] = borrowed.at(next++->first);
      continue;
    }
    std::byte* target = request.gradients[i].writable().writable_data();
    for (; next != dense.end() && next->first < push.spans(i).end(); target += next++->second->size_bytes()) {
      const array_view& values = *next->second;
      if (values.contiguous() && !values.on_gpu() && !memory.gpu) {
        copy_bytes(target, values.data(), values.size_bytes());
      } else {
        requests.push_back({values, {target, values.spec(), {.on_gpu = memory.gpu.has_value()}}});
      }
    }
  }
  memory.carrier.copy(requests);
  if (contents.on_non_finite() != non_finite::ignore) {
    object_if_not_finite(request, contents, trainer, memory.carrier);
  }
}

std::vector<int> add_pull(exchange& request, const catalog& contents, const std::vector<std::string>& names,
                          const request_memory& memory) {
  std::vector<int> asked(names.size());
  std::ranges::transform(names, asked.begin(),
                         [&](const std::string& name) { return contents.parameter_named(name); });
  std::vector<int> sorted = asked;
  std::ranges::sort(sorted);
  proto::Pull& pull = *request.body.mutable_pull();
  pull.set_in_place(true);
  for (const int parameter : sorted) {
    extend(*pull.mutable_spans(), contents, parameter);
  }
  request.targets = allocate_spans(pull.spans(), contents, memory, [](const proto::Span&) { return true; });
  return asked;
}

std::vector<pulled> read_pull(const message<proto::Exchanged>& answer, const proto::Pull& pull,
                              const catalog& contents, std::span<const int> asked) {
  std::vector<int> versions_before{0};
  for (const proto::Span& span : pull.spans()) {
    versions_before.push_back(versions_before.back() + span.end() - span.first());
  }
  std::vector<pulled> parameters;
  parameters.reserve(asked.size());
  for (const int parameter : asked) {
    const auto span = std::ranges::upper_bound(pull.spans(), parameter, {}, &proto::Span::end);
    const auto index = span - pull.spans().begin();
    array values = contents.elements(parameter).of(answer.arrays.at(index), contents.elements(*span));
    parameters.push_back({contents.spec(parameter).shape.size() == 1
                              ? std::move(values)
                              : values.reshaped(contents.spec(parameter).shape),
                          answer.body.versions(versions_before[index] + parameter - span->first())});
  }
  return parameters;
}

}  // namespace troupe
