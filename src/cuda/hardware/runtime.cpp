#include "cuda/runtime.hpp"

#include <cuda_runtime_api.h>

#include "support/errors.hpp"

namespace moeq::cuda::runtime {
namespace {

void check(cudaError_t result, const char* call) {
    if (result == cudaSuccess) return;
    cudaGetLastError();  // or the host's next check would find it
    fail(result == cudaErrorMemoryAllocation ? Status::out_of_memory : Status::unsupported, "CUDA: ", call, ": ",
         cudaGetErrorString(result));
}
#define MOEQ_CHECK(function, ...) check(function(__VA_ARGS__), #function)

/// For destructors, which may run after the driver has shut down, and have no one to tell.
void dismiss(cudaError_t result) {
    if (result != cudaSuccess) cudaGetLastError();
}

void check_allocation(cudaError_t result, size_t bytes, const char* where, const char* purpose) {
    if (result != cudaErrorMemoryAllocation) return check(result, "allocating");
    cudaGetLastError();
    fail(Status::out_of_memory, "cannot allocate ", bytes, " bytes of ", where, " memory for ", purpose);
}

/// While a stream is captured, CUDA refuses to allocate unless the thread says that it knows what it is doing.
class DespiteCapture {
  public:
    DespiteCapture() { dismiss(cudaThreadExchangeStreamCaptureMode(&mode_)); }
    DespiteCapture(const DespiteCapture&) = delete;
    ~DespiteCapture() { dismiss(cudaThreadExchangeStreamCaptureMode(&mode_)); }

