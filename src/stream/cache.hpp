#pragma once

// Which experts are in memory.
//
// An expert is worth the chance that its layer's next token uses it, estimated from its recent and its usual share of
// tokens. Time passes for a layer only when it is called. So the turn of the layers, which defeats LRU when a token's
// experts do not all fit, has no effect, and a whole prompt counts as one token that uses each expert a little.

#include <unistd.h>

#include <list>
#include <optional>

#include "moeq/memory.hpp"
#include "stream/arena.hpp"
#include "stream/shelf.hpp"

namespace moeq::stream {

class Cache;

/// One expert of a shelf.
struct Entry {
    uint8_t* block = nullptr;  ///< Null if it is absent.
    Ticket ticket;
    /// The calls that have used this block.
    int uses = 0;
    bool packed = false;
    /// A call will soon need it, and so it goes only if nothing else can. Or it is in use, and stays.
    enum class Claim : uint8_t { none, wanted, pinned } claim = Claim::none;
    float recent = 0;
    float usual = 0;
};

/// A shelf in a cache. Its banks keep it there.
class Stock {
  public:
    Stock(std::shared_ptr<Cache> cache, int layer, Shelf shelf);
    Stock(const Stock&) = delete;
    ~Stock();

    Cache& cache() const { return *cache_; }
    /// Only while the cache is locked, as for all that follows.
    const Entry& operator[](int64_t expert) const { return entries_[expert]; }
    void claim(int64_t expert, Entry::Claim claim);
    /// Of a call with this many tokens, whose rows for each expert start at `begins`.
    void learn(std::span<const int32_t> begins, int64_t tokens);

    const int layer;
    Shelf shelf;

  private:
    friend class Cache;

    struct Candidate {
        float worth;
        int64_t expert;
    };
    /// Among those that are present and not claimed. Its worth is infinite if there is none.
    Candidate least_worth();

    std::shared_ptr<Cache> cache_;
    std::vector<Entry> entries_;
    int64_t calls_ = 0;
    std::optional<Candidate> least_;
};

class Cache {
  public:
    explicit Cache(std::optional<int64_t> budget);
    Cache(const Cache&) = delete;
    ~Cache();

    CacheStats stats();
    /// One that is open already, if it is the same.
    std::shared_ptr<const DiskFile> open(const std::filesystem::path& path);

    /// One call at a time uses a cache. All that follows needs this.
    std::unique_lock<std::mutex> lock();

    /// Makes sure of the memory and the threads.
    void prepare();
    int64_t capacity() const { return session_->arena.bytes(); }
    /// Those of the next layer that has any.
    std::vector<Stock*> stocks_after(int layer) const;
    /// Starts to read an absent expert, in place of others that have at most this claim. False if there is no room.
    bool load(Stock& stock, int64_t expert, Entry::Claim most);
    /// After an error the expert is absent.
    void wait_for(Stock& stock, int64_t expert);
    /// Counts a use. An expert is packed at its next, if there is room.
    void use(Stock& stock, int64_t expert, const Workers& workers);
    void evict(Stock& stock, int64_t expert);
    void evict_all();
    void count(bool hit) { ++(hit ? hits_ : misses_); }

    /// What a prompt has asked for ahead of the next call.
    std::vector<std::pair<Stock*, int64_t>>& ahead() { return session_->ahead; }

  private:
    friend class Stock;

    /// What a child of fork() cannot use: it has none of the threads, and one may have been in a call.
    struct Session {
        pid_t process = getpid();
        std::mutex turn;
        Arena arena;
        std::unique_ptr<Reader> reader;
        std::vector<std::pair<Stock*, int64_t>> ahead;
    };

    Session& session();
    int64_t budget();
    uint8_t* make_room(const Stock& stock, Entry::Claim most);
    bool evict_least_worth(int layer);
    bool evict_wanted();

    std::atomic<int64_t> budget_;  // -1 until it is decided
    std::atomic<int64_t> streamed_bytes_ = 0, held_bytes_ = 0, hits_ = 0, misses_ = 0, bytes_read_ = 0;
    /// Changed under both the lock and a ForkSafeMutex.
    std::list<Stock*> stocks_;
    std::map<FileVersion, std::weak_ptr<const DiskFile>> files_;
    std::unique_ptr<Session> session_ = std::make_unique<Session>();
};

}  // namespace moeq::stream
