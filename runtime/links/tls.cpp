// OpenSSL keeps its errors in a queue for each thread, where one link's would be taken for another's. So the
// queue is cleared before every call, and after every failure.

#include <troupe/messages/text/fail.hpp>
#include <troupe/runtime/links/tls.hpp>

#include <openssl/err.h>
#include <openssl/hmac.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>

#include <algorithm>
#include <optional>
#include <string_view>
#include <vector>

namespace troupe {
namespace {

/// Several records for one system call.
constexpr std::size_t write_batch_size = std::size_t{256} << 10;
constexpr std::size_t read_buffer_size = std::size_t{256} << 10;

std::string take_openssl_error() {
  const auto code = ERR_peek_error();
  const char* reason = ERR_reason_error_string(code);
  ERR_clear_error();
  if (ERR_SYSTEM_ERROR(code)) {
    return std::generic_category().message(ERR_GET_REASON(code));
  }
  return reason != nullptr ? reason : "OpenSSL gives no reason";
}

class openssl_stream final : public tls_stream {
public:
  openssl_stream(SSL_CTX& context, std::shared_ptr<const tls_context::shared_key> key,
                 std::unique_ptr<stream> plain, link_role role, std::uint64_t records_per_key)
      : plain_{std::move(plain)},
        key_{std::move(key)},
        session_{SSL_new(&context), SSL_free},
        records_per_key_{records_per_key} {
    BIO* bridge = session_ ? BIO_new(bridge_method()) : nullptr;
    if (bridge == nullptr) {
      fail(errc::system, "starting TLS: {}", take_openssl_error());
    }
    BIO_set_data(bridge, this);
    BIO_set_init(bridge, 1);
    SSL_set_bio(session_.get(), bridge, bridge);
    if (key_ && role == link_role::dialler) {
      SSL_set_psk_client_callback(session_.get(), offer_key);
    } else if (key_) {
      SSL_set_psk_server_callback(session_.get(), give_key);
      SSL_set_verify(session_.get(), SSL_VERIFY_NONE,
                     nullptr);  // With no certificate, it serves only the key's holders.
    }
    role == link_role::dialler ? SSL_set_connect_state(session_.get()) : SSL_set_accept_state(session_.get());
  }

  result<bool> establish() override {
    const result<std::size_t> done = perform([this](std::size_t* count) {
      *count = 1;
      return SSL_do_handshake(session_.get());
    });
    send();
    return done ? result<bool>{done.value() == 1 && outgoing_.empty()} : done.failure();
  }

  [[nodiscard]] session_mark mark() const override {
    constexpr std::string_view label = "EXPORTER-Channel-Binding";
    session_mark bytes{};
    if (SSL_export_keying_material(session_.get(), reinterpret_cast<unsigned char*>(bytes.data()),
                                   bytes.size(), label.data(), label.size(), nullptr, 0, 0) != 1) {
      fail(errc::system, "TLS: {}", take_openssl_error());
    }
    return bytes;
  }

  result<std::size_t> read(std::span<std::byte> target) override {
    result<std::size_t> taken = perform(
        [&](std::size_t* count) { return SSL_read_ex(session_.get(), target.data(), target.size(), count); });
    if (sealed_ == 0) {  // Reading may have led to an alert, or to a part of the handshake.
      send();
    }
    accepted_ = accepted_ || (taken && taken.value() > 0);
    return taken;
  }

  result<std::size_t> write(std::span<const std::byte> source) override { return write_both(source, {}); }

  /// Bytes count as written only when their records have left, so that nothing waits here for a caller who
  /// is done.
  result<std::size_t> write_both(std::span<const std::byte> first,
                                 std::span<const std::byte> second) override {
    if (sealed_ == 0) {
      seal(first);
      seal(sealed_ == first.size() ? second : std::span<const std::byte>{});
    }
    send();
    if (const std::optional<error>& cause = write_failure_ ? write_failure_ : failure_) {
      return *cause;
    }
    const std::size_t count = outgoing_.empty() ? std::min(sealed_, first.size() + second.size()) : 0;
    sealed_ -= count;
    return count;
  }

  void on_ready(std::function<void()> callback) override { plain_->on_ready(std::move(callback)); }
  [[nodiscard]] std::string local_host() const override { return plain_->local_host(); }
  [[nodiscard]] bool is_broken() const override { return plain_->is_broken(); }
  void retry_every(duration longest) override { plain_->retry_every(longest); }

private:
  static const BIO_METHOD* bridge_method() {
    static const BIO_METHOD* const method = [] {
      BIO_METHOD* made = BIO_meth_new(BIO_get_new_index() | BIO_TYPE_SOURCE_SINK, "troupe stream");
      BIO_meth_set_read_ex(made, read_plain);
      BIO_meth_set_write_ex(made, write_plain);
      BIO_meth_set_ctrl(made,
                        [](BIO*, int command, long, void*) { return command == BIO_CTRL_FLUSH ? 1L : 0L; });
      return made;
    }();
    return method;
  }

