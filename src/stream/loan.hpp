#pragma once

#include "stream/cache.hpp"
#include "support/interrupts.hpp"

namespace moeq::stream {

/// The experts of one call, lent in waves: a wave can be multiplied while later ones are read.
///
/// Reads run ahead by a part of the cache, so a prompt displaces no more than that. If it uses most of its layer, they
/// go on into the next.
class Loan {
  public:
    enum class Order { ascending, any };

    /// Of some banks, of which null ones and those that do not stream are left out. Expert e has the rows from
    /// `begins[e]` to the next. With no workers, this is no call: nothing is packed, counted or learnt.
    Loan(std::initializer_list<const Bank*> banks, std::span<const int32_t> begins, int64_t tokens,
         const Workers* workers);
    Loan(const Loan&) = delete;
    ~Loan();

    /// Takes the last wave back, and waits until there is another. It is empty only if no expert is left.
    std::span<const int32_t> next(Order order);
    /// Whether the last wave had all that were left.
    bool is_over() const { return lent_ == experts_.size(); }

  private:
    /// An expert on its way or in use.
    struct Admitted {
        int32_t expert;
        /// What was read for this call.
        int64_t fresh_bytes;
    };

    void claim(int32_t expert, Entry::Claim claim);
    void forget_unwanted_ahead();
    int64_t fresh_bytes(int32_t expert) const;
    bool try_to_admit(int32_t expert);
    void admit();
    void read_ahead();
    bool has_landed(int32_t expert) const;
    void take(const Admitted& one);

    /// A host's check may need a lock of its own, such as Python's, whose holder may be waiting for the cache.
    InterruptScope uninterrupted_{nullptr};
    std::vector<Stock*> stocks_;
    Cache* cache_ = nullptr;
    std::unique_lock<std::mutex> turn_;
    const Workers* workers_;
    std::vector<int32_t> experts_;
    /// Of `experts_`, so many have been admitted, and so many lent.
    size_t admitted_ = 0, lent_ = 0;
    std::vector<Admitted> waiting_;
    std::vector<int32_t> wave_;
    int64_t window_ = 0, in_window_ = 0, wave_bytes_ = 0;
    std::vector<Stock*> next_layer_;
    int64_t next_ahead_ = 0;
};

/// Calls `use()` while one expert of these banks can be read.
void with_expert(std::initializer_list<const Bank*> banks, int64_t expert, const std::function<void()>& use);

}  // namespace moeq::stream
