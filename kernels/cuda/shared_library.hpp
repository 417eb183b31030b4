#pragma once

#include <troupe/messages/text/fail.hpp>

#include <dlfcn.h>

#include <initializer_list>

namespace troupe::gpu {

/// A library that a program can start without. It stays loaded.
class shared_library {
public:
  /// Takes the first that loads.
  shared_library(std::initializer_list<const char*> files) {
    for (const auto* next = files.begin(); handle_ == nullptr && next != files.end(); ++next) {
      handle_ = dlopen(*next, RTLD_NOW | RTLD_LOCAL);
    }
    if (handle_ == nullptr) {
      fail(errc::not_found, "cannot load {}",
           dlerror());  // NOLINT(concurrency-mt-unsafe): glibc's is per thread.
    }
  }

  template <class Function>
  [[nodiscard]] Function* find(const char* name) const {
    void* found = dlsym(handle_, name);
    if (found == nullptr) {
      fail(errc::not_found, "the installed CUDA libraries lack {}", name);
    }
    return reinterpret_cast<Function*>(found);
  }

private:
  void* handle_ = nullptr;
};

}  // namespace troupe::gpu
