#pragma once

// Copies that the GPU makes by itself, from where the CPU keeps its weights, so that the CPU is free meanwhile.

#include <span>

#include "cuda/runtime.hpp"

namespace moeq::cuda {

/// Pins whole pages for as long as any holder lives. Null if the system refuses: copies then wait for the CPU.
std::shared_ptr<void> share_pin(std::span<const uint8_t> pages);

class Link {
  public:
    /// The stream that the copies are on.
    runtime::Stream stream() const { return stream_.get(); }
    /// Pieces that follow each other on both sides travel as one, so `flush` between those of different pins. The
    /// source must last until the stream has passed.
    void send(uint8_t* to, const void* from, int64_t bytes);
    void flush();

  private:
    struct Piece {
        uint8_t* to;
        const uint8_t* from;
        int64_t bytes;
    };

    std::shared_ptr<void> stream_ = runtime::make_stream();
    Piece open_ = {};
};

}  // namespace moeq::cuda
