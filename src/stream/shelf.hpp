#pragma once

#include <functional>

#include "cpu/device.hpp"
#include "stream/reader.hpp"
#include "weights/bank.hpp"

namespace moeq::stream {

/// Bytes of a file.
struct Extent {
    std::shared_ptr<const DiskFile> file;  ///< Null if they lie in none.
    int64_t offset = 0;
    int64_t bytes = 0;
};

using FindExtent = std::function<Extent(std::span<const std::byte>)>;

/// Matrices whose experts are read together: where each expert lies in the files, and how it lies in a block of the
/// cache. A block holds it as the files do, in whole sectors, or packed.
class Shelf {
  public:
    /// The weights must be valid.
    Shelf(std::span<const Weights> matrices, const FindExtent& find, const cpu::Device& device);

    int64_t experts() const { return std::ssize(reads_); }
    int64_t block_bytes() const { return block_bytes_; }
    /// Its panels are in whatever block was last given to `read` or `pack`.
    const Bank& bank(size_t matrix) const { return matrices_[matrix].bank; }

    void read(int64_t expert, uint8_t* block, Reader& reader, Ticket& ticket);
    /// From the block that it was read to.
    void pack(int64_t expert, uint8_t* block, const Workers& workers);

  private:
    /// In a block.
    struct Offsets {
        int64_t data = 0;
        int64_t scales = -1;  ///< Or they stay in memory.
    };
    struct Matrix {
        Bank bank;
        std::vector<Bank::Lent> lent;
        std::vector<Offsets> as_read;
        Offsets packed;
    };

    void plan_reads(std::span<const Weights> matrices, const FindExtent& find, int64_t expert);

    std::vector<Matrix> matrices_;
    /// For each expert. They follow each other in its block.
    std::vector<std::vector<Extent>> reads_;
    int64_t block_bytes_ = 0;
};

}  // namespace moeq::stream
