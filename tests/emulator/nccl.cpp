// NCCL between processes on one host, through files in a temporary folder.
//
// Ranks trade their data as soon as a collective is started, since a real GPU makes progress while its host waits for
// MPI. The result is written only when the stream gets there.

#include <nccl.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <iterator>
#include <map>
#include <vector>

#include "emulator.h"

using namespace emulator;

struct ncclComm {
    std::string folder;
    int rank, ranks, turn;
};

namespace {

size_t width(ncclDataType_t type) { return type == ncclFloat32 ? 4 : 2; }

// Every rank's `own`. All must give the same `call`.
std::vector<std::string> trade(ncclComm_t comm, const std::string& call, const std::string& own) {
    auto path = [&, turn = comm->turn++](int rank) { return comm->folder + "/" + std::to_string(turn) + "." + std::to_string(rank); };
    trace("nccl " + call.substr(0, call.find(' ')));
    std::ofstream(path(comm->rank) + "~") << call << '\n' << own;
    std::filesystem::rename(path(comm->rank) + "~", path(comm->rank));
    std::vector<std::string> all;
    for (int rank = 0; rank < comm->ranks; rank++) {
        for (int waited = 0; !std::filesystem::exists(path(rank)); waited++, usleep(500)) {
            if (waited > 200'000) fail("a rank has not joined " + call);
        }
        std::ifstream file(path(rank));
        std::string theirs;
        if (std::getline(file, theirs); theirs != call) fail("one rank calls " + call + ", and another " + theirs);
        all.emplace_back(std::istreambuf_iterator<char>(file), std::istreambuf_iterator<char>());
    }
    return all;
}

std::string read(const void* from, size_t bytes, cudaStream_t stream) {
    drain(stream);
    require_on_device(from, bytes);
    return {(const char*)from, bytes};
}

ncclResult_t write(void* to, std::string bytes, cudaStream_t stream) {
    enqueue(stream, [=] {
        require_on_device(to, bytes.size());
        memcpy(to, bytes.data(), bytes.size());
    });
    return ncclSuccess;
}

std::string sum(const char* call, const void* from, size_t count, ncclDataType_t type, ncclRedOp_t operation, ncclComm_t comm,
                cudaStream_t stream) {
    REQUIRE(type == ncclFloat32 && operation == ncclSum);
    std::vector<float> sums(count);
    for (std::string& theirs : trade(comm, call + std::to_string(count), read(from, 4 * count, stream))) {
        for (size_t at = 0; at < count; at++) sums[at] += ((float*)theirs.data())[at];
    }
    return {(char*)sums.data(), 4 * count};
}

// A group's sends and receives, by peer.
struct {
    bool is_open;
    ncclComm_t comm;
    cudaStream_t stream;
    std::map<int, std::string> sends;
    std::map<int, std::pair<void*, size_t>> receives;
} group;

}  // namespace

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
    snprintf(id->internal, sizeof id->internal, "%s/ncclXXXXXX", std::filesystem::temp_directory_path().c_str());
    return mkdtemp(id->internal) ? ncclSuccess : ncclSystemError;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank) {
    require_context();
    trade(*comm = new ncclComm{id.internal, rank, ranks, 0}, "init " + std::to_string(ranks), "");
    return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t operation,
                           ncclComm_t comm, cudaStream_t stream) {
    return write(to, sum("all_reduce ", from, count, type, operation, comm, stream), stream);
}

ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t operation,
                               ncclComm_t comm, cudaStream_t stream) {
    std::string sums = sum("reduce_scatter ", from, count * comm->ranks, type, operation, comm, stream);
    return write(to, sums.substr(4 * count * comm->rank, 4 * count), stream);
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type, ncclComm_t comm, cudaStream_t stream) {
    std::string all, own = read(from, count * width(type), stream);
    for (std::string& theirs : trade(comm, "all_gather " + std::to_string(own.size()), own)) all += theirs;
    return write(to, all, stream);
}

ncclResult_t ncclGroupStart() {
    group = {};
    group.is_open = true;
    return ncclSuccess;
}

ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
    REQUIRE(group.is_open && group.sends.emplace(peer, read(from, count * width(type), stream)).second);
    group.comm = comm, group.stream = stream;
    return ncclSuccess;
}

ncclResult_t ncclRecv(void* to, size_t count, ncclDataType_t type, int peer, ncclComm_t, cudaStream_t) {
    REQUIRE(group.is_open && group.receives.insert({peer, {to, count * width(type)}}).second);
    return ncclSuccess;
}

// Only a group that is an all-to-all.
ncclResult_t ncclGroupEnd() {
    std::string own;
    for (auto& [_, bytes] : group.sends) own += bytes;
    std::vector<std::string> all = trade(group.comm, "all_to_all " + std::to_string(own.size()), own);
    for (auto& [peer, room] : group.receives) {
        REQUIRE(room.second * all.size() == own.size());
        write(room.first, all.at(peer).substr(room.second * group.comm->rank, room.second), group.stream);
    }
    group.is_open = false;
    return ncclSuccess;
}
