#!/bin/bash
# A small Debian 12 machine under QEMU: its own kernel, systemd, sshd and cron, the users alice and bob, and no network.
#
#   lab.sh build FOLDER                  Makes the image. It needs root, debootstrap and e2fsprogs.
#   lab.sh run FOLDER SHARE SCRIPT...    Boots once for each script, all on one fresh copy of the image.
#
# A script runs as root in /lab, which is SHARE, read-only. It can `ssh alice@localhost`. The machine shuts down when
# the script ends, and the first one that fails ends the run. FOLDER/console.log has the last run's console.
set -euo pipefail

PACKAGES=linux-image-amd64,systemd,systemd-sysv,dbus,dbus-user-session,libpam-systemd,openssh-server,openssh-client,cron,procps,jq
SECONDS_FOR_A_BOOT=900

# put FILE: writes standard input to a file of the new machine.
put() {
    install -D -m 644 /dev/stdin "$root$1"
}

install_debian() {
    local mirror
    # shellcheck disable=SC2016
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' 'Identifier: Packages' | sed -n 1p)
    eval "$(apt-config shell http_proxy Acquire::http::Proxy)"
    # With few modules, the initrd is quick to make and to load.
    echo MODULES=list | put /etc/initramfs-tools/conf.d/lab
    printf '%s\n' virtio_pci virtio_blk ext4 | put /usr/share/initramfs-tools/modules.d/lab
    # The namespace takes debootstrap's mounts with it, however that ends.
    http_proxy=${http_proxy:-} unshare --mount debootstrap --variant=minbase --include=$PACKAGES bookworm "$root" \
        "${mirror:?no Debian mirror is known; run apt-get update}"
}

add_users() {
    local user
    for user in alice bob; do
        chroot "$root" useradd --create-home --shell /bin/bash $user
    done
    mkdir -p "$root/root/.ssh"
    ssh-keygen -q -t ed25519 -N '' -C lab -f "$root/root/.ssh/id_ed25519"
    put /etc/ssh/lab_keys <"$root/root/.ssh/id_ed25519.pub"
    echo 'AuthorizedKeysFile /etc/ssh/lab_keys' | put /etc/ssh/sshd_config.d/lab.conf
    echo "localhost $(<"$root/etc/ssh/ssh_host_ed25519_key.pub")" | put /etc/ssh/ssh_known_hosts
    # The default exchange takes seconds on an emulated processor.
    echo 'KexAlgorithms curve25519-sha256' | put /etc/ssh/ssh_config.d/lab.conf
}

run_script_at_boot() {
    mkdir "$root/lab" "$root/control"
    put /etc/fstab <<'END'
/dev/vda / ext4 defaults 0 1
lab /lab 9p ro,trans=virtio,cache=loose 0 0
control /control 9p trans=virtio 0 0
END
    put /etc/systemd/system/lab.service <<'END'
[Unit]
After=multi-user.target
SuccessAction=poweroff
FailureAction=poweroff

[Service]
WorkingDirectory=/lab
ExecStart=/bin/sh -c 'bash /control/script >>/control/output 2>&1; echo $$? >/control/status'

[Install]
WantedBy=multi-user.target
END
    chroot "$root" systemctl --quiet enable lab.service
}

build() {
    local folder=$1
    root=$folder/root
    rm -rf --one-file-system "$root"
    mkdir -p "$root"
    install_debian >"$folder/build.log" 2>&1 || {
        tail "$folder/build.log"
        exit 1
    }
    echo lab | put /etc/hostname
    echo '127.0.0.1 localhost lab' | put /etc/hosts
    add_users
    run_script_at_boot
    cp "$root"/boot/vmlinuz-* "$folder/kernel"
    cp "$root"/boot/initrd.img-* "$folder/initrd"
    rm -f "$root"/var/cache/apt/archives/*.deb
    # It gets its name last, so an image that has one is whole.
    mkfs.ext4 -q -F -d "$root" "$folder/unfinished.img" 3G
    mv "$folder/unfinished.img" "$folder/disk.img"
    rm -rf --one-file-system "$root"
}

boot() {
    local folder=$1 share=$2 script=$3 status
    cp "$script" "$work/control/script"
    : >"$work/control/output"
    : >"$work/control/status"
    # Emulated, as hosts that run CI often have no working KVM.
    timeout $SECONDS_FOR_A_BOOT qemu-system-x86_64 -accel tcg -smp 2 -m 1024 -nic none -no-reboot \
        -display none -vga none -serial stdio -device virtio-rng-pci \
        -drive "file=$work/disk,format=raw,if=virtio" -kernel "$folder/kernel" -initrd "$folder/initrd" \
        -append 'root=/dev/vda console=ttyS0 quiet panic=-1 no_timer_check mitigations=off systemd.mask=serial-getty@ttyS0.service' \
        -virtfs "local,path=$share,mount_tag=lab,security_model=none,readonly=on" \
        -virtfs "local,path=$work/control,mount_tag=control,security_model=none" \
        </dev/null >>"$folder/console.log" 2>&1 &
    qemu=$!
    tail --lines=+1 --follow --pid=$qemu "$work/control/output"
    wait $qemu || {
        echo "QEMU failed, or the boot took too long" >&2
        tail "$folder/console.log" >&2
        exit 124
    }
    qemu=
    status=$(<"$work/control/status")
    [[ $status == 0 ]] || exit "${status:-124}"
}

run() {
    local folder share script
    folder=$(realpath "$1")
    share=$(realpath "$2")
    work=$(mktemp --directory "$folder/run.XXXXXX")
    trap '[[ -z ${qemu:-} ]] || kill "$qemu"; rm -rf "$work"' EXIT
    cp --reflink=auto --sparse=always "$folder/disk.img" "$work/disk"
    mkdir "$work/control"
    : >"$folder/console.log"
    for script in "${@:3}"; do
        echo "== $script"
        boot "$folder" "$share" "$script"
    done
}

if [[ ${1-} == build && $# == 2 ]]; then
    build "$2"
elif [[ ${1-} == run && $# -ge 4 ]]; then
    run "${@:2}"
else
    sed -n '2,8s/^# \?//p' "$0" >&2
    exit 2
fi
