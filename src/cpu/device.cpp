#include "cpu/device.hpp"

#include <pthread.h>

#include "support/errors.hpp"

namespace moeq::cpu {
namespace {

// GNU OpenMP keeps a pool for each thread that has led a region. fork() copies the pool without its threads, and
// the next region led by the forking thread would wait for them for ever.
thread_local bool pool_is_dead = false;
thread_local bool has_pool = false;

void run_openmp(int threads, int workers, void (*work)(void* job, int worker), void* job) {
    [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] { pool_is_dead = has_pool; });
    if (pool_is_dead) {
        fail(Status::unsupported, "OpenMP threads do not survive fork(): in this process use threads=1, or start ",
             "it with spawn or exec");
    }
    has_pool = true;
    // Always the whole team, since GNU OpenMP ends the threads that a smaller one leaves out. Inside another region
    // the team may still be a single thread.
#pragma omp parallel for schedule(static, 1) num_threads(threads)
    for (int worker = 0; worker < workers; ++worker) work(job, worker);
}

}  // namespace

void Device::run(int workers, void (*work)(void* job, int worker), void* job) const {
    if (workers == 1) {
        work(job, 0);
    } else if (executor) {
        executor(workers, work, job);
    } else {
        run_openmp(threads, workers, work, job);
    }
}

}  // namespace moeq::cpu
