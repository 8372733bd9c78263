#include "emulation/copies.hpp"

#include <cstring>
#include <vector>

#include "cuda/machine.hpp"
#include "emulation/threads.hpp"

namespace moeq::emulation {
namespace {

struct Copy {
    uint8_t* to;
    const uint8_t* from;
    int bytes;
    const Barrier* barrier;
};

std::vector<Copy> under_way;

}  // namespace

void start_copy(uint8_t* to, const uint8_t* from, int bytes, Barrier* barrier) {
    if ((reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from) | bytes) % 16 != 0)
        fault("a misaligned copy");
    std::memset(to, 0xFF, bytes);
    under_way.push_back({to, from, bytes, barrier});
}

void commit_copies(Barrier* barrier, int bytes) {
    for (const Copy& copy : under_way) bytes -= copy.barrier == barrier ? copy.bytes : 0;
    if (bytes != 0 || barrier->half_phases++ % 2 != 0) fault("a barrier expects other bytes than are copied");
}

void wait_for_copies(Barrier* barrier, int parity) {
    while (barrier->half_phases % 4 == 2U * parity) wait_for_change(barrier->half_phases);
    if (barrier->half_phases % 4 != 2U * parity + 1) return;
    for (const Copy& copy : under_way) {
        if (copy.barrier == barrier && !test::faults.bulk_copies_are_wrong) std::memcpy(copy.to, copy.from, copy.bytes);
    }
    std::erase_if(under_way, [&](const Copy& copy) { return copy.barrier == barrier; });
    ++barrier->half_phases;
}

void check_no_copies_are_left() {
    if (!under_way.empty()) fault("a block ended with copies under way");
}

}  // namespace moeq::emulation