  /// Under TLS 1.3 OpenSSL uses a key from these two with SHA-256, and so with AES-128-GCM.
  static unsigned give_key(SSL* session, const char* /*identity*/, unsigned char* target, unsigned room) {
    const tls_context::shared_key& key =
        *static_cast<openssl_stream*>(BIO_get_data(SSL_get_rbio(session)))->key_;
    return room < key.size() ? 0 : static_cast<unsigned>(std::ranges::copy(key, target).out - target);
  }

  static unsigned offer_key(SSL* session, const char* /*hint*/, char* identity, unsigned identity_room,
                            unsigned char* target, unsigned room) {
    OPENSSL_strlcpy(identity, "troupe", identity_room);
    return give_key(session, identity, target, room);
  }

  static int read_plain(BIO* bridge, char* target, std::size_t size, std::size_t* count) {
    auto& self = *static_cast<openssl_stream*>(BIO_get_data(bridge));
    const result<std::size_t> taken = self.plain_->read(std::as_writable_bytes(std::span{target, size}));
    if (!taken) {
      self.failure_ = taken.failure();
    }
    *count = taken ? taken.value() : 0;
    BIO_clear_retry_flags(bridge);
    BIO_set_flags(bridge, *count == 0 ? BIO_FLAGS_READ | BIO_FLAGS_SHOULD_RETRY : 0);
    return *count > 0 ? 1 : 0;
  }

  static int write_plain(BIO* bridge, const char* source, std::size_t size, std::size_t* count) {
    std::vector<char>& outgoing = static_cast<openssl_stream*>(BIO_get_data(bridge))->outgoing_;
    outgoing.insert(outgoing.end(), source, source + size);
    *count = size;
    BIO_clear_retry_flags(bridge);
    return 1;
  }

  void seal(std::span<const std::byte> source) {
    const std::size_t size = std::min(source.size(), write_batch_size);
    if (size == 0) {
      return;
    }
    if (records_ >= records_per_key_ && SSL_key_update(session_.get(), SSL_KEY_UPDATE_NOT_REQUESTED) == 1) {
      records_ = 0;
    }
    if (perform(
            [&](std::size_t* count) { return SSL_write_ex(session_.get(), source.data(), size, count); })) {
      sealed_ += size;
      records_ += ((size - 1) / SSL3_RT_MAX_PLAIN_LENGTH) + 1;
    }
  }

  /// A failure is kept from OpenSSL, so that what the peer has sent can still be read.
  void send() {
    while (sent_ < outgoing_.size() && !write_failure_) {
      const result<std::size_t> count = plain_->write(std::as_bytes(std::span{outgoing_}).subspan(sent_));
      if (!count) {
        write_failure_ = count.failure();
      } else if (count.value() == 0) {
        return;
      } else {
        sent_ += count.value();
      }
    }
    outgoing_.clear();
    sent_ = 0;
  }

  template <class Call>
  result<std::size_t> perform(const Call& call) {
    if (failure_) {
      return *failure_;
    }
    ERR_clear_error();
    std::size_t count = 0;
    const int status = call(&count);
    if (status == 1) {
      return count;
    }
    if (const int kind = SSL_get_error(session_.get(), status); kind != SSL_ERROR_WANT_READ) {
      failure_ = explain(kind);
    }
    return failure_ ? result<std::size_t>{*failure_} : std::size_t{0};
  }

  [[nodiscard]] error explain(int kind) const {
    const bool is_alert = ERR_GET_REASON(ERR_peek_error()) > SSL_AD_REASON_OFFSET;
    const std::string reason = take_openssl_error();
    if (const auto verdict = SSL_get_verify_result(session_.get()); verdict != X509_V_OK) {
      return make_error(errc::invalid_argument, "its TLS certificate is refused: {}",
                        X509_verify_cert_error_string(verdict));
    }
    if (is_alert && !accepted_ && !key_) {
      return make_error(errc::invalid_argument, "it has refused this node's TLS certificate: {}", reason);
    }
    return {errc::lost_peer, kind == SSL_ERROR_ZERO_RETURN ? "the connection was closed" : "TLS: " + reason};
  }

