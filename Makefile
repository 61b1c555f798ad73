GO ?= go
PREFIX ?= /usr/local
CFLAGS ?= -O2
WARNINGS := -std=gnu11 -Wall -Wextra -Werror

.DEFAULT_GOAL := all
.DELETE_ON_ERROR:

include build/dist.mk build/kernels.mk build/test.mk

.PHONY: clean
clean:
	rm -rf dist out
