// The public face of a client: it takes the loop lock, and copies what has to wait for the catalog.

#include <troupe/actors/parameters/client/client_session.hpp>
#include <troupe/actors/parameters/client/row_requests.hpp>
#include <troupe/actors/parameters/client/shard_finder.hpp>
#include <troupe/messages/text/fail.hpp>

namespace troupe {

namespace {

/// Before the loop lock is taken, so that the node goes on meanwhile.
void wait_for_streams(node& home, const std::vector<gradient>& gradients) {
  for (const gradient& given : gradients) {
    if (given.values.stream()) {
      array_copier{home}.wait_for(given.values);
    }
  }
}

}  // namespace

future<parameter_client> parameter_client::connect_async(node& home, const client_options& options) {
  return future_from([&] {
    const node_lock lock{home};
    return find_shards(home, options).then([options](const found_shards& found) {
      const auto opened = std::make_shared<session>(found.shards, options);
      return opened->attach(found.missing).then_result([opened](const result<void>& attached) {
        attached.value();
        return parameter_client{opened};
      });
    });
  });
}

parameter_client::~parameter_client() {
  if (session_) {
    const node_lock lock{session_->home()};
    session_->detach(false);
  }
}

parameter_client::session& parameter_client::own() const {
  if (!session_) {
    fail(errc::invalid_state, "this client has been moved from");
  }
  return *session_;
}

// NOLINTBEGIN(readability-make-member-function-const): they act on the session.
bool parameter_client::begin_init() {
  return detail::block_on([&] { return stand(); });
}

future<bool> parameter_client::begin_init_async() {
  return future_from([&] { return stand(); });
}

future<bool> parameter_client::stand() {
  const bool stands = own().may_initialise();
  const node_lock lock{own().home()};
  return stands ? own().stand() : ready_future<bool>(false);
}

void parameter_client::init(const std::string& name, const array_view& values,
                            const std::optional<optimizer_options>& optimizer) {
  const node_lock lock{own().home()};
  own().add(name, values, optimizer);
}

void parameter_client::init(const table_options& table) {
  const node_lock lock{own().home()};
  own().add(table);
}

future<void> parameter_client::finish_init_async(const service_options& options) {
  return future_from([&] {
    const node_lock lock{own().home()};
    return own().install(options);
  });
}

future<push_outcome> parameter_client::push_async(const std::vector<gradient>& gradients,
                                                  const push_options& options) {
  return push_pull_async(gradients, {}, options).then_result([](const result<round_trip>& made) {
    return made.value().outcome;
  });
}

future<round_trip> parameter_client::push_pull_async(const std::vector<gradient>& gradients,
                                                     const std::vector<std::string>& names,
                                                     const push_options& options) {
  return future_from([&] {
    wait_for_streams(own().home(), gradients);
    const node_lock lock{own().home()};
    if (own().is_ready()) {
      return own().in_turn(false, [&] { return own().push(gradients, names, options, false); });
    }
    std::vector<gradient> copies;
    copies.reserve(gradients.size());
    std::vector<array> memory;
    for (const auto& [name, values, keys] : gradients) {
      copies.push_back({name, memory.emplace_back(array_copier{own().home()}.copy_of(values)),
                        key_span::of(memory.emplace_back(key_array(keys)))});
    }
    return own().in_turn(false, [&held = own(), copies, memory, names, options,
                                 token = std::make_shared<std::shared_ptr<const void>>(own().push_token())] {
      token->reset();
      return held.push(copies, names, options, false);
    });
  });
}

round_trip parameter_client::push_pull(const std::vector<gradient>& gradients,
                                       const std::vector<std::string>& names, const push_options& options) {
  detail::check_may_block().value();
  wait_for_streams(own().home(), gradients);
  bool has_borrowed = false;
  result<round_trip> made = detail::attempt([&] {
    future<round_trip> sent;
    {
      const node_lock lock{own().home()};
      sent = own().is_ready() ? own().push(gradients, names, options, true)
                              : push_pull_async(gradients, names, options);
      has_borrowed = own().shards().has_borrowed();
    }
    return sent.get();
  });
  if (has_borrowed || !made) {
    const node_lock lock{own().home()};
    if (!made) {
      own().connection().copy_newest_gradients();
    }
    own().shards().end_borrowing(static_cast<bool>(made));
  }
  return std::move(made).value();
}

future<std::vector<pulled>> parameter_client::pull_async(const std::vector<std::string>& names) {
  return future_from([&] {
    const node_lock lock{own().home()};
    return own().in_turn(true, [&held = own(), names] { return held.pull(names); });
  });
}

future<pulled> parameter_client::pull_rows_async(const std::string& table, key_span keys) {
  return pull_rows_async({{table, keys}}).then_result([](result<std::vector<pulled>> all) {
    return std::move(all.value().front());
  });
}

future<std::vector<pulled>> parameter_client::pull_rows_async(const std::vector<row_request>& requests) {
  return future_from([&] {
    const node_lock lock{own().home()};
    std::vector<row_request> copies = requests;
    std::vector<array> memory;
    for (row_request& copy : own().is_ready() ? std::span<row_request>{} : copies) {
      copy.keys = key_span::of(memory.emplace_back(key_array(copy.keys)));
    }
    return own().in_turn(
        true, [&held = own(), copies = std::move(copies), memory] { return held.pull_rows(copies); });
  });
}

future<array> parameter_client::keys_async(const std::string& table) {
  return future_from([&] {
    const node_lock lock{own().home()};
    return own().in_turn(true, [&held = own(), table] {
      return held.connection()
          .send(pull_of_keys(held.shards().contents(), table))
          .then_result([](const shard_set::reply& answer) { return answer.value().arrays.at(0); });
    });
  });
}

future<void> parameter_client::load_rows_async(const std::string& table, key_span keys,
                                               const array_view& values) {
  return edit_rows(table, keys, values);
}

future<void> parameter_client::remove_rows_async(const std::string& table, key_span keys) {
  return edit_rows(table, keys, std::nullopt);
}

future<void> parameter_client::edit_rows(const std::string& table, key_span keys,
                                         std::optional<array_view> values) {
  return future_from([&] {
    const node_lock lock{own().home()};
    const array copy = values && !own().is_ready() ? array_copier{own().home()}.copy_of(*values) : array{};
    values = copy.size() > 0 ? array_view{copy} : values;
    return own().in_turn(false, [&held = own(), table, listed = key_array(keys), values, copy] {
      return held.edit_rows(table, key_span::of(listed), values);
    });
  });
}

future<std::int64_t> parameter_client::refresh_async() {
  return future_from([&] {
    const node_lock lock{own().home()};
    return own().in_turn(true, [&held = own()] { return held.refresh(); });
  });
}

array parameter_client::allocate(const array_spec& spec) const {
  return own().home().allocate(spec);
}

std::int64_t parameter_client::last_push() const {
  const node_lock lock{own().home()};
  return own().last_push();
}

void parameter_client::leave() {
  const node_lock lock{own().home()};
  own().detach(true);
}

future<std::filesystem::path> parameter_client::save_async(const std::string& state) {
  return future_from([&] {
    const node_lock lock{own().home()};
    return own().in_turn(false, [&held = own(), state] { return held.save(state); });
  });
}

future<starting_point> parameter_client::origin_async() {
  return future_from([&] {
    const node_lock lock{own().home()};
    return own().in_turn(true, [&held = own()] {
      const message<proto::Service>& service = held.shards().service();
      const std::span state =
          service.arrays.empty() ? std::span<const char>{} : service.arrays.front().values<char>();
      return ready_future<starting_point>(
          starting_point{service.body.first_step(), {state.begin(), state.end()}, service.body.version()});
    });
  });
}
// NOLINTEND(readability-make-member-function-const)

}  // namespace troupe
