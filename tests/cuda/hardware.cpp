#include <cuda_runtime_api.h>

#include <memory>

#include "cuda/machine.hpp"
#include "support/errors.hpp"

namespace moeq::test {
namespace {

void check(cudaError_t result) { require(result == cudaSuccess, cudaGetErrorString(result)); }

}  // namespace

bool is_emulated() { return false; }

std::vector<std::string> gpu_kinds() { return {"cuda"}; }

void select_gpu(const std::string& /*kind*/) {}

std::function<void()> capture(void* stream, const std::function<void()>& work) {
    auto* native = static_cast<cudaStream_t>(stream);
    cudaGraph_t graph = nullptr;
    check(cudaStreamBeginCapture(native, cudaStreamCaptureModeGlobal));
    try {
        work();
    } catch (const Error&) {
        if (cudaStreamEndCapture(native, &graph) == cudaSuccess) cudaGraphDestroy(graph);
        throw;
    }
    check(cudaStreamEndCapture(native, &graph));
    cudaGraphExec_t ready = nullptr;
    check(cudaGraphInstantiate(&ready, graph));
    check(cudaGraphDestroy(graph));
    return [native, owned = std::shared_ptr<CUgraphExec_st>(ready, cudaGraphExecDestroy)] {
        check(cudaGraphLaunch(owned.get(), native));
    };
}

}  // namespace moeq::test
