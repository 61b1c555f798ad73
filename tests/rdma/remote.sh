#!/bin/sh
# Runs a program in guest 2, with hetlink's part of this environment. Its log goes to /shared/log.
settings=$(env | grep -E '^(HETLINK|NCCL|SIM|RANK|LD|CUDA)_' | sed "s/=\(.*\)/='\1'/" | tr '\n' ' ')
# Not a pipeline: this process must be the connection, so that a kill ends it.
mkfifo "/tmp/remote.$$"
exec 3<&0
{ echo "exec env $settings $* 2>>/shared/log" && exec cat; } <&3 >"/tmp/remote.$$" 2>/dev/null &
exec nc 10.0.0.2 7 <"/tmp/remote.$$"
