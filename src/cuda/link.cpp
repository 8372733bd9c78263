#include "cuda/link.hpp"

#include <map>
#include <mutex>
#include <utility>

namespace moeq::cuda {

std::shared_ptr<void> share_pin(std::span<const uint8_t> pages) {
    struct Pin {
        std::shared_ptr<void> held;
        int holders = 0;
    };
    struct Pins {
        std::mutex mutex;
        std::map<const uint8_t*, Pin> by_address;
    };
    // CUDA pins a page only once, and layers may share their weights. Each holder keeps this until it has gone.
    static const auto pins = std::make_shared<Pins>();
    std::unique_lock lock(pins->mutex);
    Pin& pin = pins->by_address[pages.data()];
    if (!pin.held) pin.held = runtime::pin(pages.data(), pages.size());
    if (!pin.held) return {};
    ++pin.holders;
    lock.unlock();
    return {&pin, [all = pins, address = pages.data()](Pin* mine) {
                const std::lock_guard also(all->mutex);
                if (--mine->holders == 0) all->by_address.erase(address);
            }};
}

void Link::send(uint8_t* to, const void* from, int64_t bytes) {
    if (to != open_.to + open_.bytes || from != open_.from + open_.bytes) flush();
    if (open_.bytes == 0) open_ = {to, static_cast<const uint8_t*>(from), 0};
    open_.bytes += bytes;
}

void Link::flush() {
    const Piece piece = std::exchange(open_, {});
    if (piece.bytes != 0) runtime::copy(piece.to, piece.from, piece.bytes, stream());
}

}  // namespace moeq::cuda
