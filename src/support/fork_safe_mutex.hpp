#pragma once

#include <pthread.h>

#include <mutex>

namespace moeq {

/// One mutex for each `Owner` type, for the whole process. fork() waits for it, or a child could inherit it locked by a
/// thread that it does not have. Hold no two at once.
template <class Owner>
class ForkSafeMutex {
  public:
    static std::unique_lock<std::mutex> lock() {
        static_cast<void>(handlers_);
        return std::unique_lock(mutex_);
    }

  private:
    static void release() { mutex_.unlock(); }

    static inline std::mutex mutex_;
    static inline const int handlers_ = pthread_atfork([] { mutex_.lock(); }, release, release);
};

}  // namespace moeq
