CFLAGS ?= -O2 -Wall -Wextra

all: libhuber_kl.so libattention_balance.so

lib%.so: %.c
	$(CC) $(CFLAGS) -I../../crates/rlhf-core/include -shared -fPIC $< -o $@ -lm
