#!/usr/bin/env bash
# The first process of the cluster's namespaces. It enters the Debian root and starts Slurm.
# Usage: node.sh ROOT DATA PROGRAMS PORT
set -euo pipefail
root=$1 data=$2 programs=$3 port=$4

# The cached root stays unchanged, because every write goes to an overlay.
top=$data/top
mkdir "$top" "$data/upper" "$data/work"
mount -t overlay -o "lowerdir=$root,upperdir=$data/upper,workdir=$data/work" overlay "$top"
mount -t proc proc "$top/proc"
mount -t sysfs -o ro sysfs "$top/sys"
mount --rbind /dev "$top/dev"
chmod 755 "$top/root" # the cache is usually below it
for directory in "$root" "$programs" "$data"/{bin,etc,run,home}; do
    mkdir -p "$top$directory"
    mount --bind "$directory" "$top$directory"
done
mkdir "$top/old"
cd "$top"
pivot_root . old
export PATH=/usr/sbin:/usr/bin SLURM_CONF=$data/etc/slurm.conf
hash -r
cd /
umount --lazy /old

echo node1 >/proc/sys/kernel/hostname
echo 127.0.0.1 localhost node1 >/etc/hosts
cat "$data/etc/passwd" >>/etc/passwd
cat "$data/etc/group" >>/etc/group
for number in 0 1 2 3; do mknod /srv/nvidia$number c 1 3; done # each is another /dev/null
mkdir -p /var/spool/slurm{ctld,d} /run/munge
head -c 128 /dev/urandom | install -m 600 /dev/stdin /run/munge/key

start() {
    ip link set lo up
    ip address add 192.0.2.1/32 dev lo # with 127.0.0.1 alone, both daemons fail
    munged --force --key-file=/run/munge/key --socket="$data/run/munge.sock"
    slurmctld -D -c &
    slurmd -D -N node1 &
    socat "UNIX-LISTEN:$data/run/controller.sock,fork,backlog=128" "TCP:127.0.0.1:$port" &
    # Through this socket, the tests act as the node's administrator.
    socat -t 120 "UNIX-LISTEN:$data/run/admin.sock,fork,user=member,mode=600" "EXEC:bash -e,stderr"
}
export -f start
export data port
# The node's network has only a loopback device. This is the one way in, from the machine's own loopback.
socat "TCP-LISTEN:$port,bind=127.0.0.1,fork,reuseaddr,backlog=128" "UNIX-CONNECT:$data/run/controller.sock" &
exec tini -- unshare --net bash -ec start
