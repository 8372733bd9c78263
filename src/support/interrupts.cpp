#include "support/interrupts.hpp"

#include <utility>

#include "support/stopwatch.hpp"

namespace moeq {
namespace {

thread_local void (*current_check)() = nullptr;
thread_local Clock::time_point last_checked;

}  // namespace

InterruptScope::InterruptScope(void (*check)()) : outer_(std::exchange(current_check, check)) {}

InterruptScope::~InterruptScope() { current_check = outer_; }

void allow_interrupt() {
    if (current_check == nullptr || Clock::now() - last_checked < std::chrono::milliseconds(100)) return;
    last_checked = Clock::now();
    current_check();
}

}  // namespace moeq
