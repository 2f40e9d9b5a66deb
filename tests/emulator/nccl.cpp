// Emulates NCCL between processes on one host, through files in a temporary folder.
//
// Ranks exchange their data as soon as a collective is launched, because a real GPU makes progress while its host waits
// for MPI. The result is written only when the stream reaches the collective. In a CUDA graph, both happen when the
// graph is launched.
//
// It also enforces two of NCCL's rules: one thread launches all of a process's collectives, and a collective is
// captured in a graph by all of its ranks or by none.

#include <nccl.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <iterator>
#include <map>
#include <numeric>
#include <thread>
#include <vector>

#include "emulator.h"

using namespace emulator;

struct ncclComm {
    std::string folder;
    int rank;
    int ranks;
    // The number of exchanges so far, which names the next one's files.
    int sequence_number;
    bool is_in_graph;
    ncclResult_t error;
};

namespace {

size_t element_size(ncclDataType_t type) {
    if (type == ncclFloat32 || type == ncclUint32) return 4;
    return type == ncclBfloat16 ? 2 : 1;
}

// Returns every rank's `own`. It fails unless all ranks pass the same description of the `call`.
std::vector<std::string> exchange_files(ncclComm_t comm, std::string call, const std::string& own) {
    GlobalLock lock;
    call += comm->is_in_graph ? " in a graph" : "";
    auto path = [&, sequence_number = comm->sequence_number++](int rank) {
        return comm->folder + "/" + std::to_string(sequence_number) + "." + std::to_string(rank);
    };
    trace("nccl " + call.substr(0, call.find(' ')));
    std::ofstream(path(comm->rank) + "~") << call << '\n' << own;
    std::filesystem::rename(path(comm->rank) + "~", path(comm->rank));
    std::vector<std::string> all;
    for (int rank = 0; rank < comm->ranks; rank++) {
        for (int waited = 0; !std::filesystem::exists(path(rank)); waited++, lock.pause()) {
            if (waited > 500'000) fail("a rank has not joined " + call);
        }
        std::ifstream file(path(rank));
        std::string theirs;
        std::getline(file, theirs);
        if (theirs != call) fail("one rank calls " + call + ", and another " + theirs);
        all.emplace_back(std::istreambuf_iterator<char>(file), std::istreambuf_iterator<char>());
    }
    return all;
}

std::string read(const void* from, size_t bytes) {
    require_on_device(from, bytes);
    return {(const char*)from, bytes};
}

// Device addresses, each with the bytes to write there.
using Results = std::vector<std::pair<void*, std::string>>;

// Launches `collective`, which reads its input and exchanges it. `sent` is the number of bytes that a ring algorithm
// would send from this rank, for the trace.
ncclResult_t start(const char* name, ncclComm_t comm, cudaStream_t stream, size_t sent,
                   std::function<Results()> collective) {
    GlobalLock lock;
    static std::thread::id launcher = std::this_thread::get_id();
    if (launcher != std::this_thread::get_id()) {
        fail("two threads launch collectives, so ranks may order them differently");
    }
    bool is_in_graph = is_capturing(stream);
    auto run = [=] {
        trace("sent " + std::to_string(sent));
        comm->is_in_graph = is_in_graph;
        return collective();
    };
    std::string fault_name = std::string(name) + (is_in_graph ? "_in_graph" : "");
    bool loses_network = is_injected("EMULATED_CRASH", fault_name);
    bool hangs = loses_network || is_injected("EMULATED_HANG", fault_name);
    will_hang |= hangs;
    auto write = [=](const Results& results) {
        if (loses_network) comm->error = ncclRemoteError;
        if (hangs) hang();
        for (auto& [to, bytes] : results) {
            require_on_device(to, bytes.size());
            memcpy(to, bytes.data(), bytes.size());
        }
    };
    if (is_in_graph) {
        run_at_launch(stream);
        enqueue(stream, [=] { write(run()); });
    } else {
        drain(stream);
        enqueue(stream, [=, results = run()] { write(results); });
    }
    return ncclSuccess;
}

// Sums every rank's input. As in a ring algorithm, a bfloat16 sum is rounded after each rank's term.
std::string sum(const char* call, const void* from, size_t count, ncclDataType_t type, ncclRedOp_t operation,
                ncclComm_t comm) {
    REQUIRE(element_size(type) > 1 && operation == ncclSum);
    std::string sums(count * element_size(type), 0);
    for (std::string& theirs : exchange_files(comm, call + std::to_string(sums.size()), read(from, sums.size()))) {
        for (size_t at = 0; at < count; at++) {
            if (type == ncclFloat32) {
                ((float*)sums.data())[at] += ((float*)theirs.data())[at];
            } else {
                uint16_t& own = ((uint16_t*)sums.data())[at];
                own = round_to_bf16(widen(own) + widen(((uint16_t*)theirs.data())[at]));
            }
        }
    }
    return sums;
}

// The sends and receives since `ncclGroupStart`, by peer.
thread_local struct {
    bool is_open;
    ncclComm_t comm;
    cudaStream_t stream;
    std::map<int, std::pair<const void*, size_t>> sends;
    std::map<int, std::pair<void*, size_t>> receives;
} group;

}  // namespace

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
    snprintf(id->internal, sizeof id->internal, "%s/ncclXXXXXX", std::filesystem::temp_directory_path().c_str());
    return mkdtemp(id->internal) ? ncclSuccess : ncclSystemError;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank) {
    require_context();
    *comm = new ncclComm{id.internal, rank, ranks, 0, false, ncclSuccess};
    exchange_files(*comm, "init " + std::to_string(ranks), "");
    return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* error) {
    GlobalLock lock;
    *error = comm->error;
    return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t operation,
                           ncclComm_t comm, cudaStream_t stream) {
    size_t sent = 2 * count * element_size(type) * (comm->ranks - 1) / comm->ranks;
    return start("all_reduce", comm, stream, sent, [=] {
        return Results{{to, sum("all_reduce ", from, count, type, operation, comm)}};
    });
}

ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t operation,
                               ncclComm_t comm, cudaStream_t stream) {
    size_t block = count * element_size(type);
    return start("reduce_scatter", comm, stream, block * (comm->ranks - 1), [=] {
        std::string sums = sum("reduce_scatter ", from, count * comm->ranks, type, operation, comm);
        return Results{{to, sums.substr(block * comm->rank, block)}};
    });
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
    size_t block = count * element_size(type);
    return start("all_gather", comm, stream, block * (comm->ranks - 1), [=] {
        std::string all;
        for (std::string& theirs : exchange_files(comm, "all_gather " + std::to_string(block), read(from, block))) {
            all += theirs;
        }
        return Results{{to, all}};
    });
}

