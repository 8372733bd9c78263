#include "stream/loan.hpp"

#include <algorithm>

#include "support/errors.hpp"

namespace moeq::stream {
namespace {

using Claim = Entry::Claim;

/// Reads run ahead by this part of the cache, and by some experts at least.
constexpr int64_t kPartsOfCache = 8, kLeastAhead = 3;
/// No reads start during a wave, so it takes only a part of those that have.
constexpr int64_t kWavesInWindow = 3;

}  // namespace

Loan::Loan(std::initializer_list<const Bank*> banks, std::span<const int32_t> begins, int64_t tokens,
           const Workers* workers)
    : workers_(workers) {
    int64_t expert_bytes = 0;
    for (const Bank* bank : banks) {
        if (bank == nullptr || !bank->stock || std::ranges::count(stocks_, bank->stock.get()) != 0) continue;
        require(cache_ == nullptr || cache_ == &bank->stock->cache(), "the matrices stream through different caches");
        cache_ = &stocks_.emplace_back(bank->stock.get())->cache();
        expert_bytes += bank->stock->shelf.block_bytes();
    }
    const auto experts = static_cast<int32_t>(begins.size() - 1);
    for (int32_t expert = 0; expert < experts; ++expert) {
        if (begins[expert + 1] != begins[expert]) experts_.push_back(expert);
    }
    waiting_.reserve(experts_.size());
    wave_.reserve(experts_.size());

    turn_ = cache_->lock();
    cache_->prepare();
    window_ = std::max(cache_->capacity() / kPartsOfCache, kLeastAhead * expert_bytes);
    if (tokens > 1 && 2 * std::ssize(experts_) > experts) next_layer_ = cache_->stocks_after(stocks_[0]->layer);
    for (Stock* stock : stocks_) {
        if (workers_ != nullptr) stock->learn(begins, tokens);
    }
    for (const auto& [stock, expert] : cache_->ahead()) stock->claim(expert, Claim::none);
    for (const int32_t expert : experts_) claim(expert, Claim::wanted);
    forget_unwanted_ahead();
}

Loan::~Loan() {
    for (const int32_t expert : experts_) claim(expert, Claim::none);
    // After an error, the reads that are under way must not hand theirs to the next call.
    for (const Admitted& one : waiting_) {
        for (Stock* stock : stocks_) {
            if ((*stock)[one.expert].uses == 0) cache_->evict(*stock, one.expert);
        }
    }
}

void Loan::claim(int32_t expert, Claim claim) {
    for (Stock* stock : stocks_) stock->claim(expert, claim);
}

/// They would hold up the reads that are needed. The last first, which are least likely to have begun.
void Loan::forget_unwanted_ahead() {
    for (auto& ahead = cache_->ahead(); !ahead.empty(); ahead.pop_back()) {
        const auto [stock, expert] = ahead.back();
        const Entry& entry = (*stock)[expert];
        const bool is_our_layer = stock->layer == stocks_[0]->layer && std::ranges::count(stocks_, stock) == 0;
        if (entry.claim == Claim::none && !is_our_layer && (entry.ticket.pending != 0 || entry.ticket.error))
            cache_->evict(*stock, expert);
    }
}

int64_t Loan::fresh_bytes(int32_t expert) const {
    int64_t bytes = 0;
    for (const Stock* stock : stocks_) bytes += (*stock)[expert].uses == 0 ? stock->shelf.block_bytes() : 0;
    return bytes;
}

bool Loan::try_to_admit(int32_t expert) {
    claim(expert, Claim::pinned);
    const Claim most = waiting_.empty() ? Claim::wanted : Claim::none;
    const auto is_on_its_way = [&](Stock* stock) {
        return (*stock)[expert].block != nullptr || cache_->load(*stock, expert, most);
    };
    if (std::ranges::all_of(stocks_, is_on_its_way)) return true;
    claim(expert, Claim::wanted);
    return false;
}

/// In order, so that the expert that is needed first never waits for room that later ones hold.
void Loan::admit() {
    for (; admitted_ < experts_.size(); ++admitted_) {
        const int32_t expert = experts_[admitted_];
        if (in_window_ != 0 && in_window_ + fresh_bytes(expert) > window_) return;
        if (!try_to_admit(expert)) {
            if (!waiting_.empty()) return;
            cache_->evict_all();  // the expert's own blocks may have left only holes that are too small
            if (!try_to_admit(expert)) {
                fail(Status::out_of_memory, "a ram_budget of ", cache_->stats().budget,
                     " bytes is too small for one expert, which takes ", fresh_bytes(expert));
            }
        }
        in_window_ += waiting_.emplace_back(Admitted{expert, fresh_bytes(expert)}).fresh_bytes;
    }
    read_ahead();
}

void Loan::read_ahead() {
    for (; !next_layer_.empty() && next_ahead_ < next_layer_[0]->shelf.experts(); ++next_ahead_) {
        for (Stock* stock : next_layer_) {
            if (next_ahead_ >= stock->shelf.experts() || (*stock)[next_ahead_].claim != Claim::none) continue;
            if ((*stock)[next_ahead_].block == nullptr) {
                if (in_window_ + stock->shelf.block_bytes() > window_ ||
                    !cache_->load(*stock, next_ahead_, Claim::none))
                    return;
                in_window_ += stock->shelf.block_bytes();
            }
            cache_->ahead().emplace_back(stock, next_ahead_);
            stock->claim(next_ahead_, Claim::wanted);
        }
    }
}

bool Loan::has_landed(int32_t expert) const {
    return std::ranges::all_of(stocks_, [&](const Stock* stock) { return (*stock)[expert].ticket.pending == 0; });
}

void Loan::take(const Admitted& one) {
    for (Stock* stock : stocks_) {
        cache_->wait_for(*stock, one.expert);
        if (workers_ != nullptr) cache_->use(*stock, one.expert, *workers_);
    }
    if (workers_ != nullptr) cache_->count(one.fresh_bytes == 0);
    wave_.push_back(one.expert);
    wave_bytes_ += one.fresh_bytes;
    ++lent_;
}

std::span<const int32_t> Loan::next(Order order) {
    for (const int32_t expert : wave_) claim(expert, Claim::none);
    wave_.clear();
    in_window_ -= std::exchange(wave_bytes_, 0);
    admit();

    const auto is_ready = [&](const Admitted& one) { return has_landed(one.expert); };
    if (order == Order::any) std::ranges::stable_partition(waiting_, is_ready);
    size_t count = 0;
    for (; count < waiting_.size(); ++count) {
        const bool is_full = wave_bytes_ + waiting_[count].fresh_bytes > window_ / kWavesInWindow;
        if (count != 0 && (is_full || !is_ready(waiting_[count]))) break;
        take(waiting_[count]);
    }
    waiting_.erase(waiting_.begin(), waiting_.begin() + static_cast<ptrdiff_t>(count));
    return wave_;
}

void with_expert(std::initializer_list<const Bank*> banks, int64_t expert, const std::function<void()>& use) {
    if (!any_streams(banks)) return use();
    std::vector<int32_t> begins(expert + 2);
    begins.back() = 1;
    Loan loan(banks, begins, 0, nullptr);
    loan.next(Loan::Order::any);
    use();
}

}  // namespace moeq::stream
