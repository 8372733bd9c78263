// metal/runtime.hpp on Apple's Metal. It needs macOS 13, for GPU addresses in plain structs, and an Apple GPU from the
// M1 on, for SIMD-group matrices. Objects are counted by ARC, and every entry has a pool, since callers have none.

#include "metal/runtime.hpp"

#import <Metal/Metal.h>
#include <unistd.h>

#include "metal/jobs.hpp"
#include "support/arithmetic.hpp"
#include "support/errors.hpp"

namespace moeq::metal::runtime {
namespace {

static_assert(sizeof(msl::Grid) == sizeof(MTLDispatchThreadgroupsIndirectArguments));

struct Session {
    id<MTLDevice> device;
    id<MTLCommandQueue> queue;
    id<MTLLibrary> library;
};

const Session& session_of(const Device& device) { return *static_cast<const Session*>(device.handle.get()); }

Handle hold(id object) { return {(__bridge_retained void*)object, CFRelease}; }

template <class Object>
Object held(const Handle& handle) {
    return (__bridge Object)handle.get();
}

[[noreturn]] void fail_to(const std::string& action, NSError* error) {
    const bool memory =
        [error.domain isEqualToString:MTLCommandBufferErrorDomain] && error.code == MTLCommandBufferErrorOutOfMemory;
    fail(memory ? Status::out_of_memory : Status::unsupported, "Metal could not ", action, ": ",
         error != nil ? error.localizedDescription.UTF8String : "it gave no reason");
}

/// MTLCreateSystemDefaultDevice is nil in a program that does not link Core Graphics.
id<MTLDevice> find_device() {
    for (id<MTLDevice> device in MTLCopyAllDevices()) {
        if ([device supportsFamily:MTLGPUFamilyApple7]) return device;
    }
    return nil;
}

void encode(id<MTLComputeCommandEncoder> encoder, const Dispatch& dispatch, id<MTLBuffer> written) {
    [encoder setComputePipelineState:held<id<MTLComputePipelineState>>(dispatch.pipeline)];
    [encoder setBytes:dispatch.job.data() length:dispatch.job.size() atIndex:0];  // for under 4 KB
    [encoder setThreadgroupMemoryLength:dispatch.shared_bytes atIndex:0];
    // Buffers that are reached by address must be named, or they may not be resident.
    [encoder useResource:written usage:MTLResourceUsageRead | MTLResourceUsageWrite];
    for (const Buffer& buffer : dispatch.reads) {
        [encoder useResource:held<id<MTLBuffer>>(buffer.handle) usage:MTLResourceUsageRead];
    }
    const MTLSize threads = MTLSizeMake(dispatch.threads, 1, 1);
    if (dispatch.grid_offset) {
        [encoder dispatchThreadgroupsWithIndirectBuffer:written
                                   indirectBufferOffset:*dispatch.grid_offset
                                  threadsPerThreadgroup:threads];
    } else {
        [encoder dispatchThreadgroups:MTLSizeMake(dispatch.width, dispatch.height, 1) threadsPerThreadgroup:threads];
    }
}

}  // namespace

std::string why_no_device() {
    @autoreleasepool {
        return find_device() != nil ? "" : "there is no GPU of the Apple 7 family (M1) or later";
    }
}

Device open(const char* source) {
    @autoreleasepool {
        const auto session = std::make_shared<Session>();
        session->device = find_device();
        session->queue = [session->device newCommandQueue];
        if (session->queue == nil) fail_to("make a command queue", nil);
        MTLCompileOptions* options = [MTLCompileOptions new];
        options.languageVersion = MTLLanguageVersion3_0;
        // Fast math assumes that there is no NaN or infinity. The successor of this property needs macOS 15.
#pragma clang diagnostic push
#pragma clang diagnostic ignored "-Wdeprecated-declarations"
        options.fastMathEnabled = NO;
#pragma clang diagnostic pop
        NSError* error = nil;  // warnings set it too, so only a nil result is a failure
        session->library = [session->device newLibraryWithSource:@(source) options:options error:&error];
        if (session->library == nil) fail_to("compile the kernels", error);
        return {session, session->device.name.UTF8String};
    }
}

Buffer wrap(const Device& device, const Pages& pages) {
    @autoreleasepool {
        id<MTLDevice> gpu = session_of(device).device;
        const size_t length = round_up(pages.size(), getpagesize());  // it takes whole pages of one mapping
        if (length > gpu.maxBufferLength) {
            fail(Status::out_of_memory, "a buffer of ", length, " bytes is over Metal's limit, ", gpu.maxBufferLength);
        }
        const Pages kept = pages;  // by the block, for as long as Metal has the buffer
        id<MTLBuffer> buffer = [gpu newBufferWithBytesNoCopy:pages.data()
                                                      length:length
                                                     options:MTLResourceStorageModeShared
                                                 deallocator:^(void*, NSUInteger) {
                                                   static_cast<void>(kept);
                                                 }];
        if (buffer == nil) fail(Status::out_of_memory, "Metal could not map ", length, " bytes");
        return {hold(buffer), buffer.gpuAddress};
    }
}

Handle make_pipeline(const Device& device, const char* kernel, std::span<const int32_t> constants) {
    @autoreleasepool {
        const Session& session = session_of(device);
        MTLFunctionConstantValues* values = [MTLFunctionConstantValues new];
        [values setConstantValues:constants.data() type:MTLDataTypeInt withRange:NSMakeRange(0, constants.size())];
        NSError* error = nil;
        id<MTLFunction> function = [session.library newFunctionWithName:@(kernel) constantValues:values error:&error];
        if (function == nil) fail_to(concat("specialize ", kernel), error);
        id<MTLComputePipelineState> pipeline = [session.device newComputePipelineStateWithFunction:function
                                                                                             error:&error];
        if (pipeline == nil) fail_to(concat("make a pipeline of ", kernel), error);
        if (pipeline.threadExecutionWidth != msl::kLanes) {
            fail(Status::unsupported, "this GPU's SIMD-groups have ", pipeline.threadExecutionWidth,
                 " threads, not 32");
        }
        return hold(pipeline);
    }
}

double run(const Device& device, std::span<const Dispatch> dispatches, const Buffer& written) {
    @autoreleasepool {
        // The limit falls with a kernel's registers. It is checked first, since an encoder must not be left open.
        for (const Dispatch& dispatch : dispatches) {
            const auto most = held<id<MTLComputePipelineState>>(dispatch.pipeline).maxTotalThreadsPerThreadgroup;
            if (static_cast<NSUInteger>(dispatch.threads) > most) {
                fail(Status::unsupported, "a tile needs ", dispatch.threads, " threads, and this GPU allows ", most);
            }
        }
        id<MTLCommandBuffer> commands = [session_of(device).queue commandBuffer];
        // In a serial encoder, a dispatch sees what the earlier ones wrote.
        id<MTLComputeCommandEncoder> encoder = [commands computeCommandEncoderWithDispatchType:MTLDispatchTypeSerial];
        if (encoder == nil) fail_to("make a command encoder", nil);
        for (const Dispatch& dispatch : dispatches) encode(encoder, dispatch, held<id<MTLBuffer>>(written.handle));
        [encoder endEncoding];
        [commands commit];
        [commands waitUntilCompleted];
        if (commands.status != MTLCommandBufferStatusCompleted) fail_to("run the kernels", commands.error);
        return commands.GPUEndTime - commands.GPUStartTime;
    }
}

}  // namespace moeq::metal::runtime
