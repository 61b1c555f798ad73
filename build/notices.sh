#!/usr/bin/env bash
# Prints the licences and notices of Go, and of each Go module that is linked into the library or the programs.
set -euo pipefail
go=${GO:-go}

echo "hetlink's library and programs contain the following software."
{
    echo "Go $("$go" env GOROOT)"
    CGO_ENABLED=1 "$go" list -tags library -deps -f '{{with .Module}}{{if not .Main}}{{.Path}}@{{.Version}} {{.Dir}}{{end}}{{end}}' ./cmd/... | sort -u
} | while read -r name folder; do
    files=$(find -L "$folder" -maxdepth 1 -type f \( -iname 'licen[cs]e*' -o -iname 'copying*' -o -iname 'notice*' -o -iname patents \) | sort)
    if [ -z "$files" ] && [ "$name" = Go ]; then # distributions move it. The Go project's own modules have the same
        files=$("$go" list -m -f '{{.Dir}}' golang.org/x/sys)/LICENSE
    fi
    [ -n "$files" ] || { echo "$name has no licence file." >&2 && exit 1; }
    printf '\n======== %s ========\n\n' "$name"
    xargs -d '\n' cat <<<"$files"
done
