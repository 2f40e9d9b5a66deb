// NCCL between processes on one host, through files in a temporary folder.
//
// Ranks trade their data as soon as a collective is started, since a real GPU makes progress while its host waits for
// MPI. The result is written only when the stream gets there. In a graph, both happen when that is launched.
//
// It also holds rlhf to two of NCCL's rules: one thread launches a process's collectives, and a collective is captured
// in a graph by all of its ranks or by none.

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
    int rank, ranks, turn;
    bool is_in_graph;
    ncclResult_t error;
};

namespace {

size_t width(ncclDataType_t type) { return type == ncclFloat32 || type == ncclUint32 ? 4 : type == ncclBfloat16 ? 2 : 1; }

// Every rank's `own`. All must give the same `call`.
std::vector<std::string> trade(ncclComm_t comm, std::string call, const std::string& own) {
    Alone alone;
    call += comm->is_in_graph ? " in a graph" : "";
    auto path = [&, turn = comm->turn++](int rank) { return comm->folder + "/" + std::to_string(turn) + "." + std::to_string(rank); };
    trace("nccl " + call.substr(0, call.find(' ')));
    std::ofstream(path(comm->rank) + "~") << call << '\n' << own;
    std::filesystem::rename(path(comm->rank) + "~", path(comm->rank));
    std::vector<std::string> all;
    for (int rank = 0; rank < comm->ranks; rank++) {
        for (int waited = 0; !std::filesystem::exists(path(rank)); waited++, alone.pause()) {
            if (waited > 500'000) fail("a rank has not joined " + call);
        }
        std::ifstream file(path(rank));
        std::string theirs;
        if (std::getline(file, theirs); theirs != call) fail("one rank calls " + call + ", and another " + theirs);
        all.emplace_back(std::istreambuf_iterator<char>(file), std::istreambuf_iterator<char>());
    }
    return all;
}

std::string read(const void* from, size_t bytes) {
    require_on_device(from, bytes);
    return {(const char*)from, bytes};
}

// Places on the device, with what goes there.
using Results = std::vector<std::pair<void*, std::string>>;

// `collective` reads its input and trades it. A ring would send so many bytes from this rank.
ncclResult_t start(const char* name, ncclComm_t comm, cudaStream_t stream, size_t sent, std::function<Results()> collective) {
    Alone alone;
    static std::thread::id launcher = std::this_thread::get_id();
    if (launcher != std::this_thread::get_id()) fail("two threads launch collectives, so ranks may order them differently");
    bool is_in_graph = is_capturing(stream);
    auto run = [=] {
        trace("sent " + std::to_string(sent));
        comm->is_in_graph = is_in_graph;
        return collective();
    };
    std::string planted = std::string(name) + (is_in_graph ? "_in_graph" : "");
    bool loses_network = is_planted("EMULATED_CRASH", planted), hangs = loses_network || is_planted("EMULATED_HANG", planted);
    will_hang |= hangs;
    auto write = [=](const Results& results) {
        if (loses_network) comm->error = ncclRemoteError;
        if (hangs) hang();
        for (auto& [to, bytes] : results) require_on_device(to, bytes.size()), memcpy(to, bytes.data(), bytes.size());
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

// As in a ring, a sum in bfloat16 is rounded at each rank.
std::string sum(const char* call, const void* from, size_t count, ncclDataType_t type, ncclRedOp_t operation,
                ncclComm_t comm) {
    REQUIRE(width(type) > 1 && operation == ncclSum);
    std::string sums(count * width(type), 0);
    for (std::string& theirs : trade(comm, call + std::to_string(sums.size()), read(from, sums.size()))) {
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

// A group's sends and receives, by peer.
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
    trade(*comm = new ncclComm{id.internal, rank, ranks, 0, false, ncclSuccess}, "init " + std::to_string(ranks), "");
    return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* error) {
    Alone alone;
    *error = comm->error;
    return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t operation,
                           ncclComm_t comm, cudaStream_t stream) {
    size_t sent = 2 * count * width(type) * (comm->ranks - 1) / comm->ranks;
    return start("all_reduce", comm, stream, sent, [=] { return Results{{to, sum("all_reduce ", from, count, type, operation, comm)}}; });
}

ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t operation,
                               ncclComm_t comm, cudaStream_t stream) {
    size_t block = count * width(type);
    return start("reduce_scatter", comm, stream, block * (comm->ranks - 1), [=] {
        std::string sums = sum("reduce_scatter ", from, count * comm->ranks, type, operation, comm);
        return Results{{to, sums.substr(block * comm->rank, block)}};
    });
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type, ncclComm_t comm, cudaStream_t stream) {
    size_t block = count * width(type);
    return start("all_gather", comm, stream, block * (comm->ranks - 1), [=] {
        std::string all;
        for (std::string& theirs : trade(comm, "all_gather " + std::to_string(block), read(from, block))) all += theirs;
        return Results{{to, all}};
    });
}

ncclResult_t ncclGroupStart() {
    group = {};
    group.is_open = true;
    return ncclSuccess;
}

ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
    REQUIRE(group.is_open && group.sends.insert({peer, {from, count * width(type)}}).second);
    group.comm = comm, group.stream = stream;
    return ncclSuccess;
}

ncclResult_t ncclRecv(void* to, size_t count, ncclDataType_t type, int peer, ncclComm_t, cudaStream_t) {
    REQUIRE(group.is_open && group.receives.insert({peer, {to, count * width(type)}}).second);
    return ncclSuccess;
}

// A group's collectives have started one by one. If it has sends, every rank must send to every other. A rank's file
// has its messages' lengths, and then those.
ncclResult_t ncclGroupEnd() {
    group.is_open = false;
    if (group.sends.empty()) return ncclSuccess;
    size_t ranks = group.comm->ranks, sent = 0;
    REQUIRE(group.sends.size() == ranks && group.receives.size() == ranks);
    for (auto& [peer, message] : group.sends) sent += peer == group.comm->rank ? 0 : message.second;
    return start("all_to_all", group.comm, group.stream, sent, [ranks, own = group] {
        std::string lengths, messages;
        for (auto& [_, message] : own.sends) {
            lengths.append((const char*)&message.second, sizeof(size_t));
            messages += read(message.first, message.second);
        }
        std::vector<std::string> all = trade(own.comm, "all_to_all", lengths + messages);
        Results results;
        for (auto& [peer, room] : own.receives) {
            const size_t* theirs = (const size_t*)all[peer].data();
            REQUIRE(theirs[own.comm->rank] == room.second);
            size_t first = std::accumulate(theirs, theirs + own.comm->rank, ranks * sizeof(size_t));
            results.push_back({room.first, all[peer].substr(first, room.second)});
        }
        return results;
    });
}
