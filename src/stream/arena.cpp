#include "stream/arena.hpp"

#include <sys/mman.h>

namespace moeq::stream {

void Arena::grow(int64_t bytes) {
    uint8_t* memory = pages_.emplace_back(bytes, "the cache of experts").data();
#ifdef MADV_DONTFORK
    madvise(memory, bytes, MADV_DONTFORK);  // or a child would keep every page that its parent replaces
#endif
    give_back(memory, bytes);
    bytes_ += bytes;
}

void Arena::remove(Holes::iterator hole) {
    by_size_.erase({hole->second, hole->first});
    holes_.erase(hole);
}

uint8_t* Arena::take(int64_t bytes) {
    const auto found = by_size_.lower_bound({bytes, nullptr});
    if (found == by_size_.end()) return nullptr;
    const auto [size, block] = *found;
    remove(holes_.find(block));
    if (size > bytes) give_back(block + bytes, size - bytes);
    return block;
}

void Arena::give_back(uint8_t* block, int64_t bytes) {
    if (const auto after = holes_.find(block + bytes); after != holes_.end()) {
        bytes += after->second;
        remove(after);
    }
    if (const auto next = holes_.lower_bound(block); next != holes_.begin()) {
        if (const auto before = std::prev(next); before->first + before->second == block) {
            block = before->first;
            bytes += before->second;
            remove(before);
        }
    }
    holes_.emplace(block, bytes);
    by_size_.emplace(bytes, block);
}

}  // namespace moeq::stream
