#!/usr/bin/env bash
# Runs every test that needs no GPU, or with "quick" a choice of them, and ends with
# those that were skipped. With STRICT=1 a skip is a failure.
set -uo pipefail
cd "$(dirname "$0")/.." || exit

go=${GO:-go}
export GORACE=atexit_sleep_ms=0
# Two packages at a time, or their ranks would fight over the cores.
run() { "$go" test -count=1 -vet=off -p 2 -timeout 20m -v -skip "${ELSEWHERE:?run make test}" "$@" 2>&1; }
mapfile -t packages < <("$go" list -f '{{if or .TestGoFiles .XTestGoFiles}}{{.ImportPath}}{{end}}' ./... | grep -v /tests/e2e)

# Every front end, islands, a failure and an abort, in little time.
sample='MessagesKeepTheirOrder|AbortAndCloseNeedNoPeer|Split|InitThatDoesNotBlock|CallsFromOtherThreads|LanesMixInOneCommunicator'
sample+='|OnlyWhatMustCrossesBetweenIslands|RankKilledInsideAnIslandIsNamedOnAll|AbortReleasesACallWithoutAnyPeer|OneCCLManagesCommunicators'
sample+='|NetFlagsNeverOvertakeTheirData|ProviderPassesGPUBuffersByIPC|ProviderNamesALostPeer|UCXCarriesMixedVendors|UCXTargetNeedsNoProgress'
sample+='|SimulatedGPUDirectForEveryVendor|StatusNamesTheRankThatIsMissing|ShortSendsEndBeforeTheirReceivesAndOutliveTheSender|GroupOfOneIslandNamesCallsThatDisagreeAndLostRanks'

# The detector cannot see from a test into the processes that it starts, so those load a library that has it built in.
under_the_detector() {
    make -s out/race/libhetlink.so || return
    HETLINK_TEST_LIB=out/race GORACE="$GORACE log_path=$PWD/out/race/report" run -run "^Test($sample)\$" ./tests/e2e
}

quick() {
    run -short "${packages[@]}" && run -run "^Test($sample)\$" ./tests/e2e
}

# Their tests compute and compile, and share no memory, so the detector would only slow them.
pure='/(sched|kernel)$'
mapfile -t computing < <(printf '%s\n' "${packages[@]}" | grep -E "$pure")
mapfile -t concurrent < <(printf '%s\n' "${packages[@]}" | grep -vE "$pure")

# Takes only the time in which the other tests wait.
meanwhile() {
    chrt --idle --pid 0 "$BASHPID"
    "$go" list -race -buildmode=exe -test -export "${concurrent[@]}" >/dev/null
    make -s out/race/libhetlink.so
    run -timeout 1h "${computing[@]}"
}

everything() {
    meanwhile >out/meanwhile.log 2>&1 &
    local failed=0 behind=$!
    run ./tests/e2e || failed=1
    wait "$behind" || failed=1
    cat out/meanwhile.log
    under_the_detector || failed=1
    run -race -buildmode=exe ./core/internal/link "${concurrent[@]}" || failed=1 # link, which mostly waits, starts first
    return "$failed"
}

rm -f out/race/report.*
"${1:-everything}" | tee out/test.log | grep --line-buffered -vE '^(=== |\?|PASS$| +--- PASS)'
status=${PIPESTATUS[0]}

skipped=$(awk '/^=== (RUN|CONT|NAME)/ { test = $3; next }
    /_test.go:[0-9]+: needs / { sub(/.*: needs /, ""); needs[test] = $0 }
    /--- SKIP/ { print "  " $3 ": needs " needs[$3] }' out/test.log)
count() { grep -c -- "--- $1" out/test.log; }
[ -z "$skipped" ] || printf '\nSkipped:\n%s\n' "$skipped"
printf '\nThe tests on a real GPU are separate: make test-gpu. So are those on Soft-RoCE: make test-rdma\n'
echo "$(count PASS) passed, $(count FAIL) failed, $(count SKIP) skipped"
# Last, so that the end of a log has the cause, which no test's line shows.
grep -E '^(FAIL\s|panic: )' out/test.log
if compgen -G 'out/race/report.*' >/dev/null; then
    grep -h -A8 -E ' at 0x[0-9a-f]+ by ' out/race/report.*
    echo "The libraries have a data race. The whole reports are in out/race." >&2
    exit 1
fi
if [ -n "$skipped" ] && [ "${STRICT-}" = 1 ]; then
    echo "STRICT=1 allows no skips." >&2
    exit 1
fi
exit "$status"
