#pragma once

#include <dlfcn.h>

#include <initializer_list>
#include <string>

#include "base/error.h"

namespace tokenmill {

// A shared library that only several ranks need. It stays loaded.
class LoadedLibrary {
 public:
  // Takes the first of `files` that loads, or throws `Error` with the advice.
  LoadedLibrary(std::initializer_list<const char*> files, int flags, const char* advice) {
    std::string reason;
    for (const char* file : files) {
      if ((handle_ = dlopen(file, flags)) != nullptr) return;
      if (reason.empty()) reason = dlerror();  // NOLINT(concurrency-mt-unsafe): it is per thread
    }
    fail<Error>("{}; {}", reason, advice);
  }

  template <class T>
  T* find(const char* name) const {
    void* symbol = dlsym(handle_, name);
    require<Error>(symbol != nullptr, "the library that was loaded has no {}", name);
    return reinterpret_cast<T*>(symbol);
  }

 private:
  void* handle_ = nullptr;
};

}  // namespace tokenmill
