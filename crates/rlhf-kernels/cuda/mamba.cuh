// Mamba-2's selective scan, in the notation of src/mamba.rs. A head's state is `[state size, size]`.
#pragma once

#include "mamba_backward.cuh"
#include "mamba_chunks.cuh"
#include "mamba_step.cuh"
