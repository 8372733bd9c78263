#pragma once

#include <atomic>
#include <cstddef>
#include <list>
#include <span>

#include "support/arithmetic.hpp"
#include "support/fork_safe_mutex.hpp"
#include "support/pages.hpp"

namespace moeq {

/// Hands out consecutive, cache-line-aligned, uninitialized arrays. Without memory it only adds up their sizes.
class Carver {
  public:
    explicit Carver(uint8_t* memory = nullptr) : memory_(memory) {}

    template <class T>
    T* take(int64_t count) {
        const size_t offset = used_;
        used_ += round_up(static_cast<size_t>(count) * sizeof(T), 64);
        return memory_ != nullptr ? reinterpret_cast<T*>(memory_ + offset) : nullptr;
    }
    size_t used() const { return used_; }

  private:
    uint8_t* memory_;
    size_t used_ = 0;
};

/// Buffers that only grow, one for each call in progress, so that a warm call allocates nothing.
class ScratchPool {
  public:
    class Lease {
      public:
        /// Calls `layout(Carver&)` twice: to learn the size, then with the memory.
        template <class Layout>
        Lease(ScratchPool& pool, Layout layout) : Lease(pool) {
            Carver sizing;
            layout(sizing);
            Pages& pages = held_.front();
            if (pages.size() < sizing.used()) {
                pool.bytes_ -= pages.size();
                pages = Pages();
                pages = Pages(round_up(sizing.used(), 1 << 16), "scratch");
                pool.bytes_ += pages.size();
            }
            Carver carver(pages.data());
            layout(carver);
        }
        Lease(const Lease&) = delete;
        Lease& operator=(const Lease&) = delete;
        ~Lease() {
            const auto lock = ForkSafeMutex<ScratchPool>::lock();
            pool_.idle_.splice(pool_.idle_.begin(), held_);
        }

      private:
        explicit Lease(ScratchPool& pool) : pool_(pool) {
            const auto lock = ForkSafeMutex<ScratchPool>::lock();
            if (pool.idle_.empty()) pool.idle_.emplace_back();
            held_.splice(held_.begin(), pool.idle_, pool.idle_.begin());
        }

        ScratchPool& pool_;
        std::list<Pages> held_;  // list nodes move between lists without allocating
    };

    size_t bytes() const { return bytes_; }

  private:
    std::list<Pages> idle_;
    std::atomic<size_t> bytes_ = 0;
};

}  // namespace moeq
