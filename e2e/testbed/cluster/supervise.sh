#!/bin/sh
# supervise.sh COMMAND...: runs a Go program as the daemon that $0 names, and starts it again whenever it panics.

while true; do
    "$@" </dev/null >>"logs/$0.log" 2>&1 &
    echo $! >"$0.pid"
    # The caller waits until this output closes, and then expects the PID file.
    exec >/dev/null 2>&1
    wait $!
    # A panic ends a Go program with status 2. One that was stopped by a test stays down.
    [ $? = 2 ] || exit
done