  std::unique_ptr<stream> plain_;
  std::shared_ptr<const tls_context::shared_key> key_;
  std::unique_ptr<SSL, decltype(&SSL_free)> session_;
  std::uint64_t records_per_key_;
  std::uint64_t records_ = 0;
  std::vector<char> outgoing_;  // Records, of which `sent_` bytes have left.
  std::size_t sent_ = 0;
  std::size_t sealed_ = 0;  // The caller's bytes that are in them.
  bool accepted_ = false;   // The peer has sent data, and so has no objection to our certificate.
  std::optional<error> failure_;
  std::optional<error> write_failure_;
};

/// So that a bad certificate is reported by the host that has it, before it connects.
void check_own_certificate(SSL_CTX& context, const std::filesystem::path& file) {
  STACK_OF(X509)* chain = nullptr;
  SSL_CTX_get0_chain_certs(&context, static_cast<void*>(&chain));
  for (const int purpose : {X509_PURPOSE_SSL_SERVER, X509_PURPOSE_SSL_CLIENT}) {
    const std::unique_ptr<X509_STORE_CTX, decltype(&X509_STORE_CTX_free)> check{X509_STORE_CTX_new(),
                                                                                X509_STORE_CTX_free};
    if (!check || X509_STORE_CTX_init(check.get(), SSL_CTX_get_cert_store(&context),
                                      SSL_CTX_get0_certificate(&context), chain) != 1) {
      fail(errc::system, "checking {}: {}", file.string(), take_openssl_error());
    }
    X509_STORE_CTX_set_flags(check.get(), X509_V_FLAG_PARTIAL_CHAIN);
    X509_STORE_CTX_set_purpose(check.get(), purpose);
    if (X509_verify_cert(check.get()) != 1) {
      refuse("{} is not valid for a {} under {}: {}", file.string(),
             purpose == X509_PURPOSE_SSL_SERVER ? "server" : "client", tls_context::authority_file,
             X509_verify_cert_error_string(X509_STORE_CTX_get_error(check.get())));
    }
  }
}

}  // namespace

tls_context::tls_context(std::uint64_t records_per_key)
    : context_{SSL_CTX_new(TLS_method()), SSL_CTX_free}, records_per_key_{records_per_key} {
  SSL_CTX* context = context_.get();
  if (context == nullptr || SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) != 1 ||
      SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256:TLS_AES_256_GCM_SHA384") != 1) {
    fail(errc::system, "starting TLS: {}", take_openssl_error());
  }
  // Each pair of nodes shakes hands on several connections, and the system may prefer a group that takes
  // milliseconds.
  SSL_CTX_set1_groups_list(context, "X25519:P-256");
  ERR_clear_error();  // An OpenSSL that lacks them keeps its own.
  // With a shared key no authority is known, so a peer that shows a certificate in its place is refused.
  SSL_CTX_set_verify(context, SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT, nullptr);
  SSL_CTX_clear_options(context, SSL_OP_ALLOW_NO_DHE_KEX);
  SSL_CTX_set_num_tickets(context, 0);
  SSL_CTX_set_read_ahead(context, 1);
  SSL_CTX_set_default_read_buffer_len(context, read_buffer_size);
}

tls_context tls_context::keyed_by(std::string_view secret) {
  constexpr std::string_view purpose = "troupe tls 1.3 pre-shared key";
  const auto key = std::make_shared<shared_key>();
  if (HMAC(EVP_sha256(), secret.data(), static_cast<int>(secret.size()),
           reinterpret_cast<const unsigned char*>(purpose.data()), purpose.size(), key->data(),
           nullptr) == nullptr) {
    fail(errc::system, "starting TLS: {}", take_openssl_error());
  }
  tls_context made{default_records_per_key};
  made.key_ = key;
  return made;
}

tls_context::tls_context(const std::filesystem::path& folder, std::uint64_t records_per_key)
    : tls_context{records_per_key} {
  SSL_CTX* context = context_.get();
  // A site's intermediate authority is trusted without its root, which would let in far more.
  X509_VERIFY_PARAM_set_flags(SSL_CTX_get0_param(context), X509_V_FLAG_PARTIAL_CHAIN);
  SSL_CTX_set_mode(context, SSL_MODE_NO_AUTO_CHAIN);
  SSL_CTX_set_default_passwd_cb(context, [](char*, int, int, void*) { return 0; });  // It would prompt.

  const auto load = [&](const char* name, const char* what, const auto& read) {
    ERR_clear_error();
    if (read((folder / name).c_str()) != 1) {
      refuse("cannot use {} as {}: {}", (folder / name).string(), what, take_openssl_error());
    }
  };
  load(authority_file, "PEM certificates", std::bind_front(SSL_CTX_load_verify_file, context));
  load(certificate_file, "a PEM certificate", std::bind_front(SSL_CTX_use_certificate_chain_file, context));
  load(key_file, "that certificate's PEM key, with no passphrase", [context](const char* file) {
    return SSL_CTX_use_PrivateKey_file(context, file, SSL_FILETYPE_PEM) == 1
               ? SSL_CTX_check_private_key(context)
               : 0;
  });
  check_own_certificate(*context, folder / certificate_file);
}

std::unique_ptr<tls_stream> tls_context::wrap(std::unique_ptr<stream> plain, link_role role) const {
  return std::make_unique<openssl_stream>(*context_, key_, std::move(plain), role, records_per_key_);
}

}  // namespace troupe