ncclResult_t ncclGroupStart() {
    group = {};
    group.is_open = true;
    return ncclSuccess;
}

ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
    REQUIRE(group.is_open && group.sends.insert({peer, {from, count * element_size(type)}}).second);
    group.comm = comm;
    group.stream = stream;
    return ncclSuccess;
}

ncclResult_t ncclRecv(void* to, size_t count, ncclDataType_t type, int peer, ncclComm_t, cudaStream_t) {
    REQUIRE(group.is_open && group.receives.insert({peer, {to, count * element_size(type)}}).second);
    return ncclSuccess;
}

// The group's collectives have already been launched one by one, so only its sends and receives remain. They must form
// an all-to-all. Each rank's file holds the lengths of its messages, and then the messages.
ncclResult_t ncclGroupEnd() {
    group.is_open = false;
    if (group.sends.empty()) return ncclSuccess;
    size_t ranks = group.comm->ranks;
    size_t sent = 0;
    REQUIRE(group.sends.size() == ranks && group.receives.size() == ranks);
    for (auto& [peer, message] : group.sends) sent += peer == group.comm->rank ? 0 : message.second;
    return start("all_to_all", group.comm, group.stream, sent, [ranks, own = group] {
        std::string lengths;
        std::string messages;
        for (auto& [_, message] : own.sends) {
            lengths.append((const char*)&message.second, sizeof(size_t));
            messages += read(message.first, message.second);
        }
        std::vector<std::string> all = exchange_files(own.comm, "all_to_all", lengths + messages);
        Results results;
        for (auto& [peer, buffer] : own.receives) {
            const size_t* theirs = (const size_t*)all[peer].data();
            REQUIRE(theirs[own.comm->rank] == buffer.second);
            size_t first = std::accumulate(theirs, theirs + own.comm->rank, ranks * sizeof(size_t));
            results.push_back({buffer.first, all[peer].substr(first, buffer.second)});
        }
        return results;
    });
}
