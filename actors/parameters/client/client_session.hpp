#pragma once

#include <troupe/actors/checkpoints/saving/checkpoint_writer.hpp>
#include <troupe/actors/devices/device_manager.hpp>
#include <troupe/actors/parameters/client/catalog_builder.hpp>
#include <troupe/actors/parameters/client/request_builder.hpp>
#include <troupe/actors/parameters/client/service_connection.hpp>

namespace troupe {

/// What stands behind a parameter_client, and lives on until its calls have ended. All of it needs the node's
/// loop lock.
class parameter_client::session : public std::enable_shared_from_this<session> {
public:
  session(std::shared_ptr<shard_set> shards, const client_options& options);

  [[nodiscard]] node& home() const { return shards_->home(); }
  [[nodiscard]] shard_set& shards() const noexcept { return *shards_; }
  [[nodiscard]] bool may_initialise() const { return !selector_ || selector_(); }  ///< Needs no loop lock.
  [[nodiscard]] service_connection& connection() const noexcept { return *connection_; }
  [[nodiscard]] std::int64_t last_push() const noexcept { return last_push_; }

  /// While a copy of it lives, a push counts as unanswered.
  [[nodiscard]] std::shared_ptr<const void> push_token() const noexcept { return unanswered_; }

  /// `missing` says why a shard that the options list has not been found.
  [[nodiscard]] future<void> attach(const std::optional<error>& missing);
  void detach(bool stays);

  [[nodiscard]] future<bool> stand();
  void add(const std::string& name, const array_view& values,
           const std::optional<optimizer_options>& optimizer);
  void add(const table_options& table) { drafting().builder.add(table); }
  [[nodiscard]] future<void> install(const service_options& options);

  [[nodiscard]] future<round_trip> push(const std::vector<gradient>& gradients,
                                        const std::vector<std::string>& names, const push_options& options,
                                        bool may_borrow);
  [[nodiscard]] future<std::vector<pulled>> pull(const std::vector<std::string>& names);
  [[nodiscard]] future<std::vector<pulled>> pull_rows(std::span<const row_request> requests);
  /// With no values it removes them.
  [[nodiscard]] future<void> edit_rows(const std::string& table, const key_span& keys,
                                       const std::optional<array_view>& values);
  [[nodiscard]] future<std::int64_t> refresh();
  [[nodiscard]] future<std::filesystem::path> save(const std::string& state);

  /// Whether a call can go to the shards now: the catalog is known, and no earlier call still waits for it.
  [[nodiscard]] bool is_ready() const noexcept { return shards_->is_described() && held_back_ == 0; }

  /// Calls `start` when `is_ready`, and gives its outcome. What it throws fails the future, now as later.
  template <class Start>
  [[nodiscard]] auto in_turn(bool wait, Start start) {
    if (is_ready()) {
      return future_from(std::move(start));
    }
    ++held_back_;
    future<void> described =
        connection_->describe(wait).then_result([self = shared_from_this()](const result<void>& outcome) {
          --self->held_back_;
          outcome.value();
        });
    return described.then([self = shared_from_this(), start = std::move(start)] { return start(); });
  }

private:
  struct draft {
    std::int64_t term;
    catalog_builder builder;
    std::map<std::string, array> values;
  };

  [[nodiscard]] draft& drafting();
  /// The two halves of `install`, once it knows what the folder is.
  [[nodiscard]] future<void> install_own(proto::Service service, const service_options& options);
  [[nodiscard]] future<void> install_served(proto::Service service, const std::filesystem::path& source);
  [[nodiscard]] std::vector<proto::Member> hosts() const;
  /// `fill` adds the gradients or the edits.
  [[nodiscard]] future<round_trip> push(const push_options& options, const std::vector<std::string>& names,
                                        const std::function<void(exchange&)>& fill);
  [[nodiscard]] std::int64_t number_of(std::int64_t id) const;
  [[nodiscard]] std::int64_t pushes() const;
  [[nodiscard]] future<round_trip> send(exchange request, const std::vector<std::string>& names);

  std::shared_ptr<shard_set> shards_;
  std::shared_ptr<service_connection> connection_;
  std::function<bool()> selector_;
  std::vector<int> trainer_ranks_;
  device_manager devices_;
  array_copier copier_;
  array_copier::place results_on_;
  std::optional<draft> draft_;
  std::shared_ptr<checkpoint_writer> writer_;
  buffer_pool gradient_buffers_;
  buffer_pool result_buffers_;
  std::optional<std::int64_t> refreshed_to_;
  int held_back_ = 0;
  bool left_ = false;
  std::int64_t last_push_ = 0;
  std::int64_t last_number_ = 0;
  std::int64_t last_sent_ = 0;  // By this client, and not by one that had its number before.
  std::map<std::int64_t, std::int64_t> numbers_;  // Of the pushes that may be repeated, by id.
  std::shared_ptr<const void> unanswered_ = std::make_shared<int>();  // Each push under way has a copy.
};

}  // namespace troupe
