package e2e

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/tests/harness"
)

func (j *job) endpoints() (urls []string) {
	return regexp.MustCompile(`http://\S+`).FindAllString(j.status(), -1)
}

func scrape(t testing.TB, url string) string {
	response, err := http.Get(url)
	require.NoError(t, err)
	text, err := io.ReadAll(response.Body)
	require.NoError(t, err)
	require.NoError(t, response.Body.Close())
	return string(text)
}

func promtool(t testing.TB, input string, args ...string) {
	cmd := program(t, "promtool", harness.Dep("promtool/usr/bin/promtool"), nil, args...)
	cmd.Stdin = strings.NewReader(input)
	output(t, cmd)
}

func TestScrapesCountWhatWasSent(t *testing.T) {
	t.Parallel()
	onLanes(t, allLanes, func(j *job, lane string) {
		const count, calls = 3 << 16, 3
		j.options.Env = append(j.options.Env, "HETLINK_METRICS="+freePort(j))
		urls := j.join(harness.SimCUDA, harness.SimCUDA, harness.SimCUDA).endpoints()
		require.Len(j, urls, 3)
		var before []map[string]uint64
		for _, url := range urls {
			require.Contains(j, url, "//127.0.0.1:")
			before = append(before, harness.ParseMetrics(scrape(j, url)))
		}
		for range calls {
			j.allReduce(float32s, count, sum, layout{})
		}
		var ranks []uint64
		for i, url := range urls {
			const bytes = calls * 4 * count * 2 * 2 / 3 // twice round a ring of three
			on := `{lane="` + lane + `"}`
			for name, want := range map[string]uint64{
				"hetlink_sent_bytes_total" + on: bytes, "hetlink_received_bytes_total" + on: bytes, "hetlink_sent_bytes_total": bytes,
				`hetlink_collectives_total{collective="all_reduce"}`: calls, "hetlink_collective_seconds_count" + on: calls,
			} {
				var got uint64
				grown := func() bool { got = harness.ParseMetrics(scrape(j, url))[name] - before[i][name]; return got >= want }
				j.eventually(grown, name) // a send counts once it is acknowledged
				require.Equal(j, want, got, name)
			}
			ranks = append(ranks, before[i]["hetlink_rank"])
		}
		require.ElementsMatch(j, []uint64{0, 1, 2}, ranks)
		j.finish()
	})
}

func TestMetricsAreOffUnlessAskedFor(t *testing.T) {
	t.Parallel()
	j := newJob(t, harness.Lanes("shm")).join(harness.Host)
	require.Empty(t, j.endpoints())
	for _, socket := range sockets(j.ranks[0].PID()) {
		inode := strings.Trim(strings.TrimPrefix(socket, "socket:"), "[]")
		require.NotContains(t, proc(t, j.ranks[0], "net/tcp"), " "+inode+" ")
	}
}

func TestBusyPortOrIdleScrapersDoNotFailTheJob(t *testing.T) {
	t.Parallel()
	busy, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer func() { _ = busy.Close() }()
	port := busy.Addr().(*net.TCPAddr).Port
	j := newJob(t)
	without, with := j.add(harness.Host, fmt.Sprintf("HETLINK_METRICS=%d-%[1]d", port)), j.add(harness.Host, "HETLINK_METRICS="+strconv.Itoa(port))
	urls := j.join().endpoints()
	require.Len(t, urls, 1)
	require.Contains(t, without.Log(), "going on without the metrics endpoint")

	held := len(sockets(with.PID()))
	for range 50 {
		idle, err := net.Dial("tcp", strings.Split(urls[0], "/")[2])
		require.NoError(t, err)
		defer func() { _ = idle.Close() }()
	}
	j.allReduce(float32s, 1000, sum, layout{})
	require.Less(t, len(sockets(with.PID())), held+15)

	child := j.forkChild(with)
	j.eventually(func() bool { return len(sockets(child)) == 0 }, "a forked child keeps the port")
}

func TestMetricsAndAlertsPassPromtoolAndAreInTheManual(t *testing.T) {
	t.Parallel()
	text := scrape(t, newJob(t, "HETLINK_METRICS="+freePort(t), harness.Lanes("tcp")).join(harness.SimCUDA, harness.Host).endpoints()[0])
	promtool(t, text, "check", "metrics")
	promtool(t, "", "check", "rules", built("dist/share/hetlink/alerts.yml"))
	promtool(t, "", "test", "rules", built("tests/e2e/testdata/alerts_test.yml"))

	names := func(text, pattern string) (all []string) {
		for _, found := range regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1) {
			all = append(all, found[1])
		}
		slices.Sort(all)
		return slices.Compact(all)
	}
	manual, err := os.ReadFile(built("docs/metrics.md"))
	require.NoError(t, err)
	rules, err := os.ReadFile(built("build/alerts.yml"))
	require.NoError(t, err)
	served := names(text, `# TYPE (\w+)`)
	require.Equal(t, served, names(string(manual), "\\| `(hetlink_\\w+)"))
	require.Subset(t, served, names(string(rules), `(hetlink_\w+)`))
	require.Subset(t, names(string(manual), "`(\\w+)`"), names(text, `reason="(\w+)"`))
}
