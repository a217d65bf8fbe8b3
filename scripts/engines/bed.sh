#!/usr/bin/env bash
# The first process of a test bed's namespaces. It enters the Debian root and starts one engine.
# Usage: bed.sh NAME ROOT DATA CGROUP SHARED-DIRECTORY...
set -euo pipefail
name=$1 root=$2 data=$3 cgroup=$4
shift 4
here=$(dirname "$(realpath "${BASH_SOURCE[0]}")")

# The cached root stays unchanged, because every write goes to an overlay.
top=$data/top
mkdir "$top" "$data/upper" "$data/work"
mount -t overlay -o "lowerdir=$root,upperdir=$data/upper,workdir=$data/work" overlay "$top"
mount -t proc proc "$top/proc"
mount -t tmpfs -o mode=755 tmpfs "$top/run"
mount -t sysfs sysfs "$top/sys"
mount --rbind /sys/fs/cgroup "$top/sys/fs/cgroup"
mount --rbind /dev "$top/dev"
# Podman mounts overlays in /var/tmp, which therefore cannot be an overlay itself.
install -d -m 1777 "$data/tmp"
mount --bind "$data/tmp" "$top/var/tmp"
# The engine and the tests must see build contexts and bind mounts under the same paths.
for directory in "$@" "$data/engine"; do
    mkdir -p "$directory" "$top$directory"
    mount --bind "$directory" "$top$directory"
done
cp --remove-destination "$data/resolv.conf" "$top/etc/resolv.conf"
cp /etc/hosts "$top/etc/hosts"
if [ "$name" = docker-overlay2 ]; then
    install -D "$here/nvidia-container-runtime-hook" -t "$top/usr/local/bin"
    install -D "$here/nvidia-container-runtime-hook" -t "$data/bin"
else
    install -D -m 644 "$here/cdi.yaml" "$top/etc/cdi/nvidia.yaml"
fi
mkdir "$top/old"
cd "$top"
pivot_root . old
export PATH=/usr/local/bin:/usr/sbin:/usr/bin
hash -r
cd /
umount --lazy /old
mount --make-rshared /
ip link set lo up

state=$data/engine
as_user=(setpriv --reuid user --regid user --init-groups env HOME=/home/user XDG_RUNTIME_DIR=/run/user/1000)
add_user() {
    echo user:x:1000:1000::/home/user:/bin/sh >>/etc/passwd
    echo user:x:1000: >>/etc/group
    echo user:100000:65536 | tee /etc/subuid >/etc/subgid
    install -d -o user -m 700 /home/user /run/user/1000
    chown user "$state"
}

dockerd=(dockerd --host "unix://$state/docker.sock" --data-root "$state/docker")
case $name in
docker-overlay2)
    exec tini -- "${dockerd[@]}" --cgroup-parent "/$cgroup" --storage-driver overlay2 --feature containerd-snapshotter=false
    ;;
docker-containerd)
    # As in Docker's packages, containerd is a service of its own, and its root is not under Docker's.
    mkdir -p /etc/containerd
    printf 'version = 3\nroot = "%s"\n' "$state/containerd" >/etc/containerd/config.toml
    cp /etc/containerd/config.toml "$state/containerd.toml"
    containerd &
    until ctr version >/dev/null 2>&1; do sleep 0.2; done
    exec tini -- "${dockerd[@]}" --cgroup-parent "/$cgroup" --containerd /run/containerd/containerd.sock \
        --feature containerd-snapshotter=true
    ;;
docker-rootless)
    add_user
    # The default network driver needs /dev/net/tun, which many hosts keep for root. lxc-user-nic uses a bridge.
    ip link add lxcbr0 type bridge
    ip address add 10.0.3.1/24 dev lxcbr0
    ip link set lxcbr0 up
    sysctl --quiet net.ipv4.ip_forward=1
    iptables -t nat -A POSTROUTING -s 10.0.3.0/24 -j MASQUERADE
    dnsmasq --user=root --listen-address=10.0.3.1 --bind-interfaces --dhcp-range=10.0.3.2,10.0.3.9 --no-ping
    mkdir -p /etc/lxc
    echo user veth lxcbr0 1 >/etc/lxc/lxc-usernet
    exec tini -- "${as_user[@]}" DOCKERD_ROOTLESS_ROOTLESSKIT_NET=lxc-user-nic \
        DOCKERD_ROOTLESS_ROOTLESSKIT_FLAGS="--lxc-user-nic-binary=$(find /usr/lib* -name lxc-user-nic)" \
        /usr/share/docker.io/contrib/dockerd-rootless.sh "${dockerd[@]:1}"
    ;;
podman*)
    # crun refuses hosts that mix both versions of cgroups, and the bed has neither systemd nor its journal.
    printf '[engine]\nruntime = "runc"\ncgroup_manager = "cgroupfs"\nevents_logger = "file"\n' >/etc/containers/containers.conf
    # Builds would otherwise raise these limits, which root may not do on every host.
    files=$(ulimit -Hn) processes=$(ulimit -Hu | sed s/unlimited/-1/)
    printf '[containers]\ndefault_ulimits = ["nofile=%s:%s", "nproc=%s:%s"]\n' "$files" "$files" "$processes" "$processes" \
        >>/etc/containers/containers.conf
    printf '[storage]\ndriver = "overlay"\nrunroot = "/run/containers/storage"\ngraphroot = "%s"\n' "$state/podman" \
        >/etc/containers/storage.conf
    # Docker allows plain HTTP for a registry on loopback. Podman must be told to.
    printf '[[registry]]\nlocation = "127.0.0.1"\ninsecure = true\n' >/etc/containers/registries.conf
    if [ "$name" != podman-rootless ]; then exec tini -- sleep infinity; fi
    add_user
    # The containers share the bed's network, because their own would need /dev/net/tun.
    echo 'netns = "host"' >>/etc/containers/containers.conf
    exec tini -- "${as_user[@]}" podman --root "$state/podman" --runroot /run/user/1000/containers \
        system service --time=0 "unix://$state/podman.sock"
    ;;
esac
