#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

#include "stream/disk_file.hpp"

namespace moeq::stream {

/// Some reads that are waited for together.
struct Ticket {
    std::atomic<int> pending = 0;
    /// To be looked at when none is pending.
    std::exception_ptr error;
};

/// Keeps the disk busy from threads of its own, which take reads in the order of asking. They only wait, and so leave
/// the cores to the kernels.
class Reader {
  public:
    /// Many of these in flight fill a drive's queues, even for one expert.
    static constexpr int64_t kPieceBytes = 1 << 20;
    static constexpr int kThreads = 8;

    explicit Reader(std::atomic<int64_t>& bytes_read);
    Reader(const Reader&) = delete;
    ~Reader() { stop(); }

    void start(const DiskFile& file, int64_t offset, int64_t bytes, uint8_t* to, Ticket& ticket);
    /// Throws what the reads did.
    void wait(Ticket& ticket);
    /// Drops the reads that have not begun, waits for the others, and forgets their errors.
    void cancel(Ticket& ticket);

  private:
    struct Piece {
        const DiskFile* file;
        int64_t offset;
        int64_t bytes;
        uint8_t* to;
        Ticket* ticket;
    };

    void serve();
    void stop();

    std::atomic<int64_t>& bytes_read_;
    std::mutex mutex_;
    std::condition_variable asked_, answered_;
    std::deque<Piece> queue_;
    bool ending_ = false;
    std::vector<std::thread> threads_;
};

}  // namespace moeq::stream
