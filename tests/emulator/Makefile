# Builds the emulator. It needs OUT, the output folder; CUDA_HOME; and CANDLE, FLASH and NVTX, the source folders of the
# crates candle-kernels, candle-flash-attn and nvtx.

OURS := ../../crates/rlhf-kernels/cuda
MODULES := affine binary cast fill indexing reduce ternary unary
LIBRARIES := threads races memory streams devices cublas nccl flash_attn nvtx
CXXFLAGS := -std=c++17 -O2 -fPIC -fno-strict-aliasing -fcf-protection=none
KERNEL := -x c++ -Iinclude -include language.h -D__CUDA_ARCH__=800 -D__CUDACC_VER_MAJOR__=13 -fvisibility=hidden

vpath %.cu $(OURS) $(CANDLE)/src

SHARED := $(MODULES:%=$(OUT)/%.cu.o) $(LIBRARIES:%=$(OUT)/%.o)

both: $(OUT)/libemulator.so $(OUT)/libemulator-races.so

$(OUT)/libemulator.so: $(OUT)/all.cu.o $(SHARED)
	$(CXX) -shared -Wl,--no-undefined -o $@ $^

# The same library, with our kernels compiled for ThreadSanitizer. The sanitizer's runtime must be preloaded before it.
$(OUT)/libemulator-races.so: $(OUT)/races/all.cu.o $(SHARED)
	$(CXX) -shared -fsanitize=thread -o $@ $^
	ln -sf $$($(CXX) -print-file-name=libtsan.so) $(OUT)

$(OUT)/%.o: %.cpp emulator.h Makefile
	$(CXX) $(CXXFLAGS) -O3 -Wall -Werror $(addprefix -isystem ,$(wildcard $(CUDA_HOME)/targets/*/include) $(CUDA_HOME)/include $(FLASH)/kernels $(NVTX)/nvtx-sys/NVTX/c/include/nvtx3) -c $< -o $@

# `kernel-address` is used only to make the compiler call the hooks in memory.cpp before each load and store.
$(OUT)/all.cu.o: CXXFLAGS += -fsanitize=alignment,kernel-address -fsanitize-undefined-trap-on-error \
	--param=asan-instrumentation-with-call-threshold=0
$(OUT)/races/all.cu.o: CXXFLAGS += -fsanitize=thread -g1
$(MODULES:%=$(OUT)/%.cu.o): CXXFLAGS += -O1
$(OUT)/all.cu.o $(OUT)/races/all.cu.o: $(wildcard $(OURS)/*.cuh)

# Compiles a source file, followed by one generated line for each of its kernels that registers it by name. Kernels for
# types that rlhf never uses are left out.
define COMPILE_KERNELS
mkdir -p $(@D)
$(CXX) $(KERNEL) -E $< | sed -E 's/extern "C" +EMULATED_KERNEL/static inline EMULATED_KERNEL/g' >$@.ii
grep -oP 'EMULATED_KERNEL +void +\K\w+' $@.ii | grep -vE 'f8|i16|i32' | sed 's/.*/static emulator::Registered registered_&("&", &);/' >$@.names
sed s/EMULATED_KERNEL//g $@.ii $@.names | $(CXX) $(CXXFLAGS) -w -fvisibility=hidden -x c++ -c - -o $@
endef
HEADERS := language.h emulator.h Makefile $(wildcard include/*.h)

$(OUT)/%.cu.o: %.cu $(HEADERS)
	$(COMPILE_KERNELS)

$(OUT)/races/%.cu.o: %.cu $(HEADERS)
	$(COMPILE_KERNELS)
