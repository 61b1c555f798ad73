#!/bin/busybox sh
# A guest's only process. Guest 2 runs what guest 1 asks of it; see remote.sh.
set -e
/bin/busybox --install -s /bin
checkout=$(cat /checkout.txt) verbs=$(cat /checkout.txt)/.deps/verbs/usr
mkdir -p /proc /sys /dev /tmp /usr /shared /lib /lib64 /etc/libibverbs.d
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs dev /dev
for module in /modules/*; do insmod "$module"; done
share() { mkdir -p "$2" && mount -t 9p -o "trans=virtio,version=9p2000.L,msize=512000,$3" "$1" "$2"; }
share usr /usr ro,cache=loose
share checkout "$checkout" ro,cache=loose
share shared /shared cache=none

# Where the loader looks by itself, since tests set LD_LIBRARY_PATH.
ln -s /usr/lib/x86_64-linux-gnu /lib/
ln -s /usr/lib/x86_64-linux-gnu/ld-linux-x86-64.so.2 /lib64/
ln -s "$verbs"/lib/x86_64-linux-gnu/*.so.* "$verbs"/../lib/x86_64-linux-gnu/*.so.* /lib/
echo "driver $verbs/lib/x86_64-linux-gnu/libibverbs/librxe" >/etc/libibverbs.d/rxe.driver
export PATH="/bin:$verbs/bin:/usr/bin" HETLINK_TEST_GUEST="$guest"

# One cable is for TCP and one for RoCE, so that a test can take the port down alone.
hostname "guest$guest"
ip link set lo up
ip link set eth0 mtu 4500 up
ip link set eth1 mtu 4500 up
# The port lies on top of its cable, which goes on being drained while the port is down. QEMU would
# otherwise hold the other guest's packets back, and Soft-RoCE cannot destroy a queue pair until they are gone.
ip link add link eth1 name roce type macvlan
ip link set roce up
ip address add "10.0.0.$guest/24" dev eth0
ip address add "10.0.1.$guest/24" dev roce
echo 1 >/proc/sys/net/ipv4/conf/all/arp_ignore # or the cable would answer for the port
rdma link add rxe0 type rxe netdev roce
ulimit -l unlimited

cd "$checkout"
if [ "$guest" = 2 ]; then
    touch /shared/ready
    exec nc -ll -p 7 -e sh -c 'read -r line; eval "$line"'
fi
until [ -e /shared/ready ]; do sleep 0.1; done
stty -F /dev/ttyS1 raw
status=0
sh /shared/command >/dev/ttyS1 2>&1 || status=$?
echo $status >/shared/status
poweroff -f
