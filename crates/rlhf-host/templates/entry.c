
/* A library can hold several plugins. To add one, list it here and raise the count below. */
static const rlhf_plugin *const plugins[] = {&plugin};

/* rlhf calls this function when it loads the library. */
const rlhf_library *rlhf_plugin_entry(void) {
    static const rlhf_library library = {
        .size = sizeof library,
        .abi_major = RLHF_ABI_MAJOR,
        .abi_minor = RLHF_ABI_MINOR,
        .plugin_count = 1,
        .plugins = plugins,
    };
    return &library;
}
