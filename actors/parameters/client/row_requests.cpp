#include <troupe/actors/parameters/client/row_requests.hpp>
#include <troupe/messages/text/fail.hpp>

namespace troupe {
namespace {

array copy_rows(const row_adder& adder, std::string_view what, const std::string& table, const key_span& keys,
                const array_view& values) {
  const array_spec wanted = adder.contents.rows_spec(adder.contents.table_named(table), std::ssize(keys));
  if (values.type() != wanted.type || values.size() != wanted.size() ||
      (values.shape().size() == 2 && values.spec() != wanted)) {
    refuse("{} table '{}' is {}, but {} keys need {}", what, table, to_string(values.spec()), keys.size(),
           to_string(wanted));
  }
  array copy = adder.buffers.take(wanted);
  adder.carrier.copy(values, copy.writable());
  return copy;
}

const row_batch& add(const row_adder& adder, const std::string& table, const key_span& keys, array values,
                     bool is_edit) {
  const int number = adder.contents.table_named(table);
  proto::Push::Rows& entry = *adder.request.body.mutable_push()->add_rows();
  entry.set_table(number);
  entry.set_position(adder.position);
  entry.set_is_edit(is_edit);
  return adder.request.rows.emplace_back(key_array(keys), std::move(values));
}

}  // namespace

const row_batch& row_adder::add_gradients(const std::string& table, const key_span& keys,
                                          const array_view& values) const {
  return take_gradients(table, keys, copy_rows(*this, "the gradient of", table, keys, values));
}

const row_batch& row_adder::take_gradients(const std::string& table, const key_span& keys,
                                           array values) const {
  return add(*this, table, keys, std::move(values), false);
}

void row_adder::load(const std::string& table, const key_span& keys, const array_view& values) const {
  array copy = copy_rows(*this, "the matrix for", table, keys, values);
  if (const auto found = carrier.find_non_finite(copy)) {
    refuse("a row for table '{}' is not finite ({})", table, found->second);
  }
  add(*this, table, keys, std::move(copy), true);
}

void row_adder::remove(const std::string& table, const key_span& keys) const {
  add(*this, table, keys, array::allocate({element_type::float32, {std::ssize(keys), 0}}), true);
}

exchange pull_of_rows(const catalog& contents, std::span<const row_request> requests) {
  exchange made;
  for (const auto& [table, keys] : requests) {
    made.body.mutable_pull()->add_tables(contents.table_named(table));
    made.keys.push_back(key_array(keys));
  }
  return made;
}

exchange pull_of_keys(const catalog& contents, const std::string& table) {
  exchange made;
  made.body.mutable_pull()->set_listed(contents.table_named(table));
  return made;
}

}  // namespace troupe
