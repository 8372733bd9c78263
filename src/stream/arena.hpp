#pragma once

#include <map>
#include <set>
#include <vector>

#include "support/pages.hpp"

namespace moeq::stream {

/// Blocks of any size from memory that is never given back, so that taking one costs no page fault. A child of
/// fork() does not have it.
class Arena {
  public:
    int64_t bytes() const { return bytes_; }
    void grow(int64_t bytes);

    /// From the smallest hole that will do. Null if there is none.
    uint8_t* take(int64_t bytes);
    void give_back(uint8_t* block, int64_t bytes);

  private:
    using Holes = std::map<uint8_t*, int64_t>;

    void remove(Holes::iterator hole);

    int64_t bytes_ = 0;
    std::vector<Pages> pages_;
    Holes holes_;
    std::set<std::pair<int64_t, uint8_t*>> by_size_;
};

}  // namespace moeq::stream
