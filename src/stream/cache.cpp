#include "stream/cache.hpp"

#include <algorithm>
#include <cmath>

#include "moeq/expert_cache.hpp"
#include "support/errors.hpp"
#include "support/fork_safe_mutex.hpp"
#include "support/system.hpp"

namespace moeq::stream {
namespace {

using Claim = Entry::Claim;

// Fitted to the routing of three trained models, where they matter little: other values miss a few percent more.
constexpr float kRecentWeight = 0.3F, kUsualWeight = 0.02F, kPartOfRecent = 0.3F;
/// An expert of the layer whose turn has just passed holds its memory longest before it can be of use.
constexpr float kDiscountForATurn = 0.3F;

}  // namespace

Stock::Stock(std::shared_ptr<Cache> cache, int layer, Shelf shelf)
    : layer(layer), shelf(std::move(shelf)), cache_(std::move(cache)), entries_(this->shelf.experts()) {
    const auto turn = cache_->lock();
    const auto no_fork = ForkSafeMutex<Cache>::lock();
    cache_->stocks_.insert(std::ranges::upper_bound(cache_->stocks_, layer, {}, &Stock::layer), this);
    cache_->streamed_bytes_ += this->shelf.experts() * this->shelf.block_bytes();
}

Stock::~Stock() {
    const auto turn = cache_->lock();
    for (int64_t expert = 0; expert < shelf.experts(); ++expert) cache_->evict(*this, expert);
    std::erase_if(cache_->ahead(), [&](const auto& one) { return one.first == this; });
    const auto no_fork = ForkSafeMutex<Cache>::lock();
    cache_->stocks_.remove(this);
    cache_->streamed_bytes_ -= shelf.experts() * shelf.block_bytes();
}

void Stock::claim(int64_t expert, Claim claim) {
    entries_[expert].claim = claim;
    least_.reset();
}

void Stock::learn(std::span<const int32_t> begins, int64_t tokens) {
    const float of_mean = 1 / static_cast<float>(++calls_);  // until there is a past to forget
    for (size_t expert = 0; expert < entries_.size(); ++expert) {
        // Never quite 0, or long disuse would end in subnormals.
        const float share =
            1e-9F + static_cast<float>(begins[expert + 1] - begins[expert]) / static_cast<float>(tokens);
        Entry& entry = entries_[expert];
        entry.recent += (share - entry.recent) * std::max(kRecentWeight, of_mean);
        entry.usual += (share - entry.usual) * std::max(kUsualWeight, of_mean);
    }
    least_.reset();
}

Stock::Candidate Stock::least_worth() {
    if (least_) return *least_;
    Candidate least{INFINITY, 0};
    for (int64_t expert = 0; expert < shelf.experts(); ++expert) {
        const Entry& entry = entries_[expert];
        const float worth = kPartOfRecent * entry.recent + (1 - kPartOfRecent) * entry.usual;
        if (entry.block != nullptr && entry.claim == Claim::none && worth < least.worth) least = {worth, expert};
    }
    return least_.emplace(least);
}

Cache::Cache(std::optional<int64_t> budget) : budget_(budget.value_or(-1)) {
    require(budget.value_or(1) > 0, "ram_budget must be positive");
}

Cache::~Cache() {
    if (session_->process != getpid()) [[maybe_unused]]
        const Session* left_to_the_parent = session_.release();
}  // NOLINT(clang-analyzer-cplusplus.NewDeleteLeaks)

int64_t Cache::budget() {
    if (int64_t undecided = -1; budget_ == undecided) {
        const std::optional<int64_t> spare = spare_memory();
        if (!spare) fail(Status::unsupported, "this system does not tell how much memory is spare: set a ram_budget");
        budget_.compare_exchange_strong(undecided, default_ram_budget(*spare / local_ranks()));
    }
    return budget_;
}

CacheStats Cache::stats() { return {budget(), streamed_bytes_, held_bytes_, hits_, misses_, bytes_read_}; }

std::shared_ptr<const DiskFile> Cache::open(const std::filesystem::path& path) {
    auto file = std::make_shared<const DiskFile>(path);
    const auto no_fork = ForkSafeMutex<Cache>::lock();
    std::erase_if(files_, [](const auto& known) { return known.second.expired(); });
    std::weak_ptr<const DiskFile>& known = files_[file->version()];
    if (auto shared = known.lock()) return shared;
    known = file;
    return file;
}

Cache::Session& Cache::session() {
    const auto no_fork = ForkSafeMutex<Cache>::lock();
    if (session_->process == getpid()) return *session_;
    [[maybe_unused]] const Session* left_to_the_parent = std::exchange(session_, std::make_unique<Session>()).release();
    for (Stock* stock : stocks_) {
        for (Entry& entry : stock->entries_) std::construct_at(&entry);
        stock->least_.reset();
    }
    held_bytes_ = 0;
    return *session_;  // NOLINT(clang-analyzer-cplusplus.NewDeleteLeaks)
}

std::unique_lock<std::mutex> Cache::lock() { return std::unique_lock(session().turn); }

void Cache::prepare() {
    if (!session_->reader) session_->reader = std::make_unique<Reader>(bytes_read_);
    // With all experts present, one block more lets each be packed.
    int64_t largest = 0;
    for (const Stock* stock : stocks_) largest = std::max(largest, stock->shelf.block_bytes());
    const int64_t more = std::min(budget(), streamed_bytes_ + largest) / kSector * kSector - capacity();
    if (more > 0) session_->arena.grow(more);
}

std::vector<Stock*> Cache::stocks_after(int layer) const {
    const auto first = std::ranges::upper_bound(stocks_, layer, {}, &Stock::layer);
    if (first == stocks_.end()) return {};
    return {first, std::ranges::upper_bound(stocks_, (*first)->layer, {}, &Stock::layer)};
}

bool Cache::evict_least_worth(int layer) {
    const int turn = stocks_.back()->layer - stocks_.front()->layer + 1;
    Stock* owner = nullptr;
    float least = INFINITY;
    for (Stock* stock : stocks_) {
        const auto wait = static_cast<float>((stock->layer - layer - 1 + turn) % turn) / static_cast<float>(turn);
        const float worth = stock->least_worth().worth / (1 + kDiscountForATurn * wait);
        if (worth < least) least = worth, owner = stock;
    }
    if (owner != nullptr) evict(*owner, owner->least_worth().expert);
    return owner != nullptr;
}

/// Calls take experts in order, so the last is wanted latest.
bool Cache::evict_wanted() {
    Stock* owner = nullptr;
    int64_t last = -1;
    for (Stock* stock : stocks_) {
        for (int64_t expert = stock->shelf.experts() - 1; expert > last; --expert) {
            if ((*stock)[expert].block != nullptr && (*stock)[expert].claim == Claim::wanted)
                owner = stock, last = expert;
        }
    }
    if (owner != nullptr) evict(*owner, last);
    return owner != nullptr;
}

uint8_t* Cache::make_room(const Stock& stock, Claim most) {
    for (;;) {
        if (uint8_t* block = session_->arena.take(stock.shelf.block_bytes())) return block;
        if (!evict_least_worth(stock.layer) && (most == Claim::none || !evict_wanted())) return nullptr;
    }
}

bool Cache::load(Stock& stock, int64_t expert, Claim most) {
    Entry& entry = stock.entries_[expert];
    entry.block = make_room(stock, most);
    if (entry.block == nullptr) return false;
    held_bytes_ += stock.shelf.block_bytes();
    try {
        stock.shelf.read(expert, entry.block, *session_->reader, entry.ticket);
    } catch (...) {
        evict(stock, expert);
        throw;
    }
    return true;
}

void Cache::wait_for(Stock& stock, int64_t expert) {
    Entry& entry = stock.entries_[expert];
    try {
        // One that was read ahead may have failed long ago.
        if (entry.ticket.pending == 0 && std::exchange(entry.ticket.error, nullptr))
            stock.shelf.read(expert, entry.block, *session_->reader, entry.ticket);
        session_->reader->wait(entry.ticket);
    } catch (...) {
        evict(stock, expert);
        throw;
    }
}

void Cache::use(Stock& stock, int64_t expert, const Workers& workers) {
    Entry& entry = stock.entries_[expert];
    if (entry.packed || entry.uses++ == 0) return;
    uint8_t* block = make_room(stock, Claim::none);
    if (block == nullptr) return;
    stock.shelf.pack(expert, block, workers);
    entry.packed = true;
    session_->arena.give_back(std::exchange(entry.block, block), stock.shelf.block_bytes());
}

void Cache::evict(Stock& stock, int64_t expert) {
    Entry& entry = stock.entries_[expert];
    if (entry.block == nullptr) return;
    session_->reader->cancel(entry.ticket);
    entry.uses = 0;
    entry.packed = false;
    stock.least_.reset();
    held_bytes_ -= stock.shelf.block_bytes();
    session_->arena.give_back(std::exchange(entry.block, nullptr), stock.shelf.block_bytes());
}

void Cache::evict_all() {
    for (Stock* stock : stocks_) {
        for (int64_t expert = 0; expert < stock->shelf.experts(); ++expert) evict(*stock, expert);
    }
}

}  // namespace moeq::stream
