// confined CASE: takes a census of SMs in one way. Prints the SM count, 1 if all went well, and the SMs.
#include <cooperative_groups.h>
#include <cuda.h>

#include <cstdio>
#include <string>

constexpr int MOST_SMS = 256;
static bool right = true;

#define CHECK(call)                                            \
    if (int code = (call)) {                                   \
        fprintf(stderr, "%s returned %d\n", #call, code);      \
        right = false;                                         \
    }

__global__ void census(unsigned char *marks, bool meet) {
    unsigned sm;
    asm volatile("mov.u32 %0, %%smid;" : "=r"(sm));
    marks[sm] = 1;
    __nanosleep(20000);
    if (meet) cooperative_groups::this_grid().sync();
}

// Makes a context current through the driver API, for the cases that do.
static void choose_context(const std::string &name) {
    CUcontext context;
    CHECK(cuInit(0));
    if (name == "primary") {
        CHECK(cuDevicePrimaryCtxRetain(&context, 0));
        CHECK(cuCtxPushCurrent(context));
    } else if (name == "own-context") {
        CHECK(cuCtxCreate(&context, nullptr, 0, 0));
        CHECK(cuCtxDestroy(context));
        CHECK(cuCtxCreate(&context, nullptr, CU_CTX_SCHED_BLOCKING_SYNC, 0));
    } else if (name == "own-green") {
        CUdevResource whole, groups[MOST_SMS / 8];
        CUdevResourceDesc description;
        CUgreenCtx green;
        unsigned count = MOST_SMS / 8;
        CHECK(cuDeviceGetDevResource(0, &whole, CU_DEV_RESOURCE_TYPE_SM));
        CHECK(cuDevSmResourceSplitByCount(groups, &count, &whole, nullptr, 0, 8));
        CHECK(cuDevResourceGenerateDesc(&description, groups, count));
        CHECK(cuGreenCtxCreate(&green, description, 0, CU_GREEN_CTX_DEFAULT_STREAM));
        CHECK(cuCtxFromGreenCtx(&context, green));
        CHECK(cuCtxSetCurrent(context));
    }
}

int main(int, char **words) {
    const std::string name = words[1];
    unsigned char *marks, copy[MOST_SMS] = {};
    bool meet = name == "cooperative";
    void *arguments[] = {&marks, &meet};
    cudaDeviceProp device;

    choose_context(name);
    if (name == "reset") {
        CHECK(cudaMalloc(&marks, 1 << 30));
        size_t before, after, total;
        CHECK(cudaMemGetInfo(&before, &total));
        CHECK(cudaDeviceReset());
        CHECK(cudaMemGetInfo(&after, &total));
        right &= after >= before + (1 << 30);
    }
    CHECK(cudaGetDeviceProperties(&device, 0));
    CHECK(cudaMalloc(&marks, MOST_SMS));
    CHECK(cudaMemset(marks, 0, MOST_SMS));
    if (meet) {
        // As many blocks as can be resident at once, which fails if the SM count is too high.
        int each;
        CHECK(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&each, census, 1024, 0));
        CHECK(cudaLaunchCooperativeKernel((void *)census, each * device.multiProcessorCount, 1024, arguments));
    } else if (name == "built-graph") {
        cudaGraph_t graph;
        cudaGraphNode_t node;
        cudaGraphExec_t executable;
        cudaKernelNodeParams kernel = {(void *)census, 2048, 1024, 0, arguments, nullptr};
        CHECK(cudaGraphCreate(&graph, 0));
        CHECK(cudaGraphAddKernelNode(&node, graph, nullptr, 0, &kernel));
        CHECK(cudaGraphInstantiate(&executable, graph));
        CHECK(cudaGraphLaunch(executable, 0));
    } else {
        census<<<2048, 1024>>>(marks, meet);
    }
    CHECK(cudaMemcpy(copy, marks, MOST_SMS, cudaMemcpyDeviceToHost));
    CHECK(cudaGetLastError());
    printf("%d %d", device.multiProcessorCount, right);
    for (int sm = 0; sm < MOST_SMS; sm++) {
        if (copy[sm]) printf(" %d", sm);
    }
}