  private:
    cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

cudaStream_t native(Stream stream) { return static_cast<cudaStream_t>(stream); }
cudaEvent_t native(const Event& event) { return static_cast<cudaEvent_t>(event.get()); }
const void* native(AnyKernel kernel) { return reinterpret_cast<const void*>(kernel); }

}  // namespace

int device_count(std::string& why) {
    int count = 0;
    const cudaError_t result = cudaGetDeviceCount(&count);
    dismiss(result);
    why = cudaGetErrorString(result);
    return result == cudaSuccess ? count : 0;
}

Properties properties(int device) {
    cudaDeviceProp all{};
    MOEQ_CHECK(cudaGetDeviceProperties, &all, device);
    if (all.major < 8) fail(Status::unsupported, all.name, " is sm_", all.major, all.minor, ", and moeq needs sm_80");
    return {all.name, all.multiProcessorCount, static_cast<int>(all.sharedMemPerMultiprocessor),
            static_cast<int>(all.sharedMemPerBlockOptin)};
}

int architecture_of(AnyKernel kernel) {
    cudaFuncAttributes attributes{};
    MOEQ_CHECK(cudaFuncGetAttributes, &attributes, native(kernel));
    return attributes.ptxVersion;
}

void allow_shared_bytes(AnyKernel kernel, int bytes) {
    MOEQ_CHECK(cudaFuncSetAttribute, native(kernel), cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
}

UseDevice::UseDevice(int device) : device_(device) {
    MOEQ_CHECK(cudaGetDevice, &previous_);
    if (previous_ != device_) MOEQ_CHECK(cudaSetDevice, device_);
}

UseDevice::~UseDevice() {
    if (previous_ != device_) dismiss(cudaSetDevice(previous_));
}

Memory allocate(size_t bytes, const char* purpose) {
    const DespiteCapture allowed;
    void* memory = nullptr;
    check_allocation(cudaMalloc(&memory, bytes), bytes, "GPU", purpose);
    return {static_cast<uint8_t*>(memory), [](uint8_t* held) {
                const DespiteCapture also_allowed;
                dismiss(cudaFree(held));
            }};
}

Memory allocate_pinned(size_t bytes, const char* purpose) {
    const DespiteCapture allowed;
    void* memory = nullptr;
    check_allocation(cudaMallocHost(&memory, bytes), bytes, "pinned", purpose);
    return {static_cast<uint8_t*>(memory), [](uint8_t* held) {
                const DespiteCapture also_allowed;
                dismiss(cudaFreeHost(held));
            }};
}

std::shared_ptr<void> pin(const void* pages, size_t bytes) {
    const DespiteCapture allowed;
    void* memory = const_cast<void*>(pages);
    const cudaError_t result = cudaHostRegister(memory, bytes, cudaHostRegisterPortable);
    dismiss(result);
    if (result != cudaSuccess) return {};
    return {memory, [](void* held) {
                const DespiteCapture also_allowed;
                dismiss(cudaHostUnregister(held));
            }};
}

Memory allocate_on(Stream stream, size_t bytes) {
    void* memory = nullptr;
    check_allocation(cudaMallocAsync(&memory, bytes, native(stream)), bytes, "GPU", "a copy of an argument");
    int device = 0;
    MOEQ_CHECK(cudaGetDevice, &device);
    return {static_cast<uint8_t*>(memory), [stream, device](uint8_t* held) {
                int current = device;
                dismiss(cudaGetDevice(&current));
                dismiss(cudaSetDevice(device));  // whose default stream it may be
                dismiss(cudaFreeAsync(held, native(stream)));
                dismiss(cudaSetDevice(current));
            }};
}

int device_of(const void* pointer) {
    cudaPointerAttributes attributes{};
    MOEQ_CHECK(cudaPointerGetAttributes, &attributes, pointer);
    return attributes.type == cudaMemoryTypeDevice || attributes.type == cudaMemoryTypeManaged ? attributes.device : -1;
}

void copy(void* to, const void* from, size_t bytes, Stream stream) {
    MOEQ_CHECK(cudaMemcpyAsync, to, from, bytes, cudaMemcpyDefault, native(stream));
}

void copy_rows(void* to, size_t to_stride, const void* from, size_t from_stride, size_t bytes, size_t rows,
               Stream stream) {
    if (rows == 1 || (to_stride == bytes && from_stride == bytes)) return copy(to, from, rows * bytes, stream);
    MOEQ_CHECK(cudaMemcpy2DAsync, to, to_stride, from, from_stride, bytes, rows, cudaMemcpyDefault, native(stream));
}

std::shared_ptr<void> make_stream() {
    cudaStream_t stream = nullptr;
    MOEQ_CHECK(cudaStreamCreateWithFlags, &stream, cudaStreamNonBlocking);
    return {stream, [](cudaStream_t held) { dismiss(cudaStreamDestroy(held)); }};
}

bool is_per_thread(Stream stream) { return native(stream) == cudaStreamPerThread; }

bool is_capturing(Stream stream) {
    cudaStreamCaptureStatus status{};
    MOEQ_CHECK(cudaStreamIsCapturing, native(stream), &status);
    return status != cudaStreamCaptureStatusNone;
}

std::function<void()> capture(Stream stream, const std::function<void()>& work) {
    cudaGraph_t graph = nullptr;
    MOEQ_CHECK(cudaStreamBeginCapture, native(stream), cudaStreamCaptureModeGlobal);
    try {
        work();
    } catch (...) {
        dismiss(cudaStreamEndCapture(native(stream), &graph));
        if (graph != nullptr) dismiss(cudaGraphDestroy(graph));
        throw;
    }
    MOEQ_CHECK(cudaStreamEndCapture, native(stream), &graph);
    const std::shared_ptr<CUgraph_st> recorded(graph, [](cudaGraph_t held) { dismiss(cudaGraphDestroy(held)); });
    cudaGraphExec_t ready = nullptr;
    MOEQ_CHECK(cudaGraphInstantiate, &ready, graph);
    const std::shared_ptr<CUgraphExec_st> owned(ready,
                                                [](cudaGraphExec_t held) { dismiss(cudaGraphExecDestroy(held)); });
    return [stream, owned] { MOEQ_CHECK(cudaGraphLaunch, owned.get(), native(stream)); };
}

void call_on_host(void (*function)(void*), void* argument, Stream stream) {
    MOEQ_CHECK(cudaLaunchHostFunc, native(stream), function, argument);
}

Event make_event(bool timed) {
    cudaEvent_t event = nullptr;
    MOEQ_CHECK(cudaEventCreateWithFlags, &event, timed ? cudaEventDefault : cudaEventDisableTiming);
    return {event, [](cudaEvent_t held) { dismiss(cudaEventDestroy(held)); }};
}

void record(const Event& event, Stream stream) { MOEQ_CHECK(cudaEventRecord, native(event), native(stream)); }

void order_after(const Event& event, Stream stream) {
    MOEQ_CHECK(cudaStreamWaitEvent, native(stream), native(event), 0);
}

void wait_for(const Event& event) { MOEQ_CHECK(cudaEventSynchronize, native(event)); }

void wait_for(Stream stream) { MOEQ_CHECK(cudaStreamSynchronize, native(stream)); }

void wait_for_device() { check(cudaDeviceSynchronize(), "cudaDeviceSynchronize"); }

double seconds_between(const Event& earlier, const Event& later) {
    float milliseconds = 0;
    MOEQ_CHECK(cudaEventElapsedTime, &milliseconds, native(earlier), native(later));
    return 1e-3 * milliseconds;
}

void launch(const Launch& launch, const Bound& bound) {
    cudaLaunchAttribute attribute{};
    attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attribute.val.programmaticStreamSerializationAllowed = 1;
    require(launch.blocks <= INT32_MAX, "a launch of ", launch.blocks, " blocks is too large");
    const cudaLaunchConfig_t config{
        dim3(launch.blocks),   dim3(launch.threads), static_cast<size_t>(launch.shared_bytes),
        native(launch.stream), &attribute,           launch.dependent ? 1U : 0U};
    void* arguments[] = {const_cast<void*>(bound.job)};
    MOEQ_CHECK(cudaLaunchKernelExC, &config, native(bound.kernel), arguments);
}

}  // namespace moeq::cuda::runtime
