CFLAGS ?= -O2 -Wall -Wextra

libhuber_kl.so: huber_kl.c
	$(CC) $(CFLAGS) -I../../crates/rlhf-core/include -shared -fPIC $< -o $@ -lm
