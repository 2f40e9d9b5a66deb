
static const rlhf_plugin *const plugins[] = {&plugin};

const rlhf_library *rlhf_plugin_entry(void) {
    static const rlhf_library library = {sizeof library, RLHF_ABI_MAJOR, RLHF_ABI_MINOR, 1, plugins};
    return &library;
}
