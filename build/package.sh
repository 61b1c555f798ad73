#!/usr/bin/env bash
# package.sh VERSION FOLDER: turns the tree in FOLDER/stage/opt/hetlink into a tarball, a .deb and a wheel.
set -euo pipefail
umask 022
version=$1
cd "$2"
trap 'rm -rf stage' EXIT
tree=stage/opt/hetlink
machine=$(uname -m)
glibc=2.34 # RHEL 9's; Ubuntu 22.04 has 2.35

fail() { echo "$*" >&2 && exit 1; }
command -v dpkg-deb >/dev/null || fail "The .deb needs dpkg-deb."
"$PYTHON" -m wheel version >/dev/null 2>&1 || fail "The wheel needs a Python that has the package wheel. Install it, or set PYTHON."

# A name that is no number, such as GLIBC_ABI_DT_RELR, sorts last.
while IFS= read -r file; do
    newest=$({ echo "GLIBC_$glibc" && objdump -p "$file" | grep -o 'GLIBC_[^ ]*' || true; } | sort -V | tail -n 1)
    [ "$newest" = "GLIBC_$glibc" ] ||
        fail "${file#"$tree"/} needs $newest, and the packages promise $glibc. Build them on Debian 12, Ubuntu 22.04 or RHEL 9."
done < <(find $tree -type f \( -name '*.so*' -o -perm -u=x \))

tar --create --owner=0 --group=0 --sort=name --use-compress-program='gzip -3' --file "hetlink-$version-linux-$machine.tar.gz" \
    --directory stage/opt --transform "s,^hetlink,hetlink-$version," hetlink

# The wheel has a copy of its own of the library, beside the code that loads it.
cp -r $tree/lib/python stage/wheel
cp $tree/lib/libhetlink.so $tree/lib/libhetlink-python.so stage/wheel/hetlink/
cp $tree/share/hetlink/NOTICES "stage/wheel/hetlink-$version.dist-info/"
cat >"stage/wheel/hetlink-$version.dist-info/WHEEL" <<END
Wheel-Version: 1.0
Root-Is-Purelib: false
Tag: py3-none-manylinux_${glibc/./_}_$machine
END
"$PYTHON" -m wheel pack stage/wheel >/dev/null
rm -r stage/wheel

# In a folder of its own, since the net plugin puts that on a job's library path.
mkdir -p stage/DEBIAN stage/usr/bin
ln -s ../../opt/hetlink/bin/hetlink stage/usr/bin/
cat >stage/DEBIAN/control <<END
Package: hetlink
Version: $version
Architecture: $(dpkg --print-architecture)
Maintainer: The hetlink project
Installed-Size: $(du -sk $tree | cut -f 1)
Depends: libc6 (>= $glibc)
Suggests: libibverbs1, ibverbs-providers
Section: net
Priority: optional
Description: lets one job use NVIDIA, AMD and Intel GPUs together
 A datapath under PyTorch, NCCL, RCCL, oneCCL, UCX and libfabric.
END
# Python compiles the package in place when root imports it, which would keep the folder from being removed.
cat >stage/DEBIAN/prerm <<'END'
#!/bin/sh
rm -rf "${DPKG_ROOT-}/opt/hetlink/lib/python/hetlink/__pycache__" "${DPKG_ROOT-}/opt/hetlink/lib/python/hetlink/stand_ins/__pycache__"
END
chmod 755 stage/DEBIAN/prerm
chmod -R u=rwX,go=rX,a-s stage
dpkg-deb --root-owner-group -Zgzip -z3 --build stage . >/dev/null

echo "$2 has" hetlink[-_]*
