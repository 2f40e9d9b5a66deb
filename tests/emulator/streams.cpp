// Emulates the driver's streams, events and graphs. Work runs as late as possible, when something waits for it, so that
// a missing wait gives a wrong result.

#include <cuda.h>

#include <chrono>
#include <deque>
#include <memory>
#include <thread>
#include <vector>

#include "emulator.h"

using namespace emulator;

struct CUgraph_st {
    std::vector<Work> work;
    std::vector<Work> releases;
    int allocations = 0;
    bool runs_at_launch = false;
    CUstream launched_on = nullptr;
};

struct CUstream_st {
    std::deque<Work> queue;
    size_t started = 0;
    size_t finished = 0;
    int priority = 0;
    CUgraph capture = nullptr;

    size_t end() const { return started + queue.size(); }

    void run_until(size_t end) {
        while (started < end) {
            Work work = std::move(queue.front());
            queue.pop_front();
            started++;
            work();
            finished++;
        }
    }
};

struct CUevent_st {
    CUstream stream;
    // The event is done once this many items of the stream's work have finished.
    size_t end;
    // When the stream reached the event, if the event has timing enabled.
    std::shared_ptr<std::chrono::steady_clock::time_point> time;
    std::thread::id recorder;

    bool is_done() const { return !stream || stream->finished >= end; }
};

// Streams are never deleted, because events may outlive them.
static std::vector<CUstream> streams;

static CUstream checked_stream(void* stream) {
    require_context();
    if (uintptr_t(stream) <= uintptr_t(CU_STREAM_PER_THREAD)) fail("a default stream is not ordered with rlhf's");
    return (CUstream)stream;
}

namespace emulator {

bool is_capturing(void* stream) { return checked_stream(stream)->capture; }

void enqueue(void* stream, Work work) {
    GlobalLock lock;
    if (is_capturing(stream)) {
        checked_stream(stream)->capture->work.push_back(std::move(work));
    } else {
        checked_stream(stream)->queue.push_back(std::move(work));
    }
}

void drain(void* stream) {
    GlobalLock lock;
    if (is_capturing(stream)) fail("a stream that is being captured cannot be waited for");
    checked_stream(stream)->run_until(checked_stream(stream)->end());
}

void count_in_graph(void* stream, int change, Work release) {
    GlobalLock lock;
    checked_stream(stream)->capture->allocations += change;
    checked_stream(stream)->capture->releases.push_back(release);
}

void run_at_launch(void* stream) { checked_stream(stream)->capture->runs_at_launch = true; }

}  // namespace emulator

CUresult cuStreamCreate(CUstream* stream, unsigned) {
    GlobalLock lock;
    *stream = new CUstream_st;
    streams.push_back(*stream);
    return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
    GlobalLock lock;
    trace("wait");
    drain(stream);
    return has_crashed ? CUDA_ERROR_ILLEGAL_ADDRESS : CUDA_SUCCESS;
}

CUresult cuStreamSetAttribute(CUstream stream, CUstreamAttrID attribute, const CUstreamAttrValue* value) {
    GlobalLock lock;
    REQUIRE(attribute == CU_STREAM_ATTRIBUTE_PRIORITY);
    checked_stream(stream)->priority = value->priority;
    return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream) { return cuStreamSynchronize(stream); }

CUresult cuCtxSynchronize() {
    GlobalLock lock;
    for (CUstream stream : streams) drain(stream);
    return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
    GlobalLock lock;
    *event = new CUevent_st();
    if (!(flags & CU_EVENT_DISABLE_TIMING)) (*event)->time = std::make_shared<std::chrono::steady_clock::time_point>();
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
    GlobalLock lock;
    delete event;
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    GlobalLock lock;
    REQUIRE(!is_capturing(stream));
    if (event->time) enqueue(stream, [time = event->time] { *time = std::chrono::steady_clock::now(); });
    *event = {stream, stream->end(), event->time, std::this_thread::get_id()};
    return CUDA_SUCCESS;
}

// To another thread, such as the watchdog, an event looks done unless a hang has been injected. On a real GPU, work
// that nothing blocks would soon finish.
CUresult cuEventQuery(CUevent event) {
    GlobalLock lock;
    if (event->recorder != std::this_thread::get_id() && !will_hang) return CUDA_SUCCESS;
    return event->is_done() ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

// The trace says whether more work is queued behind the event, which would keep a real GPU busy while the host wakes
// up.
CUresult cuEventSynchronize(CUevent event) {
    GlobalLock lock;
    if (event->is_done()) return CUDA_SUCCESS;
    trace(event->end < event->stream->end() ? "wait with work behind" : "wait");
    event->stream->run_until(event->end);
    return has_crashed ? CUDA_ERROR_ILLEGAL_ADDRESS : CUDA_SUCCESS;
}

CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
    GlobalLock lock;
    REQUIRE(start->time && end->time && start->is_done() && end->is_done());
    *milliseconds = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
    return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
    GlobalLock lock;
    REQUIRE(!is_capturing(stream));
    if (event->stream) enqueue(stream, [event = *event] { event.stream->run_until(event.end); });
    return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) {
    GlobalLock lock;
    REQUIRE(!is_capturing(stream));
    trace("capture");
    stream->capture = new CUgraph_st;
    return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
    GlobalLock lock;
    *status = is_capturing(stream) ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
    return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
    GlobalLock lock;
    trace("captured");
    *graph = std::exchange(stream->capture, nullptr);
    if ((*graph)->allocations) fail("a tensor outlives the graph that allocated it");
    return CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph, unsigned long long) {
    GlobalLock lock;
    *executable = (CUgraphExec)graph;
    return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
    GlobalLock lock;
    trace("graph");
    if (stream->priority < 0) trace("high priority");
    for (const Work& work : CUgraph(executable)->work) enqueue(stream, work);
    CUgraph(executable)->launched_on = stream;
    if (CUgraph(executable)->runs_at_launch) drain(stream);
    return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
    GlobalLock lock;
    if (CUstream stream = CUgraph(executable)->launched_on) stream->run_until(stream->end());
    return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) {
    GlobalLock lock;
    for (Work& release : graph->releases) release();
    delete graph;
    return CUDA_SUCCESS;
}
