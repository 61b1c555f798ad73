#!/bin/sh
# Runs a rank in guest 2, with hetlink's part of this environment. Its log goes to /shared/log.
settings=$(env | grep -E '^(HETLINK|NCCL|SIM|RANK|LD|CUDA)_' | sed "s/=\(.*\)/='\1'/" | tr '\n' ' ')
{ echo "exec env $settings $* 2>>/shared/log"; exec cat; } | nc 10.0.0.2 7
