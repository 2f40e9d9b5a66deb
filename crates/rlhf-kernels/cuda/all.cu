// Every kernel, as one module. src/cuda/ launches them, in files of the same names.

#include "attention_backward.cuh"
#include "attention_forward.cuh"
#include "attention_paged.cuh"
#include "decode.cuh"
#include "elementwise.cuh"
#include "logits.cuh"
#include "norm.cuh"
#include "rows.cuh"
#include "sample.cuh"
