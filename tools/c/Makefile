# Builds libllmuxd.a and the example. Needs msgpack-c (Debian: libmsgpack-dev) and pkg-config.
# To cross-compile, set CC, AR and PKG_CONFIG.

BUILD ?= build
PREFIX ?= /usr/local
PKG_CONFIG ?= pkg-config
CFLAGS ?= -O2

# The package was renamed in msgpack-c 6.
MSGPACK := $(shell $(PKG_CONFIG) --exists msgpack-c && echo msgpack-c || echo msgpack)
FLAGS = -std=c99 -Wall -Wextra -Wpedantic -fPIC -pthread $(shell $(PKG_CONFIG) --cflags $(MSGPACK)) $(CFLAGS)
LIBS = $(shell $(PKG_CONFIG) --libs $(MSGPACK))
PARTS = batches collections connection dial embed json methods models queries values
OBJECTS = $(PARTS:%=$(BUILD)/%.o)

all: $(BUILD)/libllmuxd.a $(BUILD)/example

$(BUILD)/%.o: %.c llmuxd.h internal.h
	@mkdir -p $(BUILD)
	$(CC) $(FLAGS) -c $< -o $@

$(BUILD)/libllmuxd.a: $(OBJECTS)
	$(AR) rcs $@ $^

# Any one-file program on make's search path, such as example.c.
$(BUILD)/%: %.c $(BUILD)/libllmuxd.a
	$(CC) $(FLAGS) -I. $^ $(LDFLAGS) $(LIBS) -o $@

install: $(BUILD)/libllmuxd.a
	install -D -m 644 llmuxd.h $(DESTDIR)$(PREFIX)/include/llmuxd.h
	install -D -m 644 $< $(DESTDIR)$(PREFIX)/lib/libllmuxd.a

clean:
	rm -f $(OBJECTS) $(BUILD)/libllmuxd.a $(BUILD)/example

.PHONY: all install clean
