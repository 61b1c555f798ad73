package status

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/internal/report"
)

func TestLinkThatReconnectsShowsAmongManyThatDoNot(t *testing.T) {
	p := report.Process{Communicators: []report.Communicator{{}}}
	for range 2 * shown {
		p.Links = append(p.Links, report.Link{Peer: "sound", Connections: 1})
	}
	p.Links = append(p.Links, report.Link{Peer: "broken"})
	text := Status{Processes: []report.Process{p}}.Text()
	require.Contains(t, text, "link with broken: reconnecting")
	require.NotContains(t, text, " more")
	require.Equal(t, "sound", p.Links[0].Peer, "the report is left alone")
}
