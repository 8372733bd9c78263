#include "stream/reader.hpp"

#include <system_error>

#include "support/arithmetic.hpp"
#include "support/errors.hpp"
#include "support/system.hpp"

namespace moeq::stream {

Reader::Reader(std::atomic<int64_t>& bytes_read) : bytes_read_(bytes_read) {
    threads_.reserve(kThreads);
    try {
        while (threads_.size() < kThreads) threads_.emplace_back([this] { serve(); });
    } catch (const std::system_error& error) {
        stop();
        fail(Status::out_of_memory, "cannot start a thread to read experts: ", error.what());
    }
}

void Reader::stop() {
    {
        const std::lock_guard lock(mutex_);
        ending_ = true;
    }
    asked_.notify_all();
    for (std::thread& thread : threads_) thread.join();
}

void Reader::start(const DiskFile& file, int64_t offset, int64_t bytes, uint8_t* to, Ticket& ticket) {
    const int64_t each = round_up(ceil_div(bytes, ceil_div(bytes, kPieceBytes)), kSector);
    for (int64_t at = 0; at < bytes; at += each) {
        {
            const std::lock_guard lock(mutex_);
            queue_.push_back({&file, offset + at, std::min(each, bytes - at), to + at, &ticket});
            ++ticket.pending;
        }
        asked_.notify_one();
    }
}

void Reader::wait(Ticket& ticket) {
    if (ticket.pending != 0) {
        std::unique_lock lock(mutex_);
        answered_.wait(lock, [&] { return ticket.pending == 0; });
    }
    if (ticket.error) std::rethrow_exception(ticket.error);
}

void Reader::cancel(Ticket& ticket) {
    if (ticket.pending != 0) {
        std::unique_lock lock(mutex_);
        ticket.pending -=
            static_cast<int>(std::erase_if(queue_, [&](const Piece& one) { return one.ticket == &ticket; }));
        answered_.wait(lock, [&] { return ticket.pending == 0; });
    }
    ticket.error = nullptr;
}

void Reader::serve() {
    become_prompt_helper();
    std::unique_lock lock(mutex_);
    for (;;) {
        asked_.wait(lock, [&] { return ending_ || !queue_.empty(); });
        if (ending_) return;
        const Piece piece = queue_.front();
        queue_.pop_front();
        lock.unlock();
        std::exception_ptr error;
        try {
            piece.file->read(piece.offset, piece.bytes, piece.to);
            bytes_read_ += piece.bytes;
        } catch (const std::exception&) {
            error = std::current_exception();
        }
        lock.lock();
        if (error) piece.ticket->error = error;
        if (--piece.ticket->pending == 0) answered_.notify_all();
    }
}

}  // namespace moeq::stream
