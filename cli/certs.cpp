// `troupe certs`.

#include <troupe/cli/commands.hpp>
#include <troupe/cli/output.hpp>
#include <troupe/runtime/links/tls.hpp>
#include <troupe/runtime/os/descriptor.hpp>

#include <arpa/inet.h>
#include <fcntl.h>
#include <openssl/pem.h>
#include <openssl/x509v3.h>

#include <algorithm>
#include <filesystem>
#include <map>
#include <memory>

namespace troupe::cli {
namespace {

using std::filesystem::path;
using key_pointer = std::unique_ptr<EVP_PKEY, decltype(&EVP_PKEY_free)>;
using certificate_pointer = std::unique_ptr<X509, decltype(&X509_free)>;
using bio_pointer = std::unique_ptr<BIO, decltype(&BIO_free)>;

constexpr const char* authority_key_file = "ca.key";
constexpr int authority_days = 3650;

/// So that a host whose clock is behind takes a new certificate too.
constexpr std::chrono::seconds backdating = std::chrono::hours{24};

struct identity {
  key_pointer key{nullptr, EVP_PKEY_free};
  certificate_pointer certificate{nullptr, X509_free};
};

void must(bool succeeded) {
  if (!succeeded) {
    fail(errc::system, "OpenSSL cannot make a certificate");
  }
}

/// Without an issuer it signs itself.
identity issue(const std::string& name, int days, const std::map<int, std::string>& extensions,
               const identity* issuer) {
  identity made{{EVP_PKEY_Q_keygen(nullptr, nullptr, "EC", "P-256"), EVP_PKEY_free}, {X509_new(), X509_free}};
  const identity& signer = issuer != nullptr ? *issuer : made;
  X509* certificate = made.certificate.get();
  const std::unique_ptr<BIGNUM, decltype(&BN_free)> serial{BN_new(), BN_free};
  must(made.key && made.certificate && serial &&
       BN_rand(serial.get(), 127, BN_RAND_TOP_ONE, BN_RAND_BOTTOM_ANY) == 1);
  must(BN_to_ASN1_INTEGER(serial.get(), X509_get_serialNumber(certificate)) != nullptr);
  must(X509_set_version(certificate, X509_VERSION_3) == 1 &&
       X509_set_pubkey(certificate, made.key.get()) == 1);
  must(X509_gmtime_adj(X509_getm_notBefore(certificate), -backdating.count()) != nullptr);
  must(X509_time_adj_ex(X509_getm_notAfter(certificate), days, 0, nullptr) != nullptr);
  must(X509_NAME_add_entry_by_NID(X509_get_subject_name(certificate), NID_commonName, MBSTRING_ASC,
                                  reinterpret_cast<const unsigned char*>(name.c_str()), -1, -1, 0) == 1);
  must(X509_set_issuer_name(certificate, X509_get_subject_name(signer.certificate.get())) == 1);
  X509V3_CTX context{};
  X509V3_set_ctx(&context, signer.certificate.get(), certificate, nullptr, nullptr, 0);
  for (const auto& [kind, value] : extensions) {
    const std::unique_ptr<X509_EXTENSION, decltype(&X509_EXTENSION_free)> extension{
        X509V3_EXT_conf_nid(nullptr, &context, kind, value.c_str()), X509_EXTENSION_free};
    must(extension && X509_add_ext(certificate, extension.get(), -1) == 1);
  }
  must(X509_sign(certificate, signer.key.get(), EVP_sha256()) > 0);
  return made;
}

/// Never replaces a file.
template <class Write>
void write_pem(const path& file, mode_t mode, const Write& write) {
  descriptor opened{
      checked(open(file.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode), "writing " + file.string())};
  const bio_pointer sink{BIO_new_fd(opened.get(), BIO_NOCLOSE), BIO_free};
  if (!sink || write(sink.get()) != 1 || fsync(opened.get()) < 0) {
    const int cause = errno;
    unlink(file.c_str());
    throw system_failure("writing " + file.string(), cause);
  }
  opened.close("writing " + file.string());
}

void save_certificate(const path& file, const identity& owner) {
  write_pem(file, 0644, [&](BIO* sink) { return PEM_write_bio_X509(sink, owner.certificate.get()); });
}

void save_key(const path& file, const identity& owner) {
  write_pem(file, 0600, [&](BIO* sink) {
    return PEM_write_bio_PrivateKey(sink, owner.key.get(), nullptr, nullptr, 0, nullptr, nullptr);
  });
}

void make_folder(const path& folder) {
  if (std::error_code failure; !std::filesystem::create_directories(folder, failure) && failure) {
    refuse("cannot make the folder {}: {}", folder.string(), failure.message());
  }
}

bool is_there(const path& file) {
  std::error_code ignored;
  return std::filesystem::exists(std::filesystem::symlink_status(file, ignored));
}

identity find_or_make_authority(const path& folder, int days) {
  const path certificate = folder / tls_context::authority_file;
  const path key = folder / authority_key_file;
  if (!is_there(certificate) && !is_there(key)) {
    identity made = issue("Troupe CA", std::max(days, authority_days),
                          {{NID_basic_constraints, "critical,CA:TRUE,pathlen:0"},
                           {NID_key_usage, "critical,keyCertSign"},
                           {NID_subject_key_identifier, "hash"}},
                          nullptr);
    make_folder(folder);
    save_key(key, made);
    save_certificate(certificate, made);
    emit(fmt::format("made a CA; no host needs its key, {}\n", key.string()));
    return made;
  }
  const bio_pointer key_source{BIO_new_file(key.c_str(), "r"), BIO_free};
  const bio_pointer certificate_source{BIO_new_file(certificate.c_str(), "r"), BIO_free};
  identity found;
  if (key_source && certificate_source) {
    found.key.reset(PEM_read_bio_PrivateKey(key_source.get(), nullptr, nullptr, nullptr));
    found.certificate.reset(PEM_read_bio_X509(certificate_source.get(), nullptr, nullptr, nullptr));
  }
  if (!found.key || !found.certificate ||
      X509_check_private_key(found.certificate.get(), found.key.get()) != 1) {
    refuse("{} and {} are not a CA's certificate and its key", certificate.string(), key.string());
  }
  return found;
}

/// What a client that checks names, such as Prometheus, may call the host.
std::string alternative_names(const std::string& name) {
  in6_addr bytes{};
  const bool is_ip =
      inet_pton(AF_INET, name.c_str(), &bytes) == 1 || inet_pton(AF_INET6, name.c_str(), &bytes) == 1;
  return name.empty() ? "DNS:troupe" : fmt::format("DNS:troupe,{}:{}", is_ip ? "IP" : "DNS", name);
}

void check_names(const path& folder, const std::vector<std::string>& names) {
  constexpr std::string_view letters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_.:";
  for (const std::string& name : names) {
    if (name.find_first_not_of(letters) != std::string::npos || name.starts_with('.') ||
        name.size() > ub_common_name) {
      refuse("'{}' is not a host name or an IP address of at most {} letters", name, ub_common_name);
    }
    if (std::ranges::count(names, name) > 1) {
      refuse("'{}' is given twice", name);
    }
    for (const char* file : {tls_context::certificate_file, tls_context::key_file}) {
      if (is_there(folder / name / file)) {
        refuse("{} exists; remove it to have it made anew", (folder / name / file).string());
      }
    }
  }
}

}  // namespace

int make_certificates(const certs_flags& flags) {
  const path folder = flags.folder;
  const std::vector<std::string> names = flags.names.empty() ? std::vector<std::string>{""} : flags.names;
  const identity authority = checking_input([&] {
    check_names(folder, names);
    return find_or_make_authority(folder, flags.days);
  });
  for (const std::string& name : names) {
    const path own = name.empty() ? folder : folder / name;
    const identity made = issue(name.empty() ? "troupe" : name, flags.days,
                                {{NID_basic_constraints, "critical,CA:FALSE"},
                                 {NID_key_usage, "critical,digitalSignature"},
                                 {NID_ext_key_usage, "serverAuth,clientAuth"},
                                 {NID_subject_alt_name, alternative_names(name)},
                                 {NID_authority_key_identifier, "keyid"}},
                                &authority);
    make_folder(own);
    if (!is_there(own / tls_context::authority_file)) {
      save_certificate(own / tls_context::authority_file, authority);
    }
    save_key(own / tls_context::key_file, made);
    save_certificate(own / tls_context::certificate_file, made);
    std::ignore = tls_context{own};  // The CA that was there may have expired, or be another.
    emit(fmt::format("made a certificate for {}: use --tls {}\n", counted(flags.days, "day"), own.string()));
  }
  return status_done;
}

}  // namespace troupe::cli
