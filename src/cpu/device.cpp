#include "cpu/device.hpp"

#include <omp.h>
#include <pthread.h>

namespace moeq::cpu {
namespace {

// fork() copies GNU OpenMP's pool without its threads, and the child's next region would wait for them for ever.
// Pausing first lets the pool go, whoever started it, and each process starts a new one when it needs to.
[[maybe_unused]] const int kForkHandler =
    pthread_atfork([] { omp_pause_resource_all(omp_pause_soft); }, nullptr, nullptr);

}  // namespace

void Device::run(int workers, void (*work)(void* job, int worker), void* job) const {
    if (workers == 1) return work(job, 0);
    if (executor) return executor(workers, work, job);
    // Always the whole team, since GNU OpenMP ends the threads that a smaller one leaves out.
#pragma omp parallel for schedule(static, 1) num_threads(threads)
    for (int worker = 0; worker < workers; ++worker) work(job, worker);
}

}  // namespace moeq::cpu
