package core_test

import (
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestImportLeavesTheHostsHeapProfileOn(t *testing.T) { require.Positive(t, runtime.MemProfileRate) }
