package invitation

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/core"
)

func TestInvitationSurvivesWrappingButNoDamage(t *testing.T) {
	id, terms := core.ID{1, 2, 3}, []string{"reduce", "64"}
	var got []string
	whole := word("bench", id, terms)
	gotID, err := Accept("bench", whole[:70]+"\r\n  "+whole[70:], &got)
	require.NoError(t, err)
	require.Equal(t, []any{id, terms}, []any{gotID, got})
	for i := range len(whole) - 1 {
		_, err := Accept("bench", whole[:i]+whole[i+1:], &got)
		require.Error(t, err, i)
	}
	_, err = Accept("verify", whole, &got)
	require.ErrorContains(t, err, "hetlink verify --pair")
}
