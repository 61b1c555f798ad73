#!/usr/bin/env bash
# Boots two QEMU guests with Soft-RoCE and two cables between them, and runs a shell
# command in the first. They see /usr and the checkout, read-only, and nothing else of this machine.
set -euo pipefail
cd "$(dirname "$0")/../.."
command -v qemu-system-x86_64 >/dev/null || { echo "This needs QEMU: install qemu-system-x86." >&2; exit 1; }
[ -f .deps/guest/.pin ] && [ -f .deps/verbs/.pin ] || { echo "This needs Debian's kernel and rdma-core: see .deps/guest.log and .deps/verbs.log." >&2; exit 1; }

work=$(mktemp -d /tmp/hetlink-guest.XXXXXX)
guests=()
trap 'kill "${guests[@]}" 2>/dev/null || true; wait; rm -rf "$work"' EXIT
mkdir -p "$work"/{shared,root/bin}
printf '%s\n' "$1" >"$work/shared/command"
cp -r .deps/guest/modules "$work/root"
cp .deps/guest/bin/busybox "$work/root/bin"
cp tests/rdma/init.sh "$work/root/init"
printf '%s\n' "$PWD" >"$work/root/checkout.txt"
(cd "$work/root" && find . | bin/busybox cpio -o -H newc 2>/dev/null) >"$work/initramfs"

share() { echo "local,path=${2//,/,,},mount_tag=$1,security_model=none,multidevs=remap${3-}"; }

# boot NUMBER CORES OUTPUT: KVM is not to be had in most CI. The second serial port has the command's output.
boot() {
    local cables=()
    # Datagrams, because QEMU's stream server blocks on a full socket: a port that is down would freeze the other guest.
    for n in 0 1; do
        cables+=(-netdev "dgram,id=c$n,local.type=unix,local.path=$work/cable$n.$1,remote.type=unix,remote.path=$work/cable$n.$((3 - $1))"
            -device "virtio-net-pci,netdev=c$n,mac=52:54:00:00:0$n:0$1,romfile=")
    done
    timeout --foreground "${GUEST_TIMEOUT:-600}" qemu-system-x86_64 -accel tcg -cpu max -smp "$2" -m 2048 -nodefaults -display none -no-reboot \
        -kernel .deps/guest/boot/vmlinuz-* -initrd "$work/initramfs" -append "console=ttyS0 quiet panic=-1 mitigations=off nopti guest=$1" \
        -serial "file:out/guest$1.log" -serial "$3" \
        -virtfs "$(share usr /usr ,readonly=on)" -virtfs "$(share checkout "$PWD" ,readonly=on)" -virtfs "$(share shared "$work/shared")" \
        "${cables[@]}" </dev/null 2>"out/guest$1.errors" &
    guests+=($!)
}
boot 2 1 null
boot 1 2 stdio
wait "${guests[1]}" || true
[ -s "$work/shared/status" ] || { echo "The guest did not finish. Its console:" >&2; tail -n 60 out/guest1.{errors,log} >&2; exit 1; }
exit "$(<"$work/shared/status")"
