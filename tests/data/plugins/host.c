/* Usage: host LIBRARY ENTRY PLUGIN STRUCT. Calls the plugin with that struct at every size, as older and newer hosts
 * would pass it. The struct is followed by poison bytes, and then by a guard page. */

#include <assert.h>
#include <dlfcn.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "rlhf-1.1.h"

enum { POISON = 0xa5, LONGEST = 160 };
static const char *chosen;
static unsigned char *fence, *poison;
static size_t size, least;
static int was_told;
static struct { double number; float first[2], second[2]; uint32_t owners[2]; } out, expected;

static void *cut(const char *name, const void *whole, size_t bytes, size_t needed) {
    if (strcmp(name, chosen)) return (void *)whole;
    unsigned char *copy = memset(fence - (size + 7) / 8 * 8, POISON, (size + 7) / 8 * 8);
    poison = copy + (size < bytes ? size : bytes);
    memcpy(copy, whole, poison - copy);
    least = needed;
    return memcpy(copy, &size, sizeof size);
}

/* `last` is the last field that a plugin cannot do without. */
#define CUT(type, last, ...) \
    cut(#type, &(type){sizeof(type), __VA_ARGS__}, sizeof(type), offsetof(type, last) + sizeof((type *)0)->last)

static void on_error(const rlhf_host *host, const char *message) { was_told = !!strstr(message, "too short"); }
static void on_metric(const rlhf_host *host, const char *name, double value) { assert(RLHF_HAS(host, metric)); }
static void on_write(const rlhf_host *host, const uint8_t *bytes, size_t count) { assert(RLHF_HAS(host, write)); }

static int32_t call(const rlhf_plugin *p, void *self) {
    static const size_t offsets[] = {0, 1, 2}, lengths[] = {3, 4};
    static const float a[] = {-1, -2}, b[] = {-1.5f, -1}, ones[] = {1, 1};
    static const uint8_t mask[] = {1, 1};
    static const uint32_t ids[] = {0, 1};
    static const uint64_t keys[] = {5, 6};
    const rlhf_text text = {"7", 1};
    const rlhf_host *host = CUT(rlhf_host, size, NULL, on_error, on_metric, on_write);
    const rlhf_response *response = CUT(rlhf_response, mask, text, text, text, text, text, 2, ids, mask, 9, 0);
    memset(&out, 0, sizeof out);
    assert((p->save(self, host) == RLHF_OK) == RLHF_HAS(host, write));
    if (p->score) return p->score(self, host, response, &out.number);
    if (p->shape) return p->shape(self, host, response, out.first);
    if (p->estimate) return p->estimate(self, host, CUT(rlhf_advantage_batch, returns, 2, offsets, a, mask, ids, b,
                                                        .advantages = out.first, .returns = out.second));
    const rlhf_kl_batch *tokens = CUT(rlhf_kl_batch, derivatives, 2, a, b, out.first, out.second);
    if (p->divergence) return p->divergence(self, host, tokens);
    if (p->coefficient) return p->coefficient(self, host, CUT(rlhf_progress, step, 1, 2), &out.number);
    void *batch = CUT(rlhf_loss_batch, total_sequences, 2, offsets, a, b, a, mask, ones, ones, keys, 2, 2);
    if (p->loss) return p->prepare(self, host, batch) | p->loss(self, host, batch, &out.number, out.first);
    rlhf_plan *plan = CUT(rlhf_plan, sequence_ranks, 0, 1, 1, 0, 0);
    size_t before = plan->size;
    if (p->plan(self, host, CUT(rlhf_cluster, key_heads, 4, 4, 8, 2, 1000, 2, keys), plan)) return RLHF_ERROR;
    assert(plan->size == before && (!RLHF_HAS(plan, gather_for_sampling) || plan->gather_for_sampling <= 1));
    out.number = plan->shard_ranks;
    return p->balance(self, host, CUT(rlhf_work, response_lengths, 2, 99, 2, ids, lengths, lengths), out.owners);
}

int main(int count, char **arguments) {
    const rlhf_library *(*entry)(void) = dlsym(dlopen(arguments[1], RTLD_NOW), arguments[2]);
    const rlhf_plugin *const *plugin = entry()->plugins;
    while (strcmp((*plugin)->name, arguments[3])) plugin++;
    const char *values[16];
    for (size_t i = 0; i < (*plugin)->param_count; i++) values[i] = (*plugin)->params[i].default_value;
    size_t page = sysconf(_SC_PAGESIZE);
    fence = (unsigned char *)mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0) + page;
    assert(mprotect(fence, page, PROT_NONE) == 0);

    void *self;
    chosen = "";
    assert((*plugin)->create(&(rlhf_host){sizeof(size_t)}, values, &self) == RLHF_OK && call(*plugin, self) == RLHF_OK);
    memcpy(&expected, &out, sizeof out);
    for (chosen = arguments[4], size = LONGEST; size >= sizeof size; size -= 4, was_told = 0) {
        int32_t status = call(*plugin, self);
        assert(size >= least ? status == RLHF_OK && !memcmp(&out, &expected, sizeof out) : status && was_told);
        while (poison != fence) assert(*poison++ == POISON);
    }
}
